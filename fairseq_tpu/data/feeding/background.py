"""Threads that work ahead, and that no exit waits for longer than a moment."""

import atexit
import ctypes
import threading
import time
import weakref
from collections.abc import Callable

_SECONDS_AT_EXIT = 2
_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    _started.add(thread)
    thread.start()
    return thread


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
