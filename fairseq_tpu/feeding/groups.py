"""Turn one step of a deal into the batches of this process's replicas."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.deal import Batch, Deal, Layout
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.tasks.source import COUNTS, Arrays, Sample, Source, Stacked

_CARRIED = (*COUNTS, "real")
"""What `counts` holds, before the stock batch's widths. A batch that is not `real` is filler."""

Turn = dict[str, Tensor]
"""One batch for each of this host's devices, stacked."""


@dataclass
class Group:
    shape: Shape
    samples: list[dict[int, Sample | None]] = field(default_factory=list)
    """For each turn, its replicas, with the stock batch of each that has one, if those are kept."""
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class GroupMaker:
    """Which replicas this process serves, and in which form it wants their batches."""

    replicas: np.ndarray
    """[turn, device]"""
    padded: bool
    keep_samples: bool
    alone: bool = True
    """Whether there is no other host, which would have to take as many turns."""

    def group(self, source: Source, deal: Deal, index: int, seed: tuple[int, ...]) -> Group:
        group, layout = Group(deal.shape(index)), deal.layout
        sizes = np.diff(deal.spans[index]).reshape(len(self.replicas), -1)
        in_bulk = self.padded and not (self.keep_samples or layout.whole_rows)
        for replicas, everyones in zip(self.replicas.tolist(), sizes, strict=True):
            batches = [deal.batch(index, replica) for replica in replicas]
            for shape, own in _turns(layout, group.shape, batches, everyones):
                any_examples = any(len(batch.examples) for batch in own)
                if in_bulk and any_examples and (stacked := source.pad_in_bulk(own, shape)):
                    group.samples.append(dict.fromkeys(replicas))
                    group.turns.append(_turn(_with_stacked_counts(stacked, shape), replicas))
                    continue
                samples = [
                    source.collate(batch, shape, (*seed, int(batch.examples[0])))
                    if len(batch.examples)
                    else None
                    for batch in own
                ]
                self._add_turns(group, source, layout, shape, replicas, own, samples)
        return group

    def filler(self, source: Source, layout: Layout, shape: Shape) -> Group:
        """A step without examples, for compiling."""
        group, replicas = Group(shape), self.replicas[0].tolist()
        empty = [_no_batch(layout)] * len(replicas)
        self._add_turns(group, source, layout, shape, replicas, empty, [None] * len(replicas))
        return group

    def _add_turns(
        self,
        group: Group,
        source: Source,
        layout: Layout,
        shape: Shape,
        replicas: list[int],
        batches: list[Batch],
        samples: list[Sample | None],
    ) -> None:
        kept = samples if self.keep_samples else [None] * len(samples)
        group.samples.append(dict(zip(replicas, kept, strict=True)))
        if not self.padded:
            return
        filler = functools.cache(lambda: _filler(source, layout, shape))
        padded = [
            [filler()] if sample is None else with_counts(source, sample, batch, shape)
            for sample, batch in zip(samples, batches, strict=True)
        ]
        turns = max(map(len, padded))
        if turns > 1:
            if not self.alone:
                raise UnsupportedError("a batch overflowed its shape; try another --seed")
            padded = [own + [filler()] * (turns - len(own)) for own in padded]
            group.samples += [dict.fromkeys(replicas)] * (turns - 1)
        for arrays in zip(*padded, strict=True):
            turn = {name: np.stack([own[name] for own in arrays]) for name in arrays[0]}
            group.turns.append(_turn(turn, replicas))


def _turn(stacked: Arrays, replicas: list[int]) -> Turn:
    stacked = {**stacked, "replica": np.array(replicas, np.int32)}
    return {name: torch.from_numpy(_narrow(values)) for name, values in stacked.items()}


def _turns(
    layout: Layout, shape: Shape, batches: list[Batch], sizes: np.ndarray
) -> Iterator[tuple[Shape, list[Batch]]]:
    """`sizes` are those of all hosts' batches, so that each takes the same turns."""
    if layout.packed or not layout.whole_rows:
        yield from [(shape, batches)] * bool(sizes.any())
        return
    if (sizes == shape.rows).any():
        yield shape, [x if len(x.examples) == shape.rows else _no_batch(layout) for x in batches]
    rests = [batch.examples[: len(batch.examples) % shape.rows] for batch in batches]
    for place in range((sizes % shape.rows).max()):
        yield layout.single, [Batch(rest[place : place + 1], None) for rest in rests]


def _filler(source: Source, layout: Layout, shape: Shape) -> Arrays:
    """A criterion that runs as it is written may divide by a count, so it gets real examples."""
    if not layout.whole_rows:
        return with_counts(source, None, _no_batch(layout), shape)[0]
    examples = np.full(shape.rows, source.shortest)
    batch = Batch(examples, np.arange(shape.rows) if layout.packed else None)
    arrays = with_counts(source, source.collate(batch, shape, (0,)), batch, shape)[0]
    arrays["counts"][_CARRIED.index("real")] = 0
    return arrays


def _no_batch(layout: Layout) -> Batch:
    nothing = np.zeros(0, np.int64)
    return Batch(nothing, nothing if layout.packed else None)


def _narrow(values: np.ndarray) -> np.ndarray:
    """A TPU has no 64-bit integers, and emulates them."""
    return values.astype(np.int32) if values.dtype == np.int64 else values


def with_counts(source: Source, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
    counts: dict[str, float] = {}
    if sample is not None:
        counts = {"batches": 1, **source.count(sample, batch, shape)}
        counts["real_share"] = counts["real_slots"] / shape.slots
    padded = source.pad(sample, batch, shape)
    widths = (0,) * source.fields if sample is None else source.widths(sample)
    for arrays in padded:
        values = [*(counts.get(name, 0) for name in COUNTS), sample is not None, *widths]
        arrays["counts"] = np.array(values, np.float32)
        counts = {}
    return padded


def _with_stacked_counts(stacked: Stacked, shape: Shape) -> Arrays:
    real = stacked.counts["nsentences"] > 0
    counts = {"batches": real, "real": real, **stacked.counts}
    counts["real_share"] = counts["real_slots"] / shape.slots
    columns = [counts.get(name, np.zeros(len(real))) for name in _CARRIED]
    values = np.column_stack([*columns, stacked.widths]).astype(np.float32)
    return {**stacked.arrays, "counts": values}


def unpack_counts(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    named = dict(zip(_CARRIED, batch["counts"].unbind(), strict=False))
    return {**batch, **named, "widths": batch["counts"][len(_CARRIED) :]}
