"""Lay a step's batches out on the devices, in a few static shapes.

A layout never changes which examples an update holds. A micro-step has a batch of one shape for
each device, and a step takes as many micro-steps as it needs.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairseq_tpu.data.batching.rows import rows_of
from fairseq_tpu.data.batching.shapes import Limits, Shape, assign, round_up
from fairseq_tpu.data.batching.steps import NO_EXAMPLES, Batch, Steps
from fairseq_tpu.errors import UsageError


class Kind(enum.IntEnum):
    """From the cheapest to the one that asks least of the model and the loss."""

    PACKED = 0
    """The examples are shared out anew, several to a row."""
    BUCKETS = 1
    """The examples are shared out anew, by length."""
    FILLED = 2
    """Each batch stays whole on its replica, with filler rows and columns."""
    EXACT_ROWS = 3
    """The same without filler rows."""
    EXACT = 4
    """The same without any padding of ours."""

    @property
    def regroups(self) -> bool:
        return self <= Kind.BUCKETS


@dataclass(frozen=True)
class Placement:
    """What one micro-step holds."""

    shape: Shape
    batches: list[Batch]
    """One for each device."""
    first_replica: int = 0
    """The one that device 0 stands for."""


def micro_steps_for(rows: int, shapes: Sequence[Shape], devices: int) -> Iterator[Shape]:
    """The shapes, of ascending rows, in which the devices work through so many rows."""
    while rows > 0:
        shape = next((x for x in shapes if x.rows * devices >= rows), shapes[-1])
        rows -= shape.rows * devices
        yield shape


def tiers_of(shapes: Sequence[Shape]) -> list[list[Shape]]:
    """Those of equal lengths together, shortest first, and each tier by its rows."""
    tiers: dict[tuple[int, ...], list[Shape]] = {}
    for shape in sorted(shapes, key=lambda shape: (sum(shape.lengths), shape.rows)):
        tiers.setdefault(shape.lengths, []).append(shape)
    return list(tiers.values())


def bucket_micro_steps(
    counts: Sequence[int], tiers: Sequence[Sequence[Shape]], devices: int
) -> Iterator[Shape]:
    """For so many examples in each tier. Shorter ones take the rows that longer ones leave."""
    waiting = 0
    for count, shapes in zip(reversed(counts), reversed(tiers), strict=True):
        waiting += count
        for shape in micro_steps_for(waiting, shapes, devices):
            waiting -= shape.rows * devices
            yield shape


def per_device(batches: list[Batch], devices: int) -> Iterator[tuple[int, list[Batch]]]:
    """The replicas that the devices work through together: the first, and their batches."""
    empty = Batch(NO_EXAMPLES, None if batches[0].rows is None else NO_EXAMPLES)
    for first in range(0, len(batches), devices):
        together = batches[first : first + devices]
        if any(together):
            yield first, together + [empty] * (devices - len(together))


@dataclass(frozen=True)
class Layout:
    kind: Kind
    shapes: tuple[Shape, ...]
    devices: int
    limits: Limits
    pooled: bool = False
    """Whether all steps of an update are laid out together, as its first."""
    is_one_micro_step: bool = False
    """Whether no step can take more."""
    side_by_side: bool = False
    """Whether a step's shapes run at once, each device taking the branch for its shape."""
    longest_example: int | None = None
    """If the packed rows are long enough for attention to skip other examples' blocks."""

    def place(
        self, steps: Steps, step: int, lengths: np.ndarray, update_freq: int = 1
    ) -> list[Placement]:
        given_shape = steps.shape(step)
        if given_shape is not None or not self.kind.regroups:
            return [
                placement
                for first, batches in per_device(steps.batches(step), self.devices)
                for placement in self._whole(batches, first, lengths, given_shape)
            ]
        together = update_freq if self.pooled else 1
        if step % together:
            return []
        examples = steps.examples_in(range(step, min(step + together, len(steps))))
        regroup = self._packed if self.kind is Kind.PACKED else self._by_length
        return list(regroup(examples, lengths[examples]))

    def _takes(self, shape: Shape, batch: Shape) -> bool:
        if self.kind is Kind.EXACT:
            return shape == self._just(batch)
        fills = self.kind is Kind.FILLED and shape.rows > batch.rows
        return (fills or shape.rows == batch.rows) and shape.holds(batch.lengths)

    def _just(self, batch: Shape) -> Shape:
        """The least that this kind allows."""
        if self.kind is Kind.EXACT:
            multiple = self.limits.length_multiple
            return replace(batch, lengths=tuple(round_up(n, multiple) for n in batch.lengths))
        return replace(batch, lengths=self.limits.padded_lengths(np.array(batch.lengths)))

    def _shape_for(self, batch: Shape) -> Shape:
        """A batch that no plan has foreseen costs a compile."""
        able = (shape for shape in self.shapes if self._takes(shape, batch))
        return min(able, key=lambda shape: shape.slots, default=None) or self._just(batch)

    def _whole(
        self, batches: list[Batch], first: int, lengths: np.ndarray, given_shape: Shape | None
    ) -> Iterator[Placement]:
        if given_shape is not None and self.kind <= Kind.FILLED:
            yield Placement(given_shape, batches, first)
            return
        width = np.min if self.limits.crops else np.max
        waiting = {
            device: Shape(len(batch), tuple(width(lengths[batch.examples], axis=0).tolist()))
            if given_shape is None
            else replace(given_shape, rows=len(batch))
            for device, batch in enumerate(batches)
            if batch
        }
        empty = Batch(NO_EXAMPLES, None)
        while waiting:
            shapes = waiting.values() if given_shape else map(self._shape_for, waiting.values())
            shape = max(shapes, key=lambda shape: (sum(shape.lengths), shape.rows))
            taken = {device for device, batch in waiting.items() if self._takes(shape, batch)}
            waiting = {device: x for device, x in waiting.items() if device not in taken}
            yield Placement(
                shape, [x if device in taken else empty for device, x in enumerate(batches)], first
            )

    def _tiers(self, lengths: np.ndarray) -> tuple[list[list[Shape]], np.ndarray]:
        """And for each example, the first tier that holds it."""
        tiers = tiers_of(self.shapes)
        chosen = assign(lengths, [tier[0] for tier in tiers])
        if chosen.min() < 0:
            raise UsageError(
                f"an example with {lengths[chosen.argmin()].tolist()} tokens fits none of the "
                "shapes. If the data has changed since the start, start the run again."
            )
        return tiers, chosen

    def _by_length(self, examples: np.ndarray, lengths: np.ndarray) -> Iterator[Placement]:
        tiers, chosen = self._tiers(lengths)
        examples = examples[np.argsort(-chosen, kind="stable")]
        counts = np.bincount(chosen, minlength=len(tiers)).tolist()
        for shape in bucket_micro_steps(counts, tiers, self.devices):
            taken, examples = np.split(examples, [shape.rows * self.devices])
            yield Placement(shape, [Batch(x, None) for x in np.array_split(taken, self.devices)])

    def _packed(self, examples: np.ndarray, lengths: np.ndarray) -> Iterator[Placement]:
        tiers, chosen = self._tiers(lengths)
        shapes = tiers[chosen.max()]
        rows = rows_of(lengths, shapes[0].lengths)
        order = np.argsort(rows, kind="stable")
        examples, rows = examples[order], rows[order]
        done, count = 0, int(rows[-1]) + 1
        for shape in micro_steps_for(count, shapes, self.devices):
            taken = min(shape.rows * self.devices, count - done)
            firsts = done - (-taken * np.arange(self.devices + 1) // self.devices)
            edges = rows.searchsorted(firsts)
            spans = zip(edges, edges[1:], firsts, strict=False)
            yield Placement(shape, [Batch(examples[a:b], rows[a:b] - row) for a, b, row in spans])
            done += taken
