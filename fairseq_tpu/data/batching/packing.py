"""Pack several examples into a row.

Examples of equal lengths are one kind. The search fills a row with kinds, and repeats that pattern
while they last, so its time does not grow with the data. Each epoch then draws which example of a
kind takes which place.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_tpu.data.batching.ragged import spread
from fairseq_tpu.data.batching.shapes import TILE, LengthHistogram, Limits, Shape, pieces, round_up

_RARE = 0.02
"""The share of tokens that may be left to a second, longer shape."""
_MOST_KINDS = 6000
"""The search takes time by the square of this. Beyond it, long lengths are rounded up."""


def packed_shapes(
    histograms: Sequence[LengthHistogram], limits: Limits, at_most: int = 2
) -> tuple[Shape, ...]:
    """A shape for nearly all examples, and one for the rare long ones if there are any."""
    sizes, counts, longest = (
        np.concatenate([getattr(histogram, name) for histogram in histograms])
        for name in ("sizes", "counts", "longest")
    )
    totals = np.sum([histogram.totals for histogram in histograms], axis=0)
    shares, tokens = totals / totals.max(), sizes * counts
    typical = sizes @ tokens / tokens.sum()
    whole = _shape_for(longest.max(axis=0), shares, typical, limits)
    for length in range(TILE, int(sizes.max()) if at_most > 1 else 0, TILE):
        if tokens[sizes > length].sum() <= _RARE * tokens.sum():
            common = longest[sizes <= length].max(axis=0)
            # What overshoots a field's share by a little is rare too.
            share = np.ceil(length * shares).astype(np.int64)
            common = np.where(common <= 1.15 * share, np.minimum(common, share), common)
            shape = _shape_for(common, shares, typical, limits)
            if max(shape.lengths) < max(whole.lengths):
                return shape, whole
            break
    return (whole,)


def _shape_for(longest: np.ndarray, shares: np.ndarray, typical: float, limits: Limits) -> Shape:
    """Its fields are as long as the data's fields are on average."""
    # Positions restart with each example, so the model's limit does not bound a row.
    length = max(TILE, limits.padded(int(longest.max()), int(longest.argmax())))
    length = min(length, limits.max_tokens or length)
    rows, multiple = limits.rows_for(length), max(2, limits.length_multiple)
    if limits.max_tokens and rows != limits.max_rows and 3 * typical <= length:
        # Short examples can use what rounding the rows has left of the budget.
        step = int(np.lcm(8, multiple))
        stretched = limits.max_tokens // rows // step * step
        length = stretched if 1.1 * length < stretched <= 2 * length else length
    lengths = (
        min(length, max(round_up(int(most), multiple), round(length * share / multiple) * multiple))
        for most, share in zip(longest, shares.tolist(), strict=True)
    )
    return Shape(rows, tuple(max(1, size) for size in lengths))


@dataclass(frozen=True)
class _Patterns:
    kinds: np.ndarray
    """Those of each pattern, joined."""
    sizes: np.ndarray
    """How many examples a row of each pattern holds."""
    repeats: np.ndarray


