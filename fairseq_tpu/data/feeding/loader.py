"""Make batches ahead of time: in worker processes, then onto the devices in a thread."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from fairseq_tpu.data.feeding import background
from fairseq_tpu.data.feeding.groups import Group
from fairseq_tpu.data.feeding.worker_pool import WorkerPool

logger = logging.getLogger(__name__)

_ON_DEVICE = 2
_POLL_SECONDS = 0.1
_SILENT_SECONDS = 30


class Watcher(Protocol):
    def while_waiting(self, seconds: float) -> None: ...

    def loader_failed(self) -> None: ...


class Loader:
    """Iterates over groups. Nothing starts before the first one is asked for."""

    def __init__(
        self,
        make: Callable[[int], Group],
        steps: range,
        workers: int,
        upload: Callable[[Group], Group] | None = None,
        waited: Callable[[float], None] | None = None,
        watcher: Watcher | None = None,
        seed: tuple[int, ...] = (),
    ) -> None:
        self._make, self._steps, self._upload = make, steps, upload
        self._waited, self._watcher, self._seed = waited, watcher, seed
        self._workers = min(workers, len(steps))
        self._left = len(steps)
        self._made: Any = None
        self._ready: queue.Queue[Group | BaseException] = queue.Queue(_ON_DEVICE)
        self._closed = False
        self._uploading = threading.Lock()
        self._thread: threading.Thread | None = None

    def __iter__(self) -> Iterator[Group]:
        return self

    def _start(self) -> None:
        if self._workers:
            self._made = WorkerPool(self._make, self._steps, self._workers, self._seed)
        else:
            self._made = map(self._make, self._steps)
        if self._upload is not None or self._workers:
            self._thread = background.start(functools.partial(self._prefetch, self._made))

    def _prefetch(self, made: Iterator[Any]) -> None:
        for _ in self._steps:
            try:
                group = next(made)
                with self._uploading:
                    if self._upload and not self._closed and isinstance(group, Group):
                        group = self._upload(group)
            except BaseException as error:
                group = error
            if self._closed:
                return
            self._ready.put(group)
            if self._closed or isinstance(group, BaseException):
                return

    def _check_workers(self, patience: float = 0) -> None:
        if self._workers:
            self._made.check(patience)

    def _wait(self, began: float) -> Group | BaseException:
        warn_at = _SILENT_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):
                group = self._ready.get(timeout=_POLL_SECONDS)
                if isinstance(group, BaseException):  # A death is the likelier cause, and clearer.
                    self._check_workers(2 if isinstance(group, ConnectionError | EOFError) else 0)
                return group
            self._check_workers()
            seconds = time.perf_counter() - began
            if self._watcher is not None:
                self._watcher.while_waiting(seconds)
            if seconds > warn_at:
                logger.warning(
                    "no batch has come for %d s: a data worker is stopped or slow, or its disk is. "
                    "SIGTERM saves and stops the run; --heartbeat-timeout does so by itself.",
                    warn_at,
                )
                warn_at *= 2

    def __next__(self) -> Group:
        if not self._left:
            raise StopIteration
        began = time.perf_counter()
        try:
            if self._made is None:
                self._start()
            group = next(self._made) if self._thread is None else self._wait(began)
            if isinstance(group, BaseException):
                raise group
        except Exception:
            if self._watcher is not None:
                self._watcher.loader_failed()
            raise
        self._left -= 1
        if not self._left:
            self.close()
        if self._waited is not None:
            self._waited(time.perf_counter() - began)
        return group

    def close(self) -> None:
        """Waits for no worker, and for no thread that may be waiting for one."""
        with self._uploading:
            self._left, self._closed = 0, True
        while not self._ready.empty():
            self._ready.get()
        made, self._made = self._made, None
        if self._workers and made is not None:
            made.close()
