"""The layouts that a job's batches could have, each with the shapes that suit them."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fairseq_tpu.data.batching import capacities
from fairseq_tpu.data.batching.custom_batches import CustomSteps
from fairseq_tpu.data.batching.layout import Kind, Layout
from fairseq_tpu.data.batching.shapes import (
    TILE,
    LengthHistogram,
    Limits,
    Shape,
    round_up,
    sizes_of,
)
from fairseq_tpu.data.batching.steps import Steps, StockSteps
from fairseq_tpu.data.feeding.survey import Survey, Surveyor

logger = logging.getLogger(__name__)

MOST_SHAPES = {Kind.PACKED: 3, Kind.BUCKETS: 6, Kind.FILLED: 6, Kind.EXACT_ROWS: 6, Kind.EXACT: 32}
"""Without `--num-batch-buckets`."""
_SHARE_PER_COMPILE, _EXAMPLES_PER_COMPILE, _VALID_STEPS_PER_COMPILE = 0.005, 100, 4
"""A further shape must save this share of an epoch, and the work of this many examples or steps."""
_STEPS_PER_COMPILE = 500
"""A long run on little data earns a compile back over its epochs: in about so many steps."""
_FEWEST_SAMPLED, _MOST_SAMPLED, _SAMPLED_EXAMPLES = 12, 64, 100_000
"""How many updates stand for an epoch."""
_FULL = 0.95
"""Batches that fill so much of one shape gain nothing from being regrouped."""

Split = tuple[Survey, Steps]


def _sampled(steps: Steps, together: int) -> list[range]:
    """Evenly spread runs of steps."""
    firsts = range(0, len(steps), together)
    examples = max(1, len(steps.examples_in(range(1))) * together)
    count = min(max(_SAMPLED_EXAMPLES // examples, _FEWEST_SAMPLED), _MOST_SAMPLED)
    stride = -(-len(firsts) // count)
    return [range(first, min(first + together, len(steps))) for first in firsts[::stride]]


@dataclass(frozen=True)
class Usage:
    """What a layout makes of an epoch, judged by a sample of its updates."""

    micro_steps: dict[Shape, int]
    real_share: float
    """Of the slots in the rows that are used."""
    real_share_with_filler: float

    @classmethod
    def of(cls, layout: Layout, survey: Survey, steps: Steps, update_freq: int = 1) -> "Usage":
        sampled = [step for run in _sampled(steps, update_freq) for step in run]
        micro_steps, real, used = Counter[Shape](), 0, 0
        runs: dict[Any, int] = {}  # The slots of each. It lasts as long as its largest branch.
        for step in sampled:
            for placement in layout.place(steps, step, survey.lengths, update_freq):
                micro_steps[placement.shape] += 1
                run = (step, placement.first_replica) if layout.side_by_side else len(runs)
                runs[run] = max(runs.get(run, 0), placement.shape.slots)
                for batch in filter(None, placement.batches):
                    lengths = survey.lengths[batch.examples]
                    cropped = len(batch) * lengths.min(axis=0)
                    real += int((cropped if layout.limits.crops else lengths).sum())
                    rows = len(batch) if batch.rows is None else int(batch.rows[-1]) + 1
                    used += rows * sum(placement.shape.lengths)
        slots = layout.devices * sum(runs.values())
        scale = len(steps) / len(sampled)
        in_an_epoch = {shape: round(micro_steps[shape] * scale) for shape in layout.shapes}
        return cls(in_an_epoch, real / used, real / slots)


@dataclass
class Planner:
    splits: Sequence[Split]
    """The first is the one to probe and to report. A resumed epoch comes with its whole."""
    histogram: LengthHistogram
    limits: Limits
    devices: int
    at_most: int | None
    training: bool
    update_freq: int = 1
    varies: bool = False
    """Whether a later epoch may have other batches."""
    keeps_whole: bool = False
    """`--rawloss-per-replica` needs each batch on its replica."""
    stored: dict[str, Any] | None = None
    """The layout of the checkpoint that the run goes on from."""
    may_branch: bool = False
    """Whether each device may take a branch for its own shape. No collective may sit in one."""
    updates: int = 0
    """How many the run will make, if it says so."""

    @classmethod
    def for_validation(cls, surveyor: Surveyor, splits: Sequence[Split], devices: int) -> "Planner":
        histogram = LengthHistogram.mean_of([survey.histogram() for survey, _ in splits])
        limits = surveyor.limits(splits[0][0], training=False)
        return cls(splits, histogram, limits, devices, surveyor.options.num_batch_buckets, False)

    @property
    def survey(self) -> Survey:
        return self.splits[0][0]

    @property
    def _replicas(self) -> int:
        return len(self.splits[0][1].batches(0))

    @property
    def _custom_steps(self) -> CustomSteps | None:
        steps = self.splits[0][1]
        return steps if isinstance(steps, CustomSteps) else None

    @property
    def has_own_batches(self) -> bool:
        return self._custom_steps is not None

    def longest(self) -> int:
        """That of any shape which is not packed."""
        return max(self.limits.padded_lengths(self.histogram.longest.max(axis=0)))

    def kinds(self) -> list[Kind]:
        """Those that the data allows, and that may be worth a try."""
        source = self.survey.source
        if self._custom_steps is not None:
            packed = self._custom_steps.batching.packed
            return [Kind.PACKED] if packed else [Kind.FILLED, Kind.EXACT_ROWS]
        regroups = not (source.alike or self.keeps_whole or self._fill_one_shape())
        allowed = {
            Kind.PACKED: regroups and source.packable,
            Kind.BUCKETS: regroups,
            Kind.EXACT: source.width_multiple() is not None,
        }
        return [kind for kind in Kind if allowed.get(kind, True)]

    def _fill_one_shape(self) -> bool:
        """Whether nearly all examples are of one length, as a language model's blocks are."""
        longest = self.histogram.longest.max(axis=0)
        full = self.histogram.totals.sum() >= _FULL * self.histogram.counts.sum() * longest.sum()
        return bool(full) and self._replicas % self.devices == 0

    def _key(self) -> list[Any]:
        limits = {**asdict(self.limits), "max_lengths": None}
        del limits["crops"]
        return [self.devices, self._replicas, self.at_most, self.keeps_whole, *limits.values()]

    def as_plain_data(self, layout: Layout) -> dict[str, Any] | None:
        if self.has_own_batches:
            return None
        shapes = [shape.as_plain_data() for shape in layout.shapes]
        return {"for": self._key(), "kind": layout.kind.name, "shapes": shapes}

    def stored_kind(self) -> Kind | None:
        """If the checkpoint's layout was made for these devices and flags."""
        usable = self.stored and self.stored["for"] == self._key() and not self.has_own_batches
        return Kind[self.stored["kind"]] if self.stored and usable else None

    def _stored_shapes(self, kind: Kind) -> tuple[Shape, ...] | None:
        if self.stored is None or self.stored_kind() is not kind:
            return None
        shapes = tuple(map(Shape.from_plain_data, self.stored["shapes"]))
        longest = self.histogram.longest.max(axis=0).tolist()
        alike = all(len(shape.lengths) == len(longest) for shape in shapes)
        too_short = max(max(shape.lengths) for shape in shapes) < max(longest)
        if not alike or (too_short and not self.limits.crops):
            return None
        return shapes if not kind.regroups or shapes[-1].holds(longest) else None

    def layout(self, kind: Kind, may_pool: bool = False) -> Layout:
        """`may_pool` says that nothing tells the steps of an update apart."""
        limits, pooled = self.limits, may_pool and kind.regroups and self._custom_steps is None
        if kind is Kind.EXACT:
            limits = replace(limits, length_multiple=self.survey.source.width_multiple() or 1)
        shapes = self._stored_shapes(kind) or self._shapes(kind, limits, pooled)
        only = shapes[0] if len(shapes) == 1 else None
        side_by_side = only is None and self._branches(kind)
        if self._custom_steps is not None:
            is_one_micro_step = kind <= Kind.FILLED and self._replicas <= self.devices
        elif kind is Kind.BUCKETS:
            most = self._replicas * (limits.max_rows or math.inf)
            is_one_micro_step = only is not None and only.rows * self.devices >= most
        else:
            at_once = side_by_side or (only is not None and not kind.regroups)
            is_one_micro_step = at_once and self._replicas <= self.devices
        layout = Layout(kind, shapes, self.devices, limits, pooled, is_one_micro_step, side_by_side)
        longest = round_up(self.longest(), TILE)
        skips = max(max(shape.lengths) for shape in shapes) > 3 * longest
        is_known = kind is Kind.PACKED and self.survey.source.keeps_lengths
        return replace(layout, longest_example=longest) if skips and is_known else layout

    def _branches(self, kind: Kind) -> bool:
        has_stock_batches = not (kind.regroups or self.has_own_batches)
        return self.may_branch and self.devices > 1 and has_stock_batches

    def _demand(self, kind: Kind) -> capacities.Demand:
        if self.training:
            price = _EXAMPLES_PER_COMPILE / self.histogram.counts.sum()
            if self.updates > _STEPS_PER_COMPILE:
                price = min(price, _STEPS_PER_COMPILE / (self.updates * self.update_freq))
            price = max(_SHARE_PER_COMPILE, price)
        else:
            price = _VALID_STEPS_PER_COMPILE / sum(len(steps) for _, steps in self.splits)
        at_most = self.at_most or MOST_SHAPES[kind]
        together = 1 if self._branches(kind) else self.devices
        return capacities.Demand(self.histogram, self.limits, together, at_most, price)

    def _shapes(self, kind: Kind, limits: Limits, pooled: bool) -> tuple[Shape, ...]:
        if self._custom_steps is not None:
            return self._custom_shapes(kind)
        demand = self._demand(kind)
        if kind is Kind.PACKED:
            return capacities.packed_capacities(demand, self._updates(pooled))
        if kind is Kind.BUCKETS:
            return capacities.bucket_capacities(demand, self._updates(pooled))
        rows, longest = self._extents
        if kind is Kind.EXACT:
            widths = -(-longest // limits.length_multiple) * limits.length_multiple
            distinct = np.unique(np.column_stack([rows, widths]), axis=0)
            return tuple(map(Shape.from_plain_data, distinct.tolist()))
        if kind is Kind.EXACT_ROWS:
            return self._by_row_count(demand)
        weights = np.ones(len(rows))
        if self.varies:
            more_rows, more_longest = self._possible_extents()
            rows, longest = np.append(rows, more_rows), np.vstack([longest, more_longest])
            weights = np.append(weights, np.zeros(len(more_rows)))
        return capacities.whole_batch_shapes(demand, rows, longest, weights)

    def _custom_shapes(self, kind: Kind) -> tuple[Shape, ...]:
        assert self._custom_steps is not None
        if kind <= Kind.FILLED:
            return self._custom_steps.batching.shapes
        shapes = {
            replace(steps.batching.shapes[index], rows=rows): None
            for _, steps in self.splits
            if isinstance(steps, CustomSteps)
            for index, counts in zip(steps.shape_indices, np.diff(steps.spans), strict=True)
            for rows in counts.ravel().tolist()
        }
        return tuple(shape for shape in shapes if shape.rows)

    def _updates(self, pooled: bool) -> list[np.ndarray]:
        """The lengths in each of a sample. A short epoch's batches will meet in other ways too."""
        together = self.update_freq if pooled else 1
        splits = list(self.splits)
        survey, steps = splits[-1]
        if self.training and isinstance(steps, StockSteps):
            rng, batches = np.random.default_rng(0), steps.batches_from(0)
            # An update ends with its epoch, however large --update-freq is.
            for _ in range(_MOST_SAMPLED * min(together, len(steps)) // len(steps) - 1):
                shuffled = [batches[n] for n in rng.permutation(len(batches))]
                splits.append((survey, replace(steps, in_order=shuffled)))
        updates: list[np.ndarray] = []
        examples = 0
        for survey, steps in splits:
            if examples < _SAMPLED_EXAMPLES or len(updates) < _FEWEST_SAMPLED or not self.training:
                updates += [survey.lengths[steps.examples_in(x)] for x in _sampled(steps, together)]
                examples = sum(map(len, updates))
        return updates

    @functools.cached_property
    def _extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Of every batch: its rows, and per field its longest example."""
        rows, longest = [], []
        for survey, steps in self.splits:
            assert isinstance(steps, StockSteps)
            batches = steps.batches_from(0)
            rows.append(np.array([len(batch) for batch in batches]))
            lengths = survey.lengths.take(np.concatenate(batches), axis=0)
            widest = np.minimum if self.limits.crops else np.maximum
            longest.append(widest.reduceat(lengths, rows[-1].cumsum() - rows[-1]))
        return np.concatenate(rows), np.concatenate(longest).astype(np.int64)

    def _possible_extents(self) -> tuple[np.ndarray, np.ndarray]:
        """For each size, the largest batch that the flags allow."""
        histogram, unrounded = self.histogram, replace(self.limits, row_multiple=1)
        rows = [unrounded.rows_for(max(1, size)) for size in histogram.sizes.tolist()]
        # An epoch cannot draw many more of the short examples than it is expected to.
        available = np.ceil(2 * histogram.counts.cumsum()).astype(np.int64) + 2
        return np.minimum(rows, available), np.maximum.accumulate(histogram.longest)

    def _by_row_count(self, demand: capacities.Demand) -> tuple[Shape, ...]:
        """Any shapes to spare go to the most frequent count."""
        rows, longest = self._extents
        counts, frequencies = np.unique(rows, return_counts=True)
        shapes: list[Shape] = []
        for count in counts.tolist():
            lengths = longest[rows == count]
            if self.varies:
                limit = self.limits.max_tokens
                most = max(limit // count, sizes_of(lengths).max()) if limit else math.inf
                lengths = np.vstack([lengths, self.histogram.longest_up_to(most)])
            spare = max(0, demand.at_most - len(counts)) * (count == counts[frequencies.argmax()])
            shapes += capacities.whole_batch_shapes(
                replace(demand, at_most=1 + spare),
                np.full(len(lengths), count),
                lengths,
                np.ones(len(lengths)),
            )
        return tuple(shapes)

    def usage(self, layout: Layout) -> Usage:
        return Usage.of(layout, *self.splits[0], self.update_freq)

    def _regroups(self, layout: Layout) -> bool:
        return layout.kind.regroups and not self.has_own_batches

    def describe(self, layout: Layout) -> tuple[str, str]:
        """A line on its shapes, and one on how full they are."""
        usage, kind = self.usage(layout), "packed" if layout.kind is Kind.PACKED else "batch"
        regroups = self._regroups(layout)
        count, who = (self.devices, "device") if regroups else (self._replicas, "replica")
        each = f"each of {count} {who}s" if count > 1 else f"each {who}"
        shapes = ", ".join(f"{shape} ({count} steps)" for shape, count in usage.micro_steps.items())
        return (
            f"{kind} shapes for {each}: {shapes}",
            f"real tokens: {usage.real_share:.1%} of the rows in use, "
            f"{usage.real_share_with_filler:.1%} with filler rows",
        )

    def announce(self, layout: Layout) -> None:
        for line in self.describe(layout):
            logger.info(line)
        self.warn_of_idle_devices(layout)

    def warn_of_idle_devices(self, layout: Layout) -> None:
        if not self._regroups(layout) and (replicas := self._replicas) % self.devices:
            logger.warning(
                "each batch has to stay whole, so %d of the %d devices idle in a step's last "
                "micro-step; --distributed-world-size %d would use them all, for larger updates",
                *(-replicas % self.devices, self.devices, round_up(replicas, self.devices)),
            )
