"""Turn one step of an epoch into the batches of this process's replicas."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fairseq_tpu.data.batching.layout import Kind, Layout, Placement, per_device
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import NO_EXAMPLES, Batch, Steps
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.data.sources.source import COUNTS, Arrays, Sample, Source, Stacked
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.operations.extents import at_most
from fairseq_tpu.xla.nests import map_arrays, structure_of

_CARRIED = (*COUNTS, "real")
"""What `counts` holds, before the stock batch's widths. A batch that is not `real` is filler."""

MicroBatch = dict[str, Any]
"""One batch for each device, stacked: tensors for this host's, or arrays once they are uploaded."""


@dataclass
class Group:
    step: int
    kind: Kind | None
    """That of its layout. Without one, it has only the stock batches."""
    samples: list[dict[int, Sample | None]] = field(default_factory=list)
    """Each micro-step's replicas, with the stock batch of each that has one, if those are kept."""
    micro_steps: list[MicroBatch] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    busy: list[list[int]] = field(default_factory=list)
    """For each micro-step, the devices of all hosts that have examples in it."""

    def by_replica(self) -> list[tuple[int, Sample | None]]:
        return [pair for samples in self.samples for pair in samples.items()]


@dataclass(frozen=True)
class GroupMaker:
    """Which devices this process serves, and whether it wants the stock batches too."""

    devices: int
    local: range
    keep_samples: bool

    def group(
        self,
        survey: Survey,
        steps: Steps,
        step: int,
        layout: Layout | None,
        seed: tuple[int, ...],
        update_freq: int = 1,
    ) -> Group:
        if layout is None:
            return self._as_collated(survey, steps, step, seed)
        group = Group(step, layout.kind)
        for placement in layout.place(steps, step, survey.lengths, update_freq):
            self._add_micro_steps(group, survey, placement, seed)
        if layout.longest_example:
            _check_positions(survey.source, group.micro_steps, layout.longest_example)
        return group

    def filler(self, survey: Survey, layout: Layout, shape: Shape) -> Group:
        """A step without examples, for compiling."""
        group = Group(0, layout.kind)
        empty = Batch(NO_EXAMPLES, NO_EXAMPLES if layout.kind is Kind.PACKED else None)
        self._add_micro_steps(group, survey, Placement(shape, [empty] * self.devices), ())
        return group

    def _as_collated(self, survey: Survey, steps: Steps, step: int, seed: tuple[int, ...]) -> Group:
        group = Group(step, None)
        for first, batches in per_device(steps.batches(step), self.devices):
            samples: dict[int, Sample | None] = {}
            for device in self.local:
                batch, samples[first + device] = batches[device], None
                if batch:
                    shape = steps.shape(step) or survey.roomy_shape(batch)
                    samples[first + device] = _collate(survey.source, batch, shape, seed)
            group.samples.append(samples)
        return group

    def _add_micro_steps(
        self, group: Group, survey: Survey, placement: Placement, seed: tuple[int, ...]
    ) -> None:
        self._add_batches(group, survey, placement, seed)
        added = len(group.micro_steps) - len(group.shapes)
        group.shapes += [placement.shape] * added
        group.busy += [[device for device, batch in enumerate(placement.batches) if batch]] * added

    def _add_batches(
        self, group: Group, survey: Survey, placement: Placement, seed: tuple[int, ...]
    ) -> None:
        source, shape = survey.source, placement.shape
        batches = [placement.batches[device] for device in self.local]
        replicas = [placement.first_replica + device for device in self.local]
        needs_samples = self.keep_samples or source.whole_samples or group.kind is Kind.EXACT
        if any(batches) and not needs_samples and (stacked := source.pad_in_bulk(batches, shape)):
            group.samples.append(dict.fromkeys(replicas))
            group.micro_steps.append(_micro_step(_with_stacked_counts(stacked, shape), replicas))
            return
        samples = [_collate(source, batch, shape, seed) if batch else None for batch in batches]
        if group.kind is Kind.EXACT:
            _check_widths(source, samples, shape)
        padded = [
            [] if sample is None else with_counts(source, sample, batch, shape)
            for sample, batch in zip(samples, batches, strict=True)
        ]
        micro_steps = max(1, *map(len, padded))
        if len(self.local) < self.devices and (micro_steps > 1 or len(source.variants()) > 1):
            overflows = "a batch overflowed its shape; try another --seed"
            differs = "on a pod, batches may differ only in their tensors and numbers"
            raise UnsupportedError(overflows if micro_steps > 1 else differs)
        packed = batches[0].rows is not None
        for number in range(micro_steps):
            # Batches that differ in more than their arrays, as in a string, need other graphs.
            forms: dict[Any, dict[int, Arrays]] = {}
            for place, arrays in enumerate(padded):
                for batch_arrays in arrays[number : number + 1]:
                    forms.setdefault(structure_of(batch_arrays), {})[place] = batch_arrays
            for rows in forms.values() or [{}]:
                sibling = next(iter(rows.values()), None)
                filler = _filler(survey, shape, packed, sibling) if len(rows) < len(padded) else {}
                kept = [
                    x if n in rows and self.keep_samples and not number else None
                    for n, x in enumerate(samples)
                ]
                group.samples.append(dict(zip(replicas, kept, strict=True)))
                each = (rows.get(place, filler) for place in range(len(padded)))
                group.micro_steps.append(
                    _micro_step(map_arrays(lambda *x: np.stack(x), *each), replicas)
                )


