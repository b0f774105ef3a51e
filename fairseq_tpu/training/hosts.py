"""How the hosts of a pod talk to each other, apart from the devices' own collectives."""

import contextlib
import json
import os
import sys
import threading
import time
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, TCPStore

from fairseq_tpu.errors import UsageError
from fairseq_tpu.training.output import write_whole

LOST_HOST = 76
"""The exit status of the hosts that outlive another."""

_BEAT_SECONDS = 0.5


class Hosts:
    """A job on one host."""

    index, count = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Every host's `value`, which must suit JSON. All hosts call this at the same points."""
        return [value]

    def leave(self, failure: str | None = None) -> None:
        pass


class Pod(Hosts):
    def __init__(self, index: int, count: int, coordinator: str, patience: float) -> None:
        """Host 0 listens at `coordinator`. A host that is silent for `patience` seconds is dead."""
        self.index, self.count, self._patience = index, count, patience
        address, _, port = coordinator.rpartition(":")
        if not address or not port.isdecimal():
            raise UsageError(f"--coordinator {coordinator} is not ADDRESS:PORT")
        wait = timedelta(seconds=patience)
        try:
            self._store: Any = TCPStore(address, int(port), count, index == 0, wait)
            # A connection of its own, as the other one blocks while it waits for the hosts.
            self._pulse = TCPStore(address, int(port), None, False, wait)
        except DistError as error:
            raise UsageError(
                f"the {count} hosts did not meet at {coordinator} within {patience:g} s. "
                "Start the same "
                "command on each, or see --coordinator and "
                f"--host-timeout ({str(error).splitlines()[0]})"
            ) from None
        self._store.set_timeout(timedelta(days=7))
        self._round = 0
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def gather(self, value: Any) -> list[Any]:
        self._round += 1
        try:
            self._store.set(f"{self._round}/{self.index}", json.dumps(value))
            values = self._store.multi_get([f"{self._round}/{host}" for host in range(self.count)])
            self._store.delete_key(f"{self._round - 1}/{self.index}")
        except DistError:
            self._end("host 0 has died, or cannot be reached")
        return [json.loads(bytes(own)) for own in values]

    def _watch(self) -> None:
        """Each host watches the next. The main thread cannot: it may hang in a collective."""
        neighbour, beats, heard = (self.index + 1) % self.count, 0, time.monotonic()
        try:
            while not self._leaving.wait(_BEAT_SECONDS):
                self._pulse.add(f"beat/{self.index}", 1)
                now = self._pulse.add(f"beat/{neighbour}", 0)
                left = f"left/{neighbour}"
                if self._pulse.check([left]) and int(self._pulse.get(left)) < self._round:
                    reason = (
                        f"host {neighbour} has finished early; it has another checkpoint or command"
                    )
                    self._pulse.compare_set("failure", "", reason)
                elif now != beats or self._pulse.check([left]):
                    beats, heard = now, time.monotonic()
                elif time.monotonic() - heard > self._patience:
                    self._pulse.set(
                        "failure", f"host {neighbour} has been silent for {self._patience:g} s"
                    )
                if self._pulse.check(["failure"]) and not self._leaving.wait(2 * _BEAT_SECONDS):
                    self._end(self._pulse.get("failure").decode())
        except DistError:
            if not self._leaving.is_set():
                self._end("host 0 has died, or cannot be reached")

    def _end(self, reason: str) -> None:
        write_whole(f"error: {reason}. Run the same command on every host to go on.", sys.stderr)
        if self.index == 0:
            time.sleep(4 * _BEAT_SECONDS)  # So that the others can still read the reason.
        os._exit(LOST_HOST)

    def leave(self, failure: str | None = None) -> None:
        self._leaving.set()
        self._watcher.join()
        with contextlib.suppress(DistError):
            if failure is not None:
                self._store.compare_set("failure", "", f"host {self.index} has failed: {failure}")
            self._store.set(f"left/{self.index}", str(self._round))
            if self.index == 0:  # The store lives in this process.
                wait = timedelta(seconds=self._patience if failure is None else 8 * _BEAT_SECONDS)
                self._store.wait([f"left/{host}" for host in range(self.count)], wait)
