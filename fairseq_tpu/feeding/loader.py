"""Make batches ahead of time: in worker processes, then onto the devices in a thread."""

import contextlib
import ctypes
import functools
import gc
import logging
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from fairseq_tpu.errors import UsageError
from fairseq_tpu.feeding import background
from fairseq_tpu.feeding.groups import Group

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ON_DEVICE = 2
_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.1
_SILENT_SECONDS = 30


class Watcher(Protocol):
    def while_waiting(self, seconds: float) -> None: ...

    def loader_failed(self) -> None: ...


class _Groups(Dataset):
    def __init__(self, make: Callable[[int], Group]) -> None:
        self._make = make

    def __getitem__(self, index: int) -> Group | UsageError:
        try:
            return self._make(index)
        except UsageError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.


def _unchanged(item: Any) -> Any:
    return item


def _leave_signals_to_parent(worker: int) -> None:
    """A signal to the whole process group must not end the workers before the update is saved."""
    # A worker has the parent's descriptors, so one that outlived it would keep the chips busy.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    gc.freeze()  # To free one of the parent's arrays here would call a runtime without its threads.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Workers inherit the hold. Until they ignore SIGTERM, torch's own handler would end them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
    ) -> None:
        self._make, self._steps, self._upload = make, steps, upload
        self._waited, self._watcher = waited, watcher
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
        loader = DataLoader(
            _Groups(self._make),
            batch_size=None,
            sampler=self._steps,
            num_workers=self._workers,
            collate_fn=_unchanged,
            worker_init_fn=_leave_signals_to_parent,
            multiprocessing_context="fork" if self._workers else None,
            generator=torch.Generator(),  # Or it would draw from the one behind dropout.
        )
        with _signals_held():
            self._made = iter(loader)
        if self._workers:
            # torch would report a worker's death from a signal handler, in the middle of an update.
            _remove_worker_pids(id(self._made))
            self._made._worker_pids_set = False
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

    def _check_workers(self) -> None:
        for worker in self._made._workers if self._workers else ():
            if worker.exitcode is not None:
                raise UsageError(
                    f"the data worker {worker.pid} has died with status {worker.exitcode}. If it "
                    "was killed for memory (-9), lower --num-workers."
                )

    def _wait(self, began: float) -> Group | BaseException:
        warn_at = _SILENT_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):
                group = self._ready.get(timeout=_POLL_SECONDS)
                if isinstance(group, ConnectionError | EOFError):
                    for worker in self._made._workers if self._workers else ():
                        worker.join(2 / self._workers)  # A dying one closes its sockets first.
                if isinstance(group, BaseException):
                    self._check_workers()  # The likelier cause, and a clearer message.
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
            made._shutdown = True  # torch's own shutdown asks the workers, and waits.
            for worker, requests in zip(made._workers, made._index_queues, strict=True):
                worker.kill()
                worker.join(1)
                requests.close()
