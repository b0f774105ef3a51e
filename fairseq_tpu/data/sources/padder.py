"""Pad any batch. A few collated ones show which axes follow which length, and what pads them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.errors import UnsupportedError, untouchable
from fairseq_tpu.operations.extents import at_most
from fairseq_tpu.operations.numbers import as_number
from fairseq_tpu.xla.nests import static

_MOST_VARIANTS = 4
"""Of an entry that is no number, such as a string. Each value is a graph."""


def _flatten(sample: Any) -> tuple[dict[str, Any], Any]:
    """By their paths. A list of anything but tensors and further entries is one leaf."""

    def is_leaf(x: Any) -> bool:
        return isinstance(x, list | tuple) and not any(
            isinstance(entry, Tensor | dict) for entry in x
        )

    leaves, structure = pytree.tree_flatten_with_path(sample, is_leaf)
    return {pytree.keystr(path): leaf for path, leaf in leaves}, structure


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


class Trials:
    """The batches of single examples, and after them those of several."""

    def __init__(self, collate: Callable[[list[int]], Any], examples: list[int]) -> None:
        count, self.examples = len(examples), examples
        groups = [[0, count - 1], [*range(0, count, 5)], [*range(1, count, 3)], [*range(count)][:3]]
        self.members = [[n] for n in range(count)] + [group for group in groups if group]
        self.samples = [collate([examples[n] for n in members]) for members in self.members]
        self.leaves = [_flatten(sample)[0] for sample in self.samples]
        self.paths = list({path: None for leaves in self.leaves for path in leaves})

    def values(self, path: str) -> dict[int, Any]:
        """By the trials that have one."""
        return {
            n: leaves[path] for n, leaves in enumerate(self.leaves) if leaves.get(path) is not None
        }

    def axes(self) -> Iterator[tuple[tuple[str, int], np.ndarray]]:
        """Of the tensors that every batch has: the path and the axis, and its size in each."""
        for path in self.paths:
            shapes = [x.shape for x in self.values(path).values() if isinstance(x, Tensor)]
            if len(shapes) == len(self.samples) and len(set(map(len, shapes))) == 1:
                yield from (((path, axis), x) for axis, x in enumerate(np.array(shapes).T))


def widths_at(sample: Any, axes: Sequence[tuple[str, int]]) -> tuple[int, ...]:
    leaves, _ = _flatten(sample)
    return tuple(leaves[path].size(axis) for path, axis in axes)


class _Size(NamedTuple):
    """So many times the rows, plus perhaps the width of a field, plus a constant."""

    rows: int
    field: int | None
    constant: int

    def within(self, shape: Shape) -> int:
        width = 0 if self.field is None else shape.lengths[self.field]
        return self.rows * shape.rows + width + self.constant


@dataclass
class _Entry:
    empty: np.ndarray
    sizes: list[_Size]
    fills: list[Any]
    greatest: _Size | None
    """What its greatest value follows, if it holds lengths."""
    is_number: bool


class _Array(NamedTuple):
    is_number: bool
    most: int | None


@static
@dataclass(frozen=True)
class Form:
    """A batch without its arrays."""

    structure: Any
    leaves: tuple[tuple[str, Any], ...]
    """Each is a `constant`, an `array`, one that is `shared` with the batch, or `lost`."""

    def filled(self, arrays: Sequence[Tensor], batch: Mapping[str, Tensor]) -> Any:
        rest = iter(arrays)

        def leaf(kind: str, value: Any) -> Any:
            if kind == "array":
                array = as_number(next(rest)) if value.is_number else next(rest)
                return array if value.most is None else at_most(array, value.most)
            if kind == "lost":
                return untouchable(f"it reads sample{value}, which has no static shape")
            return batch[value] if kind == "shared" else value

        return self.structure.unflatten([leaf(*entry) for entry in self.leaves])


class Padder:
    def __init__(self, trials: Trials, widths: np.ndarray, shared: Mapping[str, str]) -> None:
        """`widths` is [trial, field]. `shared` has the entries that the source pads itself."""
        self._trials, self._widths, self._shared = trials, widths, shared
        self._rows = np.array(list(map(len, trials.members)))
        self._constants: set[str] = set()
        learned = {path: self._learn(path) for path in trials.paths if path not in shared}
        self._entries = {path: entry for path, entry in learned.items() if entry}
        forms = (self._constants_of(leaves) for leaves in trials.leaves)
        self.variants = list(dict(zip(forms, trials.examples, strict=False)).values())
        """An example for each combination of constants."""

    def _constants_of(self, leaves: dict[str, Any]) -> tuple[Any, ...]:
        return tuple((k, x if k in self._constants else x is None) for k, x in leaves.items())

    def _size(self, sizes: dict[int, Any]) -> _Size | None:
        found, among = np.array([*sizes.values()]), [*sizes]
        for field, widths in reversed(list(enumerate(self._widths[among].T))):
            if not np.ptp(found - widths) and (np.ptp(found) or found[0] == widths[0] > 1):
                return _Size(0, field, int(found[0] - widths[0]))
        if not np.ptp(found):
            return _Size(0, None, int(found[0]))
        rows = self._rows[among]
        return _Size(int(found[0] // rows[0]), None, 0) if not np.ptp(found / rows) else None

    def _fill(self, values: dict[int, Tensor], sizes: list[_Size], axis: int) -> Any:
        """The value that batches have more often than their examples have it alone."""
        at = tuple(
            0 if n != axis and x.field is not None else slice(None) for n, x in enumerate(sizes)
        )
        excess: Counter[Any] = Counter()
        for trial, members in enumerate(self._trials.members):
            if len(members) > 1 and values.keys() >= {trial, *members}:
                for counted, sign in ((trial, 1), *((member, -1) for member in members)):
                    found, counts = values[counted][at].unique(return_counts=True)
                    excess.update(dict(zip(found.tolist(), (sign * counts).tolist(), strict=True)))
        return next((value for value, count in excess.most_common(1) if count > 0), 0)

    def _learn(self, path: str) -> _Entry | None:
        values = self._trials.values(path)
        are_numbers = all(map(_is_number, values.values()))
        plain = all(isinstance(x, Hashable) and not torch.is_tensor(x) for x in values.values())
        if plain and len({*values.values()}) <= (1 if are_numbers else _MOST_VARIANTS):
            self._constants.add(path)
            return None
        if not (
            are_numbers or all(torch.is_tensor(x) and not x.is_sparse for x in values.values())
        ):
            return None
        values = {n: torch.as_tensor(x) for n, x in values.items()}
        first, *_ = values.values()
        if any(x.dim() != first.dim() for x in values.values()):
            return None
        sizes: list[Any] = [
            self._size({n: x.size(axis) for n, x in values.items()}) for axis in range(first.dim())
        ]
        if None in sizes:
            return None
        fills = {
            n: self._fill(values, sizes, n) for n, x in enumerate(sizes) if x.field is not None
        }
        of_rows = [0, *fills.values()][-1]
        greatest = None
        if first.dim() <= 1 and not first.is_floating_point() and first.numel():
            greatest = self._size({n: int(x.max()) for n, x in values.items()})
        return _Entry(
            np.zeros([0] * first.dim(), np.result_type(*(x.numpy() for x in values.values()))),
            sizes,
            [fills.get(axis, of_rows) for axis in range(first.dim())],
            greatest if greatest and greatest[:2] != (0, None) else None,
            are_numbers,
        )

    def _padded(self, path: str, value: Any, stock: Shape | None, shape: Shape) -> np.ndarray:
        entry = self._entries[path]
        array = entry.empty if stock is None else np.array(np.asarray(value), entry.empty.dtype)
        if stock and np.asarray(value).dtype.kind == "f" != array.dtype.kind:
            array = np.asarray(value).astype(np.float32)  # The trials had only whole numbers.
        if stock and (expected := tuple(x.within(stock) for x in entry.sizes)) != array.shape:
            raise UnsupportedError(
                f"sample{path} has the shape {[*array.shape]} where other batches suggest "
                f"{[*expected]}; let each of its axes follow a length of the examples"
            )
        # An axis at a time, since attention's bias has other padding in rows than in columns.
        for axis, (size, fill) in enumerate(zip(entry.sizes, entry.fills, strict=True)):
            wider = (*array.shape[:axis], size.within(shape), *array.shape[axis + 1 :])
            array = pad_to(array[tuple(map(slice, wider))], wider, fill)
        return array

    def pad(self, sample: Any, stock: Shape | None, shape: Shape, packed: bool) -> dict[str, Any]:
        """`stock` has the sample's own rows and widths. Without a sample, it gives filler."""
        leaves, structure = _flatten(self._trials.samples[0] if sample is None else sample)
        arrays, form = [], list[tuple[str, Any]]()
        for path, value in leaves.items():
            entry = self._entries.get(path)
            if path in self._shared:
                form.append(("shared", self._shared[path]))
            elif value is None or (path in self._constants and not torch.is_tensor(value)):
                form.append(("constant", value))
            elif entry is None or (packed and entry.sizes):
                form.append(("lost", f"{path}{' under --pack' * packed}"))
            else:
                arrays.append(self._padded(path, value, stock, shape))
                most = entry.greatest.within(shape) if entry.greatest and not packed else None
                form.append(("array", _Array(entry.is_number, most)))
        return {"form": Form(structure, tuple(form)), "arrays": arrays}
