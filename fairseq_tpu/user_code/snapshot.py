"""Take back what a user's code does to its Python values in a probe, a dry run or a trace."""

import collections
import contextlib
import copy
import logging
import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils, iterators
from fairseq.tasks import FairseqTask
from torch import Tensor, nn
from torch.utils.data import Dataset

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.user_code.foreign import MODULE_INTERNALS, home_of, is_foreign
from fairseq_tpu.user_code.reachable import MISSING, Holds, content, entries, label_of, same, walk

_LEFT_ALONE = (Dataset, Dictionary, iterators.EpochBatchIterating, logging.Logger, threading.Thread)
"""The loader and the log go on meanwhile."""
_NO_STATE = MODULE_INTERNALS | {"_parent", "_metadata"}
"""The last two are omegaconf's."""
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _generators() -> tuple[Any, ...]:
    with data_utils.numpy_seed(None):  # It waits for a loader's thread to put the state back.
        state: Any = np.random.get_state()
    return (
        random.getstate(),
        (state[1].tobytes(), *state[2:]),
        torch.get_rng_state().numpy().tobytes(),
    )


def _state_of(opaque: Any) -> Any:
    """Of an iterator or a random generator, and bytes if a copy can be made from it."""
    if isinstance(opaque, GeneratorType):
        frame = opaque.gi_frame
        return frame and (frame.f_lasti, *frame.f_locals.values())
    if isinstance(opaque, (Iterator, *_RANDOM)):
        unpicklable = contextlib.suppress(TypeError, AttributeError, pickle.PicklingError)
        with unpicklable, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return pickle.dumps(opaque)
    return None


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | collections.deque):
        return any(_holds_tensor(x) for _, x in entries(value))
    return isinstance(value, Tensor)


class Snapshot:
    """Everything within reach of `roots`, and of the user's modules that define them."""

    def __init__(self, roots: Iterable[Any]) -> None:
        roots = list(roots)
        self._packages = {type(root).__module__.partition(".")[0] for root in roots}
        self._tables: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._wholes: list[tuple[str, Any, Any]] = []
        """Sets and arrays, each with a copy."""
        self._opaque: list[tuple[str, Any, Any]] = []
        self._homes: list[tuple[str, Any]] = [(type(root).__name__, root) for root in roots]
        for holds, owner, held, label in walk(self._homes, self._follows, self._enters):
            if holds is Holds.OPAQUE:
                self._opaque.append((label, held, _state_of(held)))
            elif isinstance(held, Tensor):
                self._wholes += [(label, held, held.detach().clone())] if held.is_cpu else []
            elif holds is Holds.NUMBERS or isinstance(held, set):
                self._wholes.append((label, held, copy.copy(held)))
            elif not isinstance(held, tuple | frozenset):
                self._tables.append((owner, held, dict(entries(held))))
        with data_utils.numpy_seed(None):
            self._numpy, self._torch = np.random.get_state(), torch.get_rng_state()
        self._generators = _generators()

    def _follows(self, owner: Any, name: str, value: Any) -> bool:
        is_internal = str(name).startswith("__") and not isinstance(owner, type | FunctionType)
        is_weight = isinstance(owner, nn.Module) and name not in vars(owner)
        return not (is_internal or is_weight or name in _NO_STATE)

    def _enters(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type | ModuleType | FunctionType):
            home = home_of(value)
            is_installed = "-packages" in (getattr(home, "__file__", None) or "")
            package = getattr(home, "__name__", "").partition(".")[0]
            if not is_foreign(value) or (is_installed and package not in self._packages):
                return False
            self._homes.append((package, home))
            return True
        is_ours = kind.__module__.startswith("fairseq_tpu.")
        if issubclass(kind, np.ndarray):
            return bool(value.flags.writeable) and kind is not np.memmap
        return not issubclass(kind, (*_LEFT_ALONE, nn.Parameter)) and (
            not is_ours or issubclass(kind, nn.Module | FairseqTask)
        )

    def _changes(self) -> Iterator[tuple[Any, Any, Any, Any, Any]]:
        for owner, held, before in self._tables:
            now = dict(entries(held))
            for key in reversed({**before, **now}):  # Backwards, so that a list can be cut.
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if not same(old, new) and not str(key).startswith("__"):
                    yield owner, held, key, old, new

    def _undo(self, wanted: Callable[[Any], bool]) -> str | None:
        """Returns the name of a change that stays."""
        stays, removed = None, []
        for owner, held, key, old, new in list(self._changes()):
            if not wanted(new):
                stays = label_of(owner, key)
            elif isinstance(owner, type):
                delattr(owner, key) if old is MISSING else setattr(owner, key, old)
            elif old is MISSING:
                del held[key]
            elif isinstance(held, list | collections.deque) and new is MISSING:
                removed.append((held, old))
            else:
                held[key] = old
        for held, old in reversed(removed):
            held.append(old)
        return stays

    def _changed_wholes(self) -> list[tuple[str, Any, Any]]:
        return [
            (label, held, old)
            for label, held, old in self._wholes
            if (held != old if isinstance(held, set) else content(held) != content(old))
        ]

    def _advanced(self) -> list[int]:
        return [n for n, (_, x, old) in enumerate(self._opaque) if not same(old, _state_of(x))]

    def _rewind(self, place: int) -> None:
        """Few iterators can be set back, so a copy of its earlier self takes its place."""
        label, advanced, state = self._opaque[place]
        holding = [(x, key) for *_, x in self._tables for key in x if x[key] is advanced]
        if not isinstance(state, bytes):
            raise UnsupportedError(
                f"it advances the generator {label}, which cannot be set back after a trial run; "
                "keep a count, or use the update's number"
            )
        earlier = pickle.loads(state)
        self._opaque[place] = label, earlier, _state_of(earlier)
        for table, key in holding:
            table[key] = earlier

    def restore(self) -> None:
        for place in self._advanced():
            self._rewind(place)
        self._undo(lambda new: True)
        for _, held, old in self._changed_wholes():
            if isinstance(held, set):
                held.clear()
                held.update(old)
            elif isinstance(held, Tensor):
                held.detach().copy_(old)
            else:
                held[... if isinstance(held, np.ndarray) else slice(None)] = old
        random.setstate(self._generators[0])
        with data_utils.numpy_seed(None):
            np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)

    def forget_tensors(self) -> str | None:
        """After a trace, whose tensors have no values. Returns what else it has changed."""
        changed = [self._undo(_holds_tensor), *(label for label, *_ in self._changed_wholes())]
        changed += [self._opaque[place][0] for place in self._advanced()]
        changed += ["a random generator"] if _generators() != self._generators else []
        return next(filter(None, changed), None)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *unused: Any) -> None:
        self.restore()
