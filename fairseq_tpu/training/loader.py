"""Make batches ahead of time: in worker processes, then onto the devices in a thread."""

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fairseq_tpu.errors import UsageError
from fairseq_tpu.training.groups import Group
from fairseq_tpu.training.stopping import STOP_SIGNALS

_ON_DEVICE = 2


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
    ) -> None:
        self._make, self._steps, self._upload, self._waited = make, steps, upload, waited
        self._workers = min(workers, len(steps))
        self._left = len(steps)
        self._made: Any = None
        self._ready: queue.Queue[Group | BaseException] = queue.Queue(_ON_DEVICE)
        self._closing = threading.Event()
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
        if self._upload is not None:
            self._thread = threading.Thread(
                target=self._prefetch, args=(self._upload,), daemon=True
            )
            self._thread.start()

    def _next_made(self) -> Group:
        group = next(self._made)
        if isinstance(group, UsageError):
            raise group
        return group

    def _prefetch(self, upload: Callable[[Group], Group]) -> None:
        try:
            for _ in self._steps:
                if self._closing.is_set():
                    return
                self._ready.put(upload(self._next_made()))
        except BaseException as error:
            self._ready.put(error)

    def __next__(self) -> Group:
        if not self._left:
            raise StopIteration
        began = time.perf_counter()
        if self._made is None:
            self._start()
        group = self._next_made() if self._thread is None else self._ready.get()
        if isinstance(group, BaseException):
            raise group
        self._left -= 1
        if not self._left:
            self.close()
        if self._waited is not None:
            self._waited(time.perf_counter() - began)
        return group

    def close(self) -> None:
        self._left = 0
        self._closing.set()
        while self._thread is not None and self._thread.is_alive():
            while not self._ready.empty():
                self._ready.get()
            self._thread.join(0.01)
        if self._workers and self._made is not None:
            self._made._shutdown_workers()
            for worker in self._made._workers:
                worker.kill()  # One that is still busy; it ignores torch's SIGTERM.
        self._made = None
