"""Threads that work ahead, and that no exit waits for longer than a moment."""

import atexit
import ctypes
import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SECONDS_AT_EXIT = 2
_POLL_SECONDS = 0.1
_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    _started.add(thread)
    thread.start()
    return thread


class Ahead(Generic[Result]):
    """Work for the next epoch, done while this one trains."""

    def __init__(self, work: Callable[[], Result | None]) -> None:
        self._result: Result | None = None
        self._thread = start(lambda: self._run(work))

    def _run(self, work: Callable[[], Result | None]) -> None:
        try:
            self._result = work()
        except Exception as error:  # The caller does the work again, and meets it in its place.
            logger.info("could not prepare the next epoch ahead of time: %s", error)

    def result(self, while_waiting: Callable[[float], None]) -> Result | None:
        """None if the work failed."""
        began = time.perf_counter()
        while True:
            self._thread.join(_POLL_SECONDS)
            if not self._thread.is_alive():
                return self._result
            while_waiting(time.perf_counter() - began)


@atexit.register
def _end_all() -> None:
    """Python ends a daemon thread wherever it is, and within torch that aborts the process.

    So each is interrupted first. One that does not answer is waiting for a file or a worker.
    """
    running = [thread for thread in _started if thread.is_alive()]
    for thread in running:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in running:
        thread.join(max(0, deadline - time.monotonic()))
