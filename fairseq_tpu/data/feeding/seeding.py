"""fairseq seeds NumPy's global generator for a moment, so our threads must take turns."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


# Forked in the middle of another thread's turn, a worker could find the generator locked for good.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_new_lock,
)


def one_thread_at_a_time(numpy_seed: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def locked(seed: Any, *addl_seeds: Any) -> Iterator[None]:
        with _lock, numpy_seed(seed, *addl_seeds):
            yield

    return locked
