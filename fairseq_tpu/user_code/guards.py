"""Watch every Python value that a trace has read, since a replay would freeze it."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_tpu.user_code.foreign import is_trusted
from fairseq_tpu.user_code.reachable import MISSING, Container, Holds, content, label_of, same, walk
from fairseq_tpu.user_code.reads import Reads

_MOST_BYTES = 2**28
"""Beyond this, tracing is quicker than comparing."""
_MOST_WEIGHTS, _MOST_ENTRIES = 64, 1024
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_WEIGHTS = ("_parameters", "_buffers")
"""Tables that count as a module's attributes."""


def magnitudes(value: Any) -> list[float]:
    """Of the numbers in it that could weigh a term. Of very many, how many are not zero."""
    if isinstance(value, Tensor | np.ndarray):
        is_small = math.prod(value.shape) <= _MOST_WEIGHTS
        value = value.reshape(-1).tolist() if is_small else int((value != 0).sum())
    numbers = [
        abs(float(x))
        for x in (value if isinstance(value, list) else [value])
        if isinstance(x, int | float | np.floating | np.integer)
    ]
    return numbers if len(numbers) <= _MOST_ENTRIES else [sum(map(bool, numbers))]


def _is_bound_in(owner: Any, name: str) -> bool:
    """Whether it is a function's default or a variable of its closure."""
    return isinstance(owner, FunctionType) and name in (*_DEFAULTS, *owner.__code__.co_freevars)


class Guards:
    """Tells whether anything that `reads` leads to from `roots` has changed."""

    def __init__(self, reads: Reads, roots: Iterable[Any], on_devices: Iterable[Tensor]) -> None:
        names = reads.names()
        self._reads, self._names, self._used = reads, names.mentioned, names.used
        self._on_devices = set(map(id, on_devices))
        self._getters: list[tuple[Callable[..., Any], Any]] = []
        self._labels: list[str] = []
        self._views: list[Any] = []
        """Live views of collections, and of the names that objects have."""
        self._view_labels: list[str] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._room = _MOST_BYTES
        self._unwatchable = names.unwatchable
        self.magnitudes: dict[tuple[str, int], float] = {}
        """By the label and the place within its value; the greatest, where several have one."""
        self._in_use: list[tuple[str, Any]] = []
        """What followed code has had in its own hands."""
        for table, name in {(id(x[0]), x[1]): x for x in names.globals}.values():
            self._watch(table, name, f"{table.get('__name__', 'import')}.{name}", is_used=True)
        labelled = [(type(root).__name__, root) for root in roots]
        for container in walk([*labelled, *self._in_use], self._follows):
            self._add(container)
        for container in walk([*self._in_use], lambda *attribute: False):
            if container.holds is Holds.OPAQUE:
                self._unwatchable = self._unwatchable or container.label
        self._values, self._entries, self._sizes = self._read()

    def _follows(self, owner: Any, name: str, value: Any) -> bool:
        if _is_bound_in(owner, name):
            return owner.__code__ in self._reads.codes
        if isinstance(owner, ModuleType) or (isinstance(owner, type) and is_trusted(owner)):
            return name in self._used
        # Python calls a method such as `__getitem__` without naming it.
        function = getattr(value, "__func__", value) if isinstance(owner, type) else None
        has_run = isinstance(function, FunctionType) and function.__code__ in self._reads.codes
        return (has_run or name in self._names) and name not in _WEIGHTS

    def _note_numbers(self, label: str, value: Any) -> None:
        for place, x in enumerate(magnitudes(value)):
            self.magnitudes[label, place] = max(x, self.magnitudes.get((label, place), 0))

    def _watch(self, table: Any, name: str, label: str, is_used: bool) -> None:
        self._getters.append((table.get, name))
        self._labels.append(label)
        value = table.get(name)
        self._in_use += [(label, value)] if is_used else []
        if isinstance(value, int | float | np.generic):
            self._note_numbers(label, value)

    def _watch_view(self, view: Any, label: str) -> None:
        self._views.append(view)
        self._view_labels.append(label)

    def _add(self, container: Container) -> None:
        holds, owner, held, label = container
        if holds is Holds.ATTRIBUTES:
            for name, value in list(held.items()):
                if self._follows(owner, name, value):
                    is_bound = _is_bound_in(owner, name)
                    is_used = (
                        owner.__code__ in self._reads.followed if is_bound else name in self._used
                    )
                    self._watch(held, name, label_of(owner, name), is_used)
            # An attribute may be set for the first time. A module gains one with each import.
            if isinstance(owner, ModuleType):
                for name in () if is_trusted(owner) else self._used - held.keys():
                    self._watch(held, name, label_of(owner, name), is_used=False)
            else:
                self._watch_view(held.keys(), f"an attribute of {label}")
        elif holds is Holds.ENTRIES:
            views = [held.keys(), held.values()] if hasattr(held, "values") else [held]
            self._note_numbers(label, list(views[-1]))
            for view in views if not isinstance(held, tuple | frozenset) else ():
                self._watch_view(view, label)
        elif holds is Holds.NUMBERS and id(held) not in self._on_devices:
            self._room -= getattr(held, "nbytes", 0) if not getattr(held, "is_sparse", 0) else 0
            if self._room < 0:
                self._unwatchable = self._unwatchable or label
            elif (numbers := content(held)) is not None:
                self._arrays.append((label, held, numbers))
                self._note_numbers(label, held)

    def _read(self) -> tuple[list[Any], list[Any], list[int]]:
        return (
            [get(key, MISSING) for get, key in self._getters],
            list(itertools.chain.from_iterable(self._views)),
            list(map(len, self._views)),
        )

    def changed(self) -> str | None:
        """The name of such a value, or of one that cannot be watched."""
        if self._unwatchable:
            return self._unwatchable
        values, entries, sizes = self._read()
        repeated = map(itertools.repeat, self._view_labels, sizes)
        for labels, before, now in (
            (self._labels, self._values, values),
            (self._view_labels, self._sizes, sizes),
            (itertools.chain.from_iterable(repeated), self._entries, entries),
        ):
            if not all(map(operator.is_, before, now)):
                for label, old, new in zip(labels, before, now, strict=True):
                    if not same(old, new):
                        return label
        return next((label for label, held, old in self._arrays if content(held) != old), None)
