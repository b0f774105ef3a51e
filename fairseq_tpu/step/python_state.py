"""The Python values that a trace reads, which a replay would freeze, and those that it writes."""

import contextlib
import math
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_tpu.modules.foreign import MODULE_INTERNALS, containers, entries, is_foreign_file

_PLAIN = (bool, int, float, str, bytes, np.generic, type(None))
_MISSING = object()
_MOST_COMPARED = 4096
_MOST_WEIGHTS = 64


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    by_value = isinstance(old, (*_PLAIN, MethodType)) and type(old) is type(new)
    return old is new or (by_value and bool(old == new))


def _label(owner: Any, key: Any) -> str:
    named = owner if isinstance(owner, type | ModuleType) else type(owner)
    return f"{named.__name__}.{key}"


def _generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return (
        random.getstate(),
        (state[1].tobytes(), *state[2:]),
        torch.get_rng_state().numpy().tobytes(),
    )


class Snapshot:
    """Every attribute within reach of `roots`, as it is now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        reached = containers(roots, lambda name: name not in ("_content", "_parent", "_metadata"))
        self._copies = [
            (owner, held, dict(entries(held))) for owner, held in reached if type(held) is not tuple
        ]
        self._numpy, self._torch = np.random.get_state(), torch.get_rng_state()
        self._generators = _generators()

    def _changes(self) -> Iterator[tuple[Any, Any, Any, Any, Any]]:
        for owner, held, before in self._copies:
            now = dict(entries(held))
            for key in reversed({**before, **now}):  # Backwards, so that a list can be cut.
                old, new = before.get(key, _MISSING), now.get(key, _MISSING)
                if not _same(old, new) and not str(key).startswith("__"):
                    yield owner, held, key, old, new

    def _undo(self, wanted: Callable[[Any], bool]) -> str | None:
        """Returns the name of a change that stays."""
        stays = None
        for owner, held, key, old, new in list(self._changes()):
            if not wanted(new):
                stays = _label(owner, key)
            elif isinstance(owner, type):
                delattr(owner, key) if old is _MISSING else setattr(owner, key, old)
            elif old is _MISSING:
                del held[key]
            elif isinstance(held, list) and new is _MISSING:
                held.insert(min(key, len(held)), old)
            else:
                held[key] = old
        return stays

    def restore(self) -> None:
        self._undo(lambda new: True)
        random.setstate(self._generators[0])
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)

    def forget_tensors(self) -> str | None:
        """After a trace, whose tensors have no values. Returns what else it has changed."""
        changed = self._undo(_holds_tensor)
        return changed or ("a random generator" if _generators() != self._generators else None)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *unused: Any) -> None:
        self.restore()


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(_holds_tensor(own) for _, own in entries(value))
    return isinstance(value, Tensor)


def _content(value: Any) -> Any:
    """Of what can change while it stays the same object."""
    if isinstance(value, Tensor):
        return value._version, value.data_ptr()
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MOST_COMPARED else None
    return frozenset(value) if isinstance(value, set) else tuple(value)


def magnitudes(value: Any) -> list[float]:
    """Of the numbers in it that could weigh a term. Of a large array, how many are not zero."""
    if isinstance(value, Tensor | np.ndarray):
        is_small = math.prod(value.shape) <= _MOST_WEIGHTS
        value = value.reshape(-1).tolist() if is_small else int((value != 0).sum())
    numbers = value[:_MOST_WEIGHTS] if isinstance(value, list | tuple) else [value]
    return [abs(float(x)) for x in numbers if isinstance(x, int | float | np.floating | np.integer)]


class Reads:
    """The names that the running code mentions. It can have read no attribute by another."""

    def __init__(self) -> None:
        self._codes: set[CodeType] = set()
        self._roots: list[Any] = []

    def _note(self, frame: FrameType, event: str, unused: Any) -> None:
        if event == "call" and frame.f_code not in self._codes:
            self._codes.add(code := frame.f_code)
            if is_foreign_file(code.co_filename):
                self._roots += [sys.modules.get(frame.f_globals.get("__name__", ""))]
                self._roots += [frame.f_locals.get(name) for name in code.co_freevars]

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before)

    def guards(self, roots: Iterable[Any], on_devices: Iterable[Tensor]) -> "Guards":
        names = {"_content", "_val"}  # Where omegaconf keeps a value.
        for code in self._codes:
            names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
        return Guards([*roots, *self._roots], names - {"_parent"}, set(map(id, on_devices)))


class Guards:
    """Tells whether a value under one of `names` has changed, in a few microseconds if none has."""

    def __init__(self, roots: Iterable[Any], names: set[str], on_devices: set[int]) -> None:
        self._getters: list[tuple[Callable[..., Any], Any]] = []
        self._labels: list[str] = []
        self._sized: list[Any] = []
        self._mutable: list[tuple[str, Any, Any]] = []
        for owner, held in containers(roots, names.__contains__):
            if isinstance(held, list):
                self._mutable.append(("a list", held, _content(held)))
            if isinstance(held, list | tuple):
                continue
            # An attribute may be set for the first time.
            self._sized += [held] * (held is owner or not isinstance(owner, ModuleType))
            if isinstance(owner, nn.Module):
                self._sized += [owner._forward_hooks, owner._forward_pre_hooks]
                self._watch(owner, owner._modules, owner._modules, on_devices)
            keys = held if held is owner else (names & held.keys()) - MODULE_INTERNALS
            self._watch(owner, held, keys, on_devices)
        self._values, self._sizes = self._read(), list(map(len, self._sized))
        self.magnitudes: dict[tuple[str, int], float] = {}
        """By the label and the place within its value; the greatest, where several have one."""
        for label, value in zip(self._labels, self._values, strict=True):
            if not isinstance(value, Tensor) or (value.is_cpu and id(value) not in on_devices):
                for place, x in enumerate(magnitudes(value)):
                    self.magnitudes[label, place] = max(x, self.magnitudes.get((label, place), 0))

    def _watch(self, owner: Any, held: Any, keys: Iterable[Any], on_devices: set[int]) -> None:
        for key in keys:
            self._getters.append((held.get, key))
            self._labels.append(label := _label(owner, key))
            value = held[key]
            if isinstance(value, Tensor | np.ndarray | set) and id(value) not in on_devices:
                self._mutable.append((label, value, _content(value)))

    def _read(self) -> list[Any]:
        return [get(key, _MISSING) for get, key in self._getters]

    def changed(self) -> str | None:
        now = self._read()
        if not all(map(operator.is_, now, self._values)):
            for label, old, new in zip(self._labels, self._values, now, strict=True):
                if not _same(old, new):
                    return label
        for label, value, content in self._mutable:
            found = _content(value)
            if not (_same(content, found) if isinstance(found, tuple) else content == found):
                return label
        return "an attribute" if list(map(len, self._sized)) != self._sizes else None
