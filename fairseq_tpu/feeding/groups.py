"""Turn one step of a deal into the batches of this process's replicas."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.deal import Batch, Deal, Layout
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.tasks.source import COUNTS, Arrays, Sample, Source

Turn = dict[str, Tensor]
"""One batch for each of this host's devices, stacked."""


@dataclass
class Group:
    shape: Shape
    samples: dict[int, Sample | None] = field(default_factory=dict)
    """Each replica's stock batch, or None if it has no example in this step."""
    turns: list[Turn] = field(default_factory=list)
    replicas: list[list[int]] = field(default_factory=list)
    """Whose batches each turn holds."""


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
        group = Group(deal.shape(index))
        sizes = np.diff(deal.spans[index]).reshape(len(self.replicas), -1)
        for replicas in self.replicas[sizes.any(axis=1)].tolist():
            batches = [deal.batch(index, replica) for replica in replicas]
            samples = [
                source.collate(batch, group.shape, (*seed, int(batch.examples[0])))
                if len(batch.examples)
                else None
                for batch in batches
            ]
            if self.keep_samples:
                group.samples.update(zip(replicas, samples, strict=True))
            if self.padded:
                self._add_turns(group, source, deal.layout, replicas, batches, samples)
        return group

    def filler(self, source: Source, layout: Layout, shape: Shape) -> Group:
        """A step without examples, for compiling."""
        group, replicas = Group(shape), self.replicas[0].tolist()
        empty = [_no_batch(layout)] * len(replicas)
        self._add_turns(group, source, layout, replicas, empty, [None] * len(replicas))
        return group

    def _add_turns(
        self,
        group: Group,
        source: Source,
        layout: Layout,
        replicas: list[int],
        batches: list[Batch],
        samples: list[Sample | None],
    ) -> None:
        padded = [
            with_counts(source, sample, batch, group.shape)
            for sample, batch in zip(samples, batches, strict=True)
        ]
        turns = max(map(len, padded))
        if turns > 1:
            if not self.alone:
                raise UnsupportedError("a batch overflowed its shape; try another --seed")
            (filler,) = with_counts(source, None, _no_batch(layout), group.shape)
            padded = [own + [filler] * (turns - len(own)) for own in padded]
        for arrays in zip(*padded, strict=True):
            turn = {name: np.stack([own[name] for own in arrays]) for name in arrays[0]}
            turn["replica"] = np.array(replicas, np.int32)
            group.turns.append({name: torch.from_numpy(_narrow(x)) for name, x in turn.items()})
            group.replicas.append(replicas)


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
    for arrays in padded:
        arrays["counts"] = np.array([counts.get(name, 0) for name in COUNTS], np.float32)
        counts = {}
    return padded


def unpack_counts(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {**batch, **dict(zip(COUNTS, batch["counts"].unbind(), strict=True))}
