"""Choose the few shapes in which the devices get through a job's batches soonest.

Each candidate set is costed on a sample of the job's own updates. A further shape has to save
`price`, a share of the whole, to be worth its compile.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_tpu.data.batching.layout import bucket_micro_steps, micro_steps_for, tiers_of
from fairseq_tpu.data.batching.rows import rows_of
from fairseq_tpu.data.batching.shapes import (
    TILE,
    LengthHistogram,
    Limits,
    Shape,
    round_to_grid,
    round_up,
    sizes_of,
)

_MICRO_STEP = 512
"""A micro-step reads every weight and adds to every gradient, whatever its size. By a TPU's ratio
of FLOPs to bytes, that is worth about so many slots."""
_ATTENTION = 8192
"""The length at which a row's attention has the FLOPs of all else, in a typical model for WMT."""
_SPARE_MEMORY = 1.125
"""How much larger than fairseq's largest batch a packed one may be."""
_RARE = 0.03
"""The share of tokens that may be left to longer rows."""
_MOST_ROW_COUNTS = 12
_LIKE_IT = (0.98, 1, 1.02)
"""A sampled update also stands for some a little smaller and larger, or shapes would fit the
sample alone."""


def micro_step_cost(shape: Shape) -> float:
    return shape.slots + _MICRO_STEP * len(shape.lengths)


def _packed_cost(shape: Shape) -> float:
    return micro_step_cost(shape) + shape.rows * sum(n * n for n in shape.lengths) / _ATTENTION


@dataclass(frozen=True)
class Demand:
    histogram: LengthHistogram
    limits: Limits
    devices: int
    """Those that have to run one shape together."""
    at_most: int
    price: float

    @property
    def longest(self) -> list[int]:
        return self.histogram.longest.max(axis=0).tolist()

    @property
    def budget(self) -> int:
        """Rows times length, of the largest batch that fairseq's flags allow."""
        limits = self.limits
        by_rows = limits.max_rows and limits.max_rows * max(self.longest)
        return min(bound for bound in (limits.max_tokens, by_rows) if bound)

    def cheapest(
        self, candidates: Sequence[Shape], cost_of: Callable[[list[list[Shape]]], float]
    ) -> tuple[Shape, ...]:
        """Adds one shape at a time, and then exchanges each for a better one."""

        @functools.cache
        def cost(shapes: frozenset[Shape]) -> float:
            if not any(shape.holds(self.longest) for shape in shapes):
                return math.inf
            return cost_of(tiers_of(list(shapes))) * (1 + self.price * len(shapes))

        def with_one_more(shapes: frozenset[Shape]) -> frozenset[Shape]:
            return min((shapes | {shape} for shape in candidates), key=cost)

        chosen = with_one_more(frozenset())
        for _ in range(min(self.at_most, len(candidates)) - 1):
            more = with_one_more(chosen)
            for shape in (shape for shape in 2 * list(candidates) if shape in more):
                more = min(more, with_one_more(more - {shape}), key=cost)
            if cost(more) >= cost(chosen):
                break
            chosen = more
        return tuple(shape for tier in tiers_of(list(chosen)) for shape in tier)


def _row_lengths(demand: Demand, tokens_per_device: float) -> list[tuple[int, ...]]:
    """The fields of each are as long as the data's are on average, and it holds the one before."""
    histogram, step = demand.histogram, max(2, demand.limits.length_multiple)
    tokens, top = histogram.sizes * histogram.counts, max(demand.longest)
    # A row shorter than a tile wastes part of it, and is only for updates that fill no more.
    least = TILE if tokens_per_device > 4 * TILE else TILE // 4
    doublings = (least << n for n in itertools.count())
    common = next(n for n in doublings if tokens[histogram.sizes > n].sum() <= _RARE * tokens.sum())
    sizes = {common, max(least, round_up(top, 8)), 2 * common}
    shares = histogram.totals / histogram.totals.max()
    options = []
    for size in sorted(size for size in sizes if size <= max(demand.budget, round_up(top, 8))):
        lengths = np.maximum(histogram.longest_up_to(size), np.round(size * shares))
        options.append(tuple(round_up(max(1, int(length)), step) for length in lengths))
    whole = tuple(round_up(max(1, length), step) for length in demand.longest)
    holds_all = options and Shape(1, options[-1]).holds(whole)
    return list(dict.fromkeys(options if holds_all else [*options, whole]))


def _spread_out(values: Sequence[int]) -> list[int]:
    distinct = np.unique(values)
    places = np.linspace(0, len(distinct) - 1, _MOST_ROW_COUNTS).round().astype(int)
    return np.unique(distinct[places]).tolist()


