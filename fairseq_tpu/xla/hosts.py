"""The hosts of a pod. JAX joins them and hears their heartbeats; we add reasons and statuses."""

import atexit
import contextlib
import ctypes
import functools
import json
import logging
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed
from jax._src.clusters import GceTpuCluster, GkeTpuCluster
from jax._src.lib import _jax

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.errors import Refusal, UsageError
from fairseq_tpu.patches import replaced

logger = logging.getLogger(__name__)

LOST_HOST = 76
"""The exit status of the hosts that outlive another."""

_PORT = "12390"
_FOREVER_MS = 2**31 - 1
_GRACE_SECONDS = 2
"""In which a host that meets the same error as another can still say so itself."""
_LEFT = {"has left": True}
_OF_A_LOST_PEER = ("Gloo", "UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")


class Hosts:
    """A job on one host."""

    index, count = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Every host's `value`, which must suit JSON. All hosts call this at the same points."""
        return [value]

    def require_same(self, what: str, values: Iterable[np.ndarray]) -> None:
        if self.count > 1:
            checksum = functools.reduce(
                lambda so_far, x: zlib.crc32(x.tobytes(), so_far), values, 0
            )
            if len(set(self.gather(checksum))) > 1:
                raise UsageError(
                    f"the hosts differ in their {what}; give each the same files and flags"
                )

    def renumber(self, index: int) -> None:
        """Before the first `gather`."""
        self.index = index

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around all that a host does, so that the others learn how it has ended."""
        yield


def _exit_at_once(status: int) -> NoReturn:
    """JAX's own way out waits for every other host."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    os._exit(status)


