"""Batch shapes, the flags that bound them, and the lengths that they must hold.

An example has one length per field: source and target, say.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fairseq_tpu.errors import UsageError

TILE = 128
"""A TPU pads the last axis of a tensor to this; in attention, that axis is the length."""

_AT_ONCE = 2**20
"""Examples, so that temporary arrays stay small."""


@dataclass(frozen=True)
class Shape:
    rows: int
    lengths: tuple[int, ...]

    @property
    def slots(self) -> int:
        return self.rows * sum(self.lengths)

    def __str__(self) -> str:
        lengths = self.lengths if len(set(self.lengths)) > 1 else self.lengths[:1]
        return f"{self.rows}x" + "/".join(map(str, lengths))

    def as_plain_data(self) -> list[int]:
        return [self.rows, *self.lengths]

    @classmethod
    def from_plain_data(cls, data: Sequence[int]) -> "Shape":
        return cls(data[0], tuple(data[1:]))

    def holds(self, lengths: Sequence[int]) -> bool:
        return all(length <= room for length, room in zip(lengths, self.lengths, strict=True))


@dataclass(frozen=True)
class Limits:
    """fairseq's batch flags, which hold for each replica."""

    max_tokens: int | None = None
    max_rows: int | None = None
    row_multiple: int = 1
    length_multiple: int = 1
    max_lengths: tuple[int, ...] | None = None
    """Per field, what the model has positions for."""
    crops: bool = False
    """Whether a batch is cut to its shortest example."""

    def rows_for(self, length: int) -> int:
        bounds = [self.max_rows, self.max_tokens and self.max_tokens // length]
        rows = max(1, min(bound for bound in bounds if bound is not None))
        return rows - rows % self.row_multiple if rows >= self.row_multiple else rows

    def padded(self, length: int, field: int) -> int:
        """The next length that is worth a shape, unless a limit comes first."""
        # As in fairseq, a lone example that fits --max-tokens is padded to the multiple regardless.
        budget = self.max_tokens and max(self.max_tokens, round_up(length, self.length_multiple))
        ceilings = [budget, self.max_lengths and self.max_lengths[field]]
        rounded = int(round_to_grid(np.array(length), self.length_multiple))
        return max(length, min([rounded, *(ceiling for ceiling in ceilings if ceiling)]))

    def padded_lengths(self, lengths: np.ndarray) -> tuple[int, ...]:
        return tuple(self.padded(length, field) for field, length in enumerate(lengths.tolist()))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def sizes_of(lengths: np.ndarray) -> np.ndarray:
    """Each example's longest field. NumPy reduces a short last axis slowly."""
    return functools.reduce(np.maximum, lengths.T)


def pieces(count: int) -> list[slice]:
    return [slice(start, start + _AT_ONCE) for start in range(0, count, _AT_ONCE)]


def round_to_grid(lengths: np.ndarray, multiple: int) -> np.ndarray:
    """16 to 32 steps per doubling, so the search is as quick for audio as for sentences."""
    lengths = np.maximum(lengths, 1)
    step = np.maximum(2, 2 ** np.frexp(lengths - 1)[1].astype(np.int64) // 32)
    step = np.lcm(step, multiple)
    return -(-lengths // step) * step


@dataclass(frozen=True)
class LengthHistogram:
    """The lengths of one shard or subset, in a form whose size does not grow with the data."""

    sizes: np.ndarray
    """Each distinct length of an example's longest field, ascending."""
    counts: np.ndarray
    longest: np.ndarray
    """Per size, the longest of each field."""
    totals: np.ndarray
    """Per field, the sum of all lengths."""

    @classmethod
    def of(cls, lengths: np.ndarray, weights: np.ndarray | None = None) -> "LengthHistogram":
        """`weights` says how often each example is expected in an epoch."""
        longest = np.full((lengths.shape[1], int(lengths.max()) + 1), -1, lengths.dtype)
        counts = np.zeros(longest.shape[1], np.int64 if weights is None else float)
        for piece in pieces(len(lengths)):
            size = sizes_of(lengths[piece]).astype(np.int64)
            counts += np.bincount(size, None if weights is None else weights[piece], len(counts))
            for field, column in enumerate(lengths[piece].T):
                np.maximum.at(longest[field], size, column)
        sizes = np.flatnonzero(longest[0] >= 0)
        totals = totals_of(lengths) if weights is None else weights @ lengths
        return cls(sizes, counts[sizes], longest.T[sizes], totals)

    def as_plain_data(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> "LengthHistogram":
        return cls(*(np.array(data[field.name]) for field in fields(cls)))

    @classmethod
    def mean_of(cls, histograms: Sequence["LengthHistogram"]) -> "LengthHistogram":
        """It has the longest examples of them all."""
        sizes, places = np.unique(
            np.concatenate([x.sizes for x in histograms]), return_inverse=True
        )
        counts = np.bincount(places, np.concatenate([x.counts for x in histograms])) / len(
            histograms
        )
        longest = np.zeros((len(sizes), histograms[0].longest.shape[1]), np.int64)
        np.maximum.at(longest, places, np.concatenate([x.longest for x in histograms]))
        return cls(sizes, counts, longest, np.mean([x.totals for x in histograms], axis=0))

    def longest_up_to(self, size: float) -> np.ndarray:
        """Per field, among the examples of at most that size."""
        return self.longest[self.sizes <= size].max(axis=0)


def totals_of(lengths: np.ndarray) -> np.ndarray:
    return np.array([column.sum(dtype=np.int64) for column in lengths.T])


def parse_shapes(words: Sequence[str] | str, field_count: int) -> tuple[Shape, ...]:
    """Read `256x64 512x32`; `128x64/32` gives source and target their own lengths."""
    text = words if isinstance(words, str) else " ".join(map(str, words))
    shapes: dict[tuple[int, ...], Shape] = {}
    for word in text.replace(",", " ").split():
        numbers = re.fullmatch(r"([0-9]+)[xX*]([0-9]+(?:/[0-9]+)*)", word)
        lengths = tuple(map(int, numbers[2].split("/"))) if numbers else ()
        if not numbers or len(lengths) not in (1, field_count) or 0 in (int(numbers[1]), *lengths):
            raise UsageError(
                f"--input-shapes: {word!r} is no shape; write ROWSxLENGTH, as in 256x64"
            )
        shape = Shape(int(numbers[1]), lengths * (field_count // len(lengths)))
        if shapes.setdefault(shape.lengths, shape) != shape:
            raise UsageError(
                f"--input-shapes: {shapes[shape.lengths]} and {shape} have the same length; "
                "keep one of them"
            )
    if not shapes:
        raise UsageError("--input-shapes names no shape; write ROWSxLENGTH, as in 256x64")
    return tuple(sorted(shapes.values(), key=lambda shape: (max(shape.lengths), shape.lengths)))


def check_shapes(shapes: Sequence[Shape], limits: Limits) -> None:
    """Refuse named shapes that contradict the other batch flags."""
    for shape in shapes:
        tokens = shape.rows * max(shape.lengths)
        if limits.max_tokens and tokens > limits.max_tokens:
            problem = f"holds {tokens} tokens; raise --max-tokens {limits.max_tokens} or drop it"
        elif limits.max_rows and shape.rows > limits.max_rows:
            problem = f"has too many rows; raise --batch-size {limits.max_rows} or drop it"
        elif shape.rows > limits.row_multiple and shape.rows % limits.row_multiple:
            problem = (
                f"has rows that are no multiple of {limits.row_multiple}; "
                "change them, or set --required-batch-size-multiple 1"
            )
        elif any(length % limits.length_multiple for length in shape.lengths):
            problem = f"does not fit --required-seq-len-multiple {limits.length_multiple}"
        else:
            continue
        raise UsageError(f"--input-shapes: {shape} {problem}")


def assign(lengths: np.ndarray, shapes: Sequence[Shape]) -> np.ndarray:
    """Each example's shape, or -1 where none holds it."""
    chosen = np.full(len(lengths), -1, np.int16)
    for piece in pieces(len(lengths)):
        columns, of_piece = np.ascontiguousarray(lengths[piece].T), chosen[piece]
        for index in reversed(range(len(shapes))):
            of_piece += fits(columns.T, shapes[index]) * (index - of_piece)
    return chosen


def fits(lengths: np.ndarray, shape: Shape) -> np.ndarray:
    pairs = zip(lengths.T, shape.lengths, strict=True)
    return functools.reduce(np.logical_and, (column <= room for column, room in pairs))
