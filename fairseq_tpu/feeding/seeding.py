"""fairseq seeds NumPy's global generator for a moment, so our threads must take turns."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_turn = threading.RLock()


def _forget_holder() -> None:
    global _turn
    _turn = threading.RLock()


# Forked in the middle of another thread's turn, a worker could find the generator locked for good.
os.register_at_fork(
    before=lambda: _turn.acquire(),
    after_in_parent=lambda: _turn.release(),
    after_in_child=_forget_holder,
)


def one_thread_at_a_time(numpy_seed: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def in_turn(seed: Any, *addl_seeds: Any) -> Iterator[None]:
        with _turn, numpy_seed(seed, *addl_seeds):
            yield

    return in_turn