class Pod(Hosts):
    def __init__(self, patience: int) -> None:
        self._patience, self._round = patience, 0
        self._reason: str | None = None
        """Why another host has failed."""
        self._status: int | None = None
        """Once this one has ended, and the others have not ended with it."""
        self._has_left = False

    def join(self, **options: Any) -> None:
        """With the options of `jax.distributed.initialize`."""
        connect = functools.partial(
            _jax.get_distributed_runtime_client, missed_heartbeat_callback=self._lose_a_host
        )
        jax.config.update("jax_enable_preemption_service", False)  # It would take our SIGTERM.
        self._catch_the_lost_callback()
        try:
            with replaced(_jax, "get_distributed_runtime_client", connect):
                jax.distributed.initialize(
                    initialization_timeout=self._patience,
                    # The coordinator looks once in this time for a host that was silent as long.
                    heartbeat_timeout_seconds=max(1, self._patience * 2 // 5),
                    **options,
                )
        except RuntimeError:  # JAX's own error, or that of the callback.
            self._status = 1
            atexit.register(_exit_at_once, 1)
            raise UsageError(
                f"the {distributed.global_state.num_processes} hosts did not meet at "
                f"{distributed.global_state.coordinator_address} within {self._patience} s. Start "
                "the same command on each, or see --coordinator and --host-timeout"
            ) from None
        state: Any = distributed.global_state
        self._client, self._task, self.count = state.client, state.process_id, state.num_processes
        self.index = self._task
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        atexit.register(self._at_exit)

    def _catch_the_lost_callback(self) -> None:
        """jaxlib cannot hand its status to a Python callback, and ends in `std::terminate`."""
        runtime = ctypes.CDLL("libstdc++.so.6")
        thrown = runtime["__cxa_current_exception_type"]
        thrown.restype = ctypes.c_void_p
        bad_cast = ctypes.addressof(ctypes.c_char.in_dll(runtime, "_ZTISt8bad_cast"))
        handler, install = ctypes.CFUNCTYPE(None), runtime["_ZSt13set_terminatePFvvE"]
        install.restype = handler
        self._handler = handler(lambda: self._lose_a_host() if thrown() == bad_cast else usual())
        usual: Any = install(self._handler)

    def _lose_a_host(self, *status: Any) -> NoReturn:
        self._end(
            f"another host has died, or was silent for too long (--host-timeout {self._patience})"
        )

    def _end(self, reason: str) -> NoReturn:
        if self._status is not None:
            time.sleep(_GRACE_SECONDS)  # Its own message is still to be printed.
            _exit_at_once(self._status)
        line = f"error: {self._reason or reason}. Run the same command on every host to go on.\n"
        os.write(2, line.encode())
        _exit_at_once(LOST_HOST)

    def _watch(self) -> None:
        """The main thread cannot: it may hang in a collective."""
        while self._reason is None:
            try:
                self._reason = self._client.blocking_key_value_get(f"end/{self._task}", _FOREVER_MS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    self._lose_a_host()
        if self._reason:
            time.sleep(_GRACE_SECONDS)
            if self._status is None:
                self._end(self._reason)

    def _exchange(self, value: Any) -> list[Any]:
        client, self._round = self._client, self._round + 1
        try:
            client.key_value_set(f"round/{self._round}/{self.index}", json.dumps(value))
            client.wait_at_barrier("round", _FOREVER_MS)
            found = dict(client.key_value_dir_get(f"round/{self._round}/"))
            client.key_value_delete(f"round/{self._round - 1}/{self.index}")
        except jax.errors.JaxRuntimeError:
            self._lose_a_host()
        return [json.loads(found[f"round/{self._round}/{host}"]) for host in range(self.count)]

    def gather(self, value: Any) -> list[Any]:
        if _LEFT in (values := self._exchange(value)):
            host = values.index(_LEFT)
            self._end(f"host {host} has finished early; it has another checkpoint or command")
        return values

    def _tell(self, hosts: list[int], reason: str) -> None:
        for host in hosts:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The first reason stays.
                self._client.key_value_set(f"end/{host}", reason)

    def _leave(self, error: BaseException | None) -> None:
        self._has_left, text = True, str(error).rstrip(".")
        # JAX raises a ValueError for a collective that has failed.
        of_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if of_jax and any(mark in text for mark in _OF_A_LOST_PEER):
            logger.warning("%s", text.partition("\n")[0])
            self._lose_a_host()
        status = (error.code or 0) if isinstance(error, SystemExit) else (error and text) or 0
        if not isinstance(status, int) or isinstance(error, KeyboardInterrupt):
            self._status, reason = 1, getattr(error, "reason", text) or type(error).__name__
            self._tell(list(range(self.count)), f"host {self.index} has failed: {reason}")
        elif self._exchange(_LEFT) == [_LEFT] * self.count:
            self._tell([self._task], "")
            self._watcher.join()
        else:
            self._status = status

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._leave(error)
            raise
        self._leave(None)

    def _at_exit(self) -> None:
        if not self._has_left:  # As after a command whose `main` is out of our reach.
            self._leave(getattr(sys, "last_value", None) or Refusal.latest)
        if self._status is None:
            return jax.distributed.shutdown()
        time.sleep(_GRACE_SECONDS * (self._task == 0))  # The others still need the coordinator.
        _exit_at_once(self._status)


def _hosts_of_the_slice() -> int:
    """By Cloud TPU's variables or its metadata server, which a notebook may lack."""
    with contextlib.suppress(OSError):
        for cluster in (GkeTpuCluster, GceTpuCluster):
            if cluster.is_env_present():
                return cluster.get_process_count()
    return 1


def _require_free(address: str) -> None:
    """JAX would crash."""
    name, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(name.strip("[]"), port)[0]
        socket.create_server(place[:2], family=family).close()
    except OSError as error:
        raise UsageError(
            f"host 0 cannot listen at --coordinator {address} ({error.strerror}); name an address "
            "of its own, and a free port"
        ) from None


def meet(options: PluginConfig, on_tpu: bool) -> Hosts:
    """Cloud TPU says who the hosts are. Elsewhere the flags do, and nothing is looked for."""
    if (options.num_hosts or (_hosts_of_the_slice() if on_tpu else 1)) == 1:
        return Hosts()
    given: dict[str, Any] = {}
    if options.coordinator:
        given["coordinator_address"] = given["coordinator_bind_address"] = options.coordinator
        if options.host_index == 0:
            _require_free(options.coordinator)
    if options.num_hosts:
        given |= {"num_processes": options.num_hosts, "process_id": options.host_index}
        given["cluster_detection_method"] = "deactivate"
    os.environ.setdefault("JAX_COORDINATOR_PORT", _PORT)
    pod = Pod(options.host_timeout)
    pod.join(**given)
    return pod