class _Search:
    def __init__(self, kinds: np.ndarray, counts: np.ndarray, room: Sequence[int]) -> None:
        """`kinds` is [field, kind]."""
        self._room, self._kinds = np.array(room, np.int32)[:, None], kinds
        self._left = np.append(counts, 0)  # The last stands for a kind that does not exist.
        distinct = [np.unique(column) for column in kinds]
        self._ranks = [np.full(length + 1, -1) for length in room]
        for ranks, of_field in zip(self._ranks, distinct, strict=True):
            ranks[of_field] = np.arange(len(of_field))
        self._table = np.full([len(of_field) + 1 for of_field in distinct], -1, np.int16)
        self._table[self._places(kinds)] = np.arange(len(counts))

    def _places(self, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(
            ranks.take(of_field) for ranks, of_field in zip(self._ranks, lengths, strict=True)
        )

    def _next(self, gap: np.ndarray, among: np.ndarray) -> tuple[list[int], np.ndarray]:
        """One or two kinds that close the gap, or else one that leaves it small and even."""
        exact = int(self._table[self._places(gap)][0])
        if self._left[exact]:
            return [exact], among[:0]
        rests = gap - self._kinds.take(among, axis=1)
        able = np.flatnonzero((rests.min(axis=0) >= 0) & (self._left.take(among) > 0))
        if not len(able):
            return [], able
        among, rests = among.take(able), rests.take(able, axis=1)
        partners = self._table[self._places(rests)]
        supply = np.minimum(self._left.take(among), self._left.take(partners))
        supply[partners == among] //= 2
        if supply[best := supply.argmax()]:
            return [among[best], partners[best]], among[:0]
        shares = rests / self._room
        return [among[(3 * shares.max(axis=0) - 2 * shares.min(axis=0)).argmin()]], among

    def run(self) -> _Patterns:
        left, patterns, repeats = self._left, [], []
        longest_first = np.argsort(-(self._kinds / self._room).max(axis=0), kind="stable")
        while len(longest_first := longest_first[left.take(longest_first) > 0]):
            pattern: list[int] = []
            chosen, among, gap = [longest_first[0]], longest_first, self._room.copy()
            while chosen:
                for kind in chosen:
                    left[kind] -= 1
                    gap[:, 0] -= self._kinds[:, kind]
                pattern += chosen
                chosen, among = self._next(gap, among) if len(among) else ([], among)
            more = min(left[kind] // pattern.count(kind) for kind in set(pattern))
            np.subtract.at(left, pattern, more)
            patterns.append(pattern)
            repeats.append(1 + more)
        kinds = np.concatenate(patterns).astype(np.int16)
        return _Patterns(kinds, np.array([len(pattern) for pattern in patterns]), np.array(repeats))


@functools.lru_cache(maxsize=4)
def _patterns(kinds: bytes, counts: bytes, room: tuple[int, ...]) -> _Patterns:
    """Most epochs have the lengths of the one before."""
    lengths = np.frombuffer(kinds, np.int32).reshape(len(room), -1)
    return _Search(lengths, np.frombuffer(counts, np.int64), room).run()


def _rounded(room: int, steps: int) -> np.ndarray:
    """For each length, the next of `steps` per doubling. An empty field takes a slot."""
    lengths = np.arange(room + 1).clip(1)
    step = np.maximum(1, 2 ** np.frexp(lengths - 1)[1].astype(np.int64) // (2 * steps))
    return np.minimum(-(-lengths // step) * step, room)


def _kinds(
    examples: np.ndarray, lengths: np.ndarray, room: tuple[int, ...]
) -> tuple[np.ndarray, _Patterns]:
    """Each example's kind, and the patterns that use them all up."""
    grid, cells = [length + 1 for length in room], np.empty(len(examples), np.int64)
    table = np.zeros(math.prod(grid), np.int16)  # Only the pages that are written take memory.
    for piece in pieces(len(examples)):
        cells[piece] = np.ravel_multi_index(lengths.take(examples[piece], axis=0).T, grid)
    table[cells] = 1
    found = np.flatnonzero(table)
    exact, steps = np.unravel_index(found, grid), 2 ** max(room).bit_length()
    while True:
        rounded = [
            _rounded(length, steps)[of_field] for length, of_field in zip(room, exact, strict=True)
        ]
        kinds, kind_of = np.unique(np.ravel_multi_index(rounded, grid), return_inverse=True)
        if len(kinds) <= _MOST_KINDS:
            break
        steps //= 2
    table[found] = kind_of
    example_kinds = table.take(cells)
    parts = (example_kinds[piece] for piece in pieces(len(example_kinds)))
    counts = np.sum([np.bincount(part, None, len(kinds)) for part in parts], 0)
    described = np.array(np.unravel_index(kinds, grid), np.int32)
    return example_kinds, _patterns(described.tobytes(), counts.tobytes(), room)


def row_count(examples: np.ndarray, lengths: np.ndarray, room: tuple[int, ...]) -> int:
    return int(_kinds(examples, lengths, room)[1].repeats.sum())


def pack(
    examples: np.ndarray,
    lengths: np.ndarray,
    room: tuple[int, ...],
    random: np.random.Generator | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The examples row by row, and the row of each. No row exceeds `room` in any field."""
    kinds, patterns = _kinds(examples, lengths, room)
    by_kind = examples[np.argsort(kinds, kind="stable")]
    # Each place of a pattern owns a run of `by_kind`: an example for each repeat.
    needs = np.repeat(patterns.repeats, patterns.sizes)
    order = np.argsort(patterns.kinds, kind="stable")
    runs = np.empty_like(needs)
    runs[order] = needs[order].cumsum() - needs[order]
    pattern_of = np.repeat(np.arange(len(patterns.sizes)), patterns.repeats)
    repeat_of = spread(np.zeros_like(patterns.repeats), patterns.repeats)
    first_places = patterns.sizes.cumsum() - patterns.sizes

    def places(rows: np.ndarray) -> np.ndarray:
        sizes = patterns.sizes[pattern_of[rows]]
        first_examples = runs[spread(first_places[pattern_of[rows]], sizes)]
        return first_examples + np.repeat(repeat_of[rows], sizes)

    rows = np.arange(len(pattern_of))
    if random is not None:
        random.shuffle(rows)
    parts = np.array_split(rows, len(pieces(len(examples))))
    packed = np.concatenate([by_kind[places(part)] for part in parts])
    if random is None:  # The rows follow their earliest examples.
        sizes = patterns.sizes[pattern_of]
        rows = np.argsort(np.minimum.reduceat(packed, sizes.cumsum() - sizes))
        packed = by_kind[places(rows)]
    numbers = np.arange(len(rows), dtype=examples.dtype)
    return packed, np.repeat(numbers, patterns.sizes[pattern_of[rows]])
