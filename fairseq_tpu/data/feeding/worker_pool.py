"""Forked processes that make the items of some steps, a few steps ahead and in order."""

import contextlib
import ctypes
import gc
import multiprocessing
import random
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from fairseq_tpu.errors import UsageError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
NAME = "data worker"
_AHEAD = 2
"""How many items a worker may have made that nobody has taken yet."""
_SET_PARENT_DEATH_SIGNAL = 1


def _leave_signals_to_parent() -> None:
    """A signal to the whole process group must not end the workers before the update is saved."""
    # A worker has the parent's descriptors, so one that outlived it would keep the chips busy.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    gc.freeze()  # To free one of the parent's arrays here would call a runtime without its threads.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Workers inherit the hold, which covers the moment until they ignore these signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(make: Callable[[int], Any], steps: range, seed: Any, parent: Connection) -> None:
    _leave_signals_to_parent()
    torch.set_num_threads(1)
    for made, step in enumerate(steps):
        if made >= _AHEAD:
            parent.recv()
        # A data set's own noise then differs between steps and epochs, and is the same on a resume.
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(hash((*seed, step)) % 2**32)
        try:
            parent.send(make(step))
        except (UsageError, OSError) as error:
            parent.send(error)
        except Exception:
            parent.send(RuntimeError(f"a {NAME} has failed:\n{traceback.format_exc()}"))
    while True:  # Tensors travel in shared memory, which the parent has to fetch from here.
        signal.pause()


def _kill(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
        process.join(1)


class WorkerPool:
    def __init__(
        self, make: Callable[[int], Any], steps: range, count: int, seed: tuple[int, ...]
    ) -> None:
        context = multiprocessing.get_context("fork")
        self._processes: list[Any] = []
        self._connections, self._taken = [], 0
        self.close = Finalize(self, _kill, [self._processes], exitpriority=0)
        """It also runs at exit, which would otherwise wait for the workers."""
        for index in range(count):
            near, far = context.Pipe()
            arguments = make, steps[index::count], seed, far
            process = context.Process(target=_work, name=NAME, args=arguments, daemon=True)
            with _signals_held(), far:
                process.start()
            self._processes.append(process)
            self._connections.append(near)

    def __next__(self) -> Any:
        """An error of the worker's is returned, not raised."""
        connection = self._connections[self._taken % len(self._connections)]
        item, self._taken = connection.recv(), self._taken + 1
        connection.send(None)
        return item

    def check(self, patience: float = 0) -> None:
        """A dying worker closes its sockets first, so a broken one calls for some `patience`."""
        for process in self._processes:
            process.join(patience / len(self._processes))
            if process.exitcode is not None:
                raise UsageError(
                    f"the {NAME} {process.pid} has died with status {process.exitcode}. If it "
                    "was killed for memory (-9), lower --num-workers."
                )