def _collate(source: Source, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
    return source.collate(batch, shape, (*seed, int(batch.examples[0])))


def _check_widths(source: Source, samples: list[Sample | None], shape: Shape) -> None:
    for widths in (source.widths(sample) for sample in samples if sample is not None):
        if widths != shape.lengths:
            raise UnsupportedError(
                f"padding changes the loss, and a batch of {type(source.dataset).__name__} is "
                f"{list(widths)} wide where size() says {list(shape.lengths)}; make size() exact"
            )


def _check_positions(source: Source, micro_steps: list[MicroBatch], longest: int) -> None:
    """Attention would not see all of a longer example."""
    arrays = (pair for micro_step in micro_steps for pair in micro_step.items())
    positions = (x for name, x in arrays if name.endswith("_positions"))
    if (found := max((int(x.max()) for x in positions), default=0)) > longest:
        raise UnsupportedError(
            f"an example of {type(source.dataset).__name__} is {found} long, and size() promised "
            f"at most {longest} at the start; make size() exact, and start the run again"
        )


def _micro_step(stacked: Arrays, replicas: list[int]) -> MicroBatch:
    stacked = {**stacked, "replica": np.array(replicas, np.int32)}
    return map_arrays(lambda values: torch.from_numpy(_narrow(values)), stacked)


def _filler(survey: Survey, shape: Shape, packed: bool, sibling: Arrays | None) -> Arrays:
    """A criterion that runs as it is written may divide by a count, so it gets real examples."""
    source = survey.source
    if not source.whole_samples:
        empty = Batch(NO_EXAMPLES, NO_EXAMPLES if packed else None)
        return with_counts(source, None, empty, shape)[0]
    if sibling is None:
        examples = np.resize(survey.examples_within(shape), shape.rows)
        batch = Batch(examples, np.arange(shape.rows) if packed else None)
        sibling = with_counts(source, source.collate(batch, shape, (0,)), batch, shape)[0]
    counts = sibling["counts"].copy()
    counts[_CARRIED.index("real")] = 0
    return {**sibling, "counts": counts}


def _narrow(values: np.ndarray) -> np.ndarray:
    """A TPU has no 64-bit integers, and emulates them."""
    return values.astype(np.int32) if values.dtype == np.int64 else values


def with_counts(source: Source, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
    counts: dict[str, float] = {}
    if sample is not None:
        counts = {"batches": 1, **source.count(sample, batch, shape)}
        counts["real_share"] = counts.get("real_slots", 0) / shape.slots
    padded = source.pad(sample, batch, shape)
    widths = (0,) * source.fields if sample is None else source.widths(sample)
    for arrays in padded:
        values = [*(counts.get(name, 0) for name in COUNTS), sample is not None, *widths]
        arrays["counts"] = np.array(values, np.float32)
        if source.whole_samples:
            arrays["rows"] = np.zeros((shape.rows, 0), np.int8)  # It only tells their number.
        counts = {}
    return padded


def _with_stacked_counts(stacked: Stacked, shape: Shape) -> Arrays:
    real = stacked.counts["nsentences"] > 0
    counts = {"batches": real, "real": real, **stacked.counts}
    counts["real_share"] = counts["real_slots"] / shape.slots
    columns = [counts.get(name, np.zeros(len(real))) for name in _CARRIED]
    values = np.column_stack([*columns, stacked.widths]).astype(np.float32)
    return {**stacked.arrays, "counts": values}


def unpack_counts(batch: dict[str, Any]) -> dict[str, Any]:
    """And the whole `sample`, if the batch has it."""
    named = dict(zip(_CARRIED, batch["counts"].unbind(), strict=False))
    if "src_lengths" in batch and "src_tokens" in batch:
        at_most(batch["src_lengths"], batch["src_tokens"].size(1))
    if "sample" in batch:
        sample = named["sample"] = batch["sample"]["form"].filled(batch["sample"]["arrays"], batch)
        if isinstance(sample, dict) and "target" in sample:
            named["target"] = sample["target"]
    return {**batch, **named, "widths": batch["counts"][len(_CARRIED) :]}