def packed_capacities(demand: Demand, updates: Sequence[np.ndarray]) -> tuple[Shape, ...]:
    """`updates` has the lengths of each one's examples."""
    devices = demand.devices
    tokens = float(np.mean([sizes_of(update).sum() for update in updates]))
    candidates: list[Shape] = []
    needs: dict[tuple[int, ...], list[int]] = {}
    """By the rows' lengths, how many each update takes, or 0 if it does not fit."""
    for lengths in _row_lengths(demand, tokens / devices):
        sampled = (rows_of(x, lengths).max() + 1 if (x <= lengths).all() else 0 for x in updates)
        needs[lengths] = [round(rows * factor) for rows in sampled for factor in _LIKE_IT]
        most = max(1, int(_SPARE_MEMORY * demand.budget) // max(lengths))
        counts = []
        for rows in (-(-need // devices) for need in needs[lengths] if need):
            counts += [-(-rows // -(-rows // most)), rows % most or most, min(rows, most)]
        candidates += [Shape(rows, lengths) for rows in _spread_out(counts or [most])]

    def cost(tiers: list[list[Shape]]) -> float:
        total = 0.0
        for update in range(len(updates) * len(_LIKE_IT)):
            shapes = next(tier for tier in tiers if needs[tier[0].lengths][update])
            rows = needs[shapes[0].lengths][update]
            total += sum(map(_packed_cost, micro_steps_for(rows, shapes, devices)))
        return total

    return demand.cheapest(candidates, cost)


def bucket_capacities(demand: Demand, updates: Sequence[np.ndarray]) -> tuple[Shape, ...]:
    """`updates` has the lengths of each one's examples."""
    histogram, limits, devices = demand.histogram, demand.limits, demand.devices
    sizes = [np.sort(sizes_of(update)) for update in updates]
    typical = np.quantile(np.concatenate(sizes), [0.25, 0.5, 0.75, 0.9, 0.97]).astype(np.int64)
    marks = [*typical, np.median([of_update[-1] for of_update in sizes]), histogram.sizes[-1]]
    per_device = -(-max(map(len, updates)) // devices)
    candidates: dict[Shape, None] = {}
    for size in np.unique(round_to_grid(np.array(marks, np.int64), limits.length_multiple)):
        lengths = limits.padded_lengths(histogram.longest_up_to(size))
        most = min(per_device, max(1, round_up(demand.budget, 2) // max(lengths)))
        most = max(most, min(per_device, limits.rows_for(max(lengths))))
        for share in (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8):
            rows = round_up(math.ceil(most * share), limits.row_multiple)
            candidates[Shape(min(rows, most), lengths)] = None

    def cost(tiers: list[list[Shape]]) -> float:
        edges = [max(tier[0].lengths) for tier in tiers]
        counts = (
            np.diff(of_update.searchsorted(edges, "right"), prepend=0).tolist()
            for of_update in sizes
        )
        return sum(
            micro_step_cost(x)
            for of_update in counts
            for x in bucket_micro_steps(of_update, tiers, devices)
        )

    return demand.cheapest(list(candidates), cost)


def whole_batch_shapes(
    demand: Demand, rows: np.ndarray, longest: np.ndarray, weights: np.ndarray
) -> tuple[Shape, ...]:
    """For batches of so many `rows` and such lengths, each as frequent as `weights` says.

    Each shape takes a range of lengths, and costs a step one micro-step if any device needs it.
    """
    limits, sizes = demand.limits, sizes_of(longest)
    grid, cell_of = np.unique(round_to_grid(sizes, limits.length_multiple), return_inverse=True)
    cells = len(grid)
    extents = np.zeros((cells, 1 + longest.shape[1]), np.int64)
    np.maximum.at(extents, cell_of, np.column_stack([rows, longest]))
    extents[:, 1:] = [limits.padded_lengths(lengths) for lengths in extents[:, 1:]]
    running = np.append(0, np.bincount(cell_of, weights).cumsum() / weights.sum())
    largest = _SPARE_MEMORY * (extents[:, 0] * extents[:, 1:].max(axis=1)).max()

    cost, shape_of = np.full((cells + 1, cells + 1), np.inf), {}
    for start in range(cells):
        for end, extent in enumerate(np.maximum.accumulate(extents[start:]).tolist(), start + 1):
            shape = shape_of[start, end] = Shape.from_plain_data(extent)
            needed = 1 - (1 - min(1, running[end] - running[start])) ** demand.devices
            # What fits a GPU's memory should fit here, even in a shape that is seldom used.
            excess = max(1, shape.rows * max(shape.lengths) / largest) ** 4 - 1
            cost[start, end] = (needed + excess) * micro_step_cost(shape)

    best, cuts = cost[0], [[0] for _ in range(cells + 1)]
    options = [(best[cells] * (1 + demand.price), cuts[cells])]
    for count in range(2, min(demand.at_most, cells) + 1):
        extended = best[:, None] + cost
        best, cuts = extended.min(axis=0), [[*cuts[n], n] for n in extended.argmin(axis=0).tolist()]
        options.append((best[cells] * (1 + demand.price * count), cuts[cells]))
    return tuple(shape_of[span] for span in itertools.pairwise([*min(options)[1], cells]))
