"""Choose the few batch shapes that waste the least on a data set.

An example has one length per field (source and target, say), and goes into the first shape that
holds all of them.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Limits:
    """fairseq's batch flags, which hold for each replica."""

    max_tokens: int | None = None
    max_rows: int | None = None
    row_multiple: int = 1
    length_multiple: int = 1
    max_lengths: tuple[int, ...] | None = None
    """Per field, what the model has positions for."""

    def rows_for(self, length: int) -> int:
        bounds = [self.max_rows, self.max_tokens and self.max_tokens // length]
        rows = max(1, min(bound for bound in bounds if bound is not None))
        return rows - rows % self.row_multiple if rows >= self.row_multiple else rows

    def padded(self, length: int, field: int) -> int:
        """The next length that is worth a shape, unless a limit comes first."""
        # As in fairseq, a lone example that fits --max-tokens is padded to the multiple regardless.
        budget = self.max_tokens and max(self.max_tokens, round_up(length, self.length_multiple))
        ceilings = [budget, self.max_lengths and self.max_lengths[field]]
        rounded = int(_round_to_grid(np.array(length), self.length_multiple))
        return max(length, min([rounded, *(ceiling for ceiling in ceilings if ceiling)]))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def sizes_of(lengths: np.ndarray) -> np.ndarray:
    """Each example's longest field. NumPy reduces a short last axis slowly."""
    return functools.reduce(np.maximum, lengths.T)


def pieces(count: int) -> list[slice]:
    return [slice(start, start + _AT_ONCE) for start in range(0, count, _AT_ONCE)]


def _round_to_grid(lengths: np.ndarray, multiple: int) -> np.ndarray:
    """16 to 32 steps per doubling, so the search is as quick for audio as for sentences."""
    lengths = np.maximum(lengths, 1)
    step = np.maximum(2, 2 ** np.frexp(lengths - 1)[1].astype(np.int64) // 32)
    step = np.lcm(step, multiple)
    return -(-lengths // step) * step


@dataclass(frozen=True)
class Census:
    """The lengths of one shard or subset, in a form whose size does not grow with the data."""

    sizes: np.ndarray
    """Each distinct length of an example's longest field, ascending."""
    counts: np.ndarray
    longest: np.ndarray
    """Per size, the longest of each field."""
    totals: np.ndarray
    """Per field, the sum of all lengths."""
    cells: np.ndarray | None = None
    """For up to two fields: each distinct set of lengths, rounded to the grid, and its count."""

    @classmethod
    def of(cls, lengths: np.ndarray, weights: np.ndarray | None = None) -> "Census":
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
        return cls(sizes, counts[sizes], longest.T[sizes], totals, _joint(lengths, weights))

    def as_plain_data(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items() if values is not None}

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> "Census":
        return cls(**{name: np.array(values) for name, values in data.items()})

    def batches(self, limits: Limits) -> float:
        """About how many there are if each holds examples of one size, as fairseq's nearly do."""
        return float(self.counts @ [1 / limits.rows_for(max(1, n)) for n in self.sizes.tolist()])


def _joint(lengths: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    if lengths.shape[1] > 2:
        return None
    grid, ranks = np.unique(
        _round_to_grid(np.arange(int(lengths.max()) + 1), 1), return_inverse=True
    )
    axes = (len(grid),) * lengths.shape[1]
    counts = np.zeros(math.prod(axes))
    for piece in pieces(len(lengths)):
        places = np.ravel_multi_index(tuple(ranks.take(own) for own in lengths[piece].T), axes)
        counts += np.bincount(places, None if weights is None else weights[piece], len(counts))
    found = np.flatnonzero(counts)
    return np.column_stack([*(grid[own] for own in np.unravel_index(found, axes)), counts[found]])


def totals_of(lengths: np.ndarray) -> np.ndarray:
    return np.array([column.sum(dtype=np.int64) for column in lengths.T])


def _cells(censuses: Sequence[Census], multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Per occupied grid cell: each census's running count, and the longest of each field."""
    rounded = [_round_to_grid(census.sizes, multiple) for census in censuses]
    grid = np.unique(np.concatenate(rounded))
    counts = np.zeros((len(censuses), len(grid) + 1))
    longest = np.zeros((len(grid), censuses[0].longest.shape[1]), np.int64)
    for row, census, sizes in zip(counts, censuses, rounded, strict=True):
        cells = np.searchsorted(grid, sizes)
        np.add.at(row, cells + 1, census.counts)
        np.maximum.at(longest, cells, census.longest)
    return counts.cumsum(axis=1), longest


def row_cost(lengths: Sequence[int]) -> float:
    # Only attention pays for the rest of a tile, so it counts for a part.
    return sum(n + (round_up(n, TILE) - n) / 4 if n > TILE else n for n in lengths)


def choose_shapes(
    censuses: Sequence[Census], at_most: int, limits: Limits, replicas: int, snug: bool = False
) -> tuple[Shape, ...]:
    """The shapes that leave the fewest empty slots, counting the rows that fill up a last group.

    `snug` is for validation, where batches may have any size: a shape gets no more rows than its
    examples fill, and a further shape must save enough to be worth its compile.
    """
    running, longest = _cells(censuses, limits.length_multiple)
    cells = len(longest)
    padded = np.array([[limits.padded(int(n), f) for f, n in enumerate(row)] for row in longest])
    cost = np.full((cells + 1, cells + 1), np.inf)
    shape_of: dict[tuple[int, int], Shape] = {}
    for start in range(cells):
        for end, lengths in enumerate(np.maximum.accumulate(padded[start:]).tolist(), start + 1):
            examples = running[:, end] - running[:, start]
            rows = limits.rows_for(max(lengths))
            if snug:
                per_replica = max(1, int(np.ceil(examples.max() / replicas)))
                per_batch = -(-per_replica // -(-per_replica // rows))
                rows = min(rows, round_up(per_batch, limits.row_multiple))
            groups = np.ceil(examples / (rows * replicas)).sum()
            # A filler row is computed like any other, but padding also shrinks the updates.
            cost[start, end] = (groups * rows * replicas + examples.sum()) * row_cost(lengths)
            shape_of[start, end] = Shape(rows, tuple(lengths))

    whole = shape_of[0, cells]
    price = 4 * whole.slots * replicas if snug else cost[0, cells] * 1e-3
    best = cost[0] + price
    cuts: list[list[int]] = [[0] for _ in best]
    for _ in range(min(at_most, cells) - 1):
        extended = best[:, None] + cost + price
        last = extended.argmin(axis=0)
        better = extended.min(axis=0) < best
        cuts = [[*cuts[last[end]], int(last[end])] if better[end] else cuts[end]
                for end in range(cells + 1)]  # fmt: skip
        best = np.minimum(best, extended.min(axis=0))
    edges = [*cuts[cells], cells]
    return tuple(shape_of[span] for span in itertools.pairwise(edges))


def parse_shapes(words: Sequence[str] | str, fields: int) -> tuple[Shape, ...]:
    """Read `256x64 512x32`; `128x64/32` gives source and target their own lengths."""
    text = words if isinstance(words, str) else " ".join(map(str, words))
    shapes: dict[tuple[int, ...], Shape] = {}
    for word in text.replace(",", " ").split():
        numbers = re.fullmatch(r"([0-9]+)[xX*]([0-9]+(?:/[0-9]+)*)", word)
        lengths = tuple(map(int, numbers[2].split("/"))) if numbers else ()
        if not numbers or len(lengths) not in (1, fields) or 0 in (int(numbers[1]), *lengths):
            raise UsageError(
                f"--input-shapes: {word!r} is no shape; write ROWSxLENGTH, as in 256x64"
            )
        shape = Shape(int(numbers[1]), lengths * (fields // len(lengths)))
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
        columns, own = np.ascontiguousarray(lengths[piece].T), chosen[piece]
        for index in reversed(range(len(shapes))):
            own += fits(columns.T, shapes[index]) * (index - own)
    return chosen


def fits(lengths: np.ndarray, shape: Shape) -> np.ndarray:
    pairs = zip(lengths.T, shape.lengths, strict=True)
    return functools.reduce(np.logical_and, (column <= room for column, room in pairs))
