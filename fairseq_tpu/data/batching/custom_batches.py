"""Batches of our own, for `--pack` and `--input-shapes`: which examples go in which shape, to which
replica, at which step.

The steps are a pure function of the lengths, the settings, the seed and the epoch. Each has one
batch per replica, all of one shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from fairseq_tpu.data.batching.first_fit import pack_first_fit
from fairseq_tpu.data.batching.packing import pack, row_count
from fairseq_tpu.data.batching.shapes import Shape, assign, fits, round_up, sizes_of, totals_of
from fairseq_tpu.data.batching.steps import Batch, Steps
from fairseq_tpu.errors import UsageError

VERSION = 2
"""A checkpoint names its place by these settings and a step, so any change to what
`make_custom_steps` returns needs a new version. Version 1 packs first-fit, in one shape, and tops
up no shape."""


@dataclass(frozen=True)
class CustomBatching:
    shapes: tuple[Shape, ...]
    replicas: int
    row_multiple: int = 1
    packed: bool = False
    alike: bool = False
    """Keep examples of similar length together, for batches that are cropped to their shortest."""
    whole_rows: bool = False
    """Fill as many batches as can be, so that an epoch has few counts of rows."""
    version: int = VERSION

    def as_plain_data(self) -> dict[str, Any]:
        data = {**vars(self), "shapes": [shape.as_plain_data() for shape in self.shapes]}
        data["dealing"] = data.pop("version")
        return data

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> "CustomBatching":
        data = {**data, "shapes": tuple(map(Shape.from_plain_data, data["shapes"]))}
        return cls(version=data.pop("dealing", 1), **data)


@dataclass(frozen=True)
class CustomSteps(Steps):
    batching: CustomBatching
    examples: np.ndarray
    rows: np.ndarray | None
    spans: np.ndarray
    """[group, replica, 2]: where each batch starts and ends in `examples`."""
    shape_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.spans)

    def shape(self, group: int) -> Shape:
        return self.batching.shapes[self.shape_indices[group]]

    def batch(self, group: int, replica: int) -> Batch:
        span = slice(*self.spans[group, replica])
        rows = None if self.rows is None else self.rows[span].astype(np.int64)
        examples = self.examples[span].astype(np.int64)
        return Batch(examples, None if rows is None else rows - rows[:1])

    def batches(self, group: int) -> list[Batch]:
        return [self.batch(group, replica) for replica in range(self.batching.replicas)]

    def examples_from(self, group: int) -> np.ndarray:
        marks = np.zeros(len(self.examples) + 1, np.int64)
        np.add.at(marks, self.spans[group:, :, 0].ravel(), 1)
        np.add.at(marks, self.spans[group:, :, 1].ravel(), -1)
        return np.sort(self.examples[marks.cumsum()[:-1] > 0])


def _batch_sizes(count: int, rows: int, batching: CustomBatching) -> np.ndarray:
    """Spread rows evenly over the fewest groups that hold them, so that no update is tiny."""
    groups = -(-count // (rows * batching.replicas))
    batches = groups * batching.replicas
    if batching.whole_rows and not batching.packed:
        full, rest = divmod(count, rows)
        others = max(1, batches - full)
        spread = rest // others + (np.arange(batches - full) < rest % others)
        return np.concatenate([np.full(full, rows), spread]).reshape(groups, batching.replicas)
    multiple = batching.row_multiple
    unit = multiple if rows % multiple == 0 and count >= batches * multiple else 1
    units = -(-count // unit)
    sizes = np.full(batches, units // batches * unit)
    sizes[: units % batches] += unit
    sizes[0] -= units * unit - count
    return sizes.reshape(batching.replicas, groups).T


def _spans(sizes: np.ndarray) -> np.ndarray:
    ends = sizes.ravel().cumsum().reshape(sizes.shape)
    return np.stack([ends - sizes, ends], axis=-1)


@dataclass(frozen=True)
class _Part:
    """What one shape gets of an epoch."""

    shape_index: int
    examples: np.ndarray
    spans: np.ndarray
    rows: np.ndarray | None = None


def _buckets(
    examples: np.ndarray, lengths: np.ndarray, batching: CustomBatching
) -> list[np.ndarray]:
    """Per shape, the examples that fit no earlier one, in their given order."""
    chosen = assign(lengths, batching.shapes)[examples]
    if len(homeless := examples[chosen < 0]):
        raise UsageError(
            f"example {homeless[0]} (counted from 0), with {lengths[homeless[0]].tolist()} tokens, "
            "fits none of the shapes. If the data has changed since the start, start the run again."
        )
    return [examples[chosen == index] for index in range(len(batching.shapes))]


def _top_up(buckets: list[np.ndarray], lengths: np.ndarray, batching: CustomBatching) -> None:
    """A shape with less than half a group's examples takes the longest of the shorter shapes."""
    for index, shape in reversed(list(enumerate(batching.shapes))):
        room = shape.rows * batching.replicas
        if not 0 < 2 * len(buckets[index]) <= room:
            continue
        wanted = min(room - len(buckets[index]), sum(map(len, buckets[:index])) // 2)
        for donor in reversed(range(index)):
            if wanted:
                offered = lengths[buckets[donor]]
                able = np.flatnonzero(fits(offered, shape))
                taken = able[np.argsort(-sizes_of(offered[able]), kind="stable")[:wanted]]
                buckets[index] = np.append(buckets[index], buckets[donor][taken])
                buckets[donor] = np.delete(buckets[donor], taken)
                wanted -= len(taken)
    for index, bucket in enumerate(buckets):
        for other, shape in enumerate(batching.shapes if len(bucket) == 1 else ()):
            if other != index and len(buckets[other]) and fits(lengths[bucket], shape).all():
                buckets[other], buckets[index] = np.append(buckets[other], bucket), bucket[:0]
                break


def _padded_parts(
    buckets: list[np.ndarray],
    lengths: np.ndarray,
    batching: CustomBatching,
    random: Generator | None,
) -> Iterator[_Part]:
    if batching.version > 1 and not batching.alike:
        _top_up(buckets, lengths, batching)
    for index, (shape, bucket) in enumerate(zip(batching.shapes, buckets, strict=True)):
        if not len(bucket):
            continue
        spans = _spans(_batch_sizes(len(bucket), shape.rows, batching))
        if batching.alike or random is None:
            bucket = bucket[np.argsort(lengths[bucket, 0], kind="stable")]
            if random is not None:
                # Each replica's batches in an order of their own, so that a group mixes lengths.
                orders = random.random(spans.shape[:2]).argsort(axis=0)
                spans = np.take_along_axis(spans, orders[..., None], axis=0)
        yield _Part(index, bucket, spans)


def _fill_rows(
    buckets: list[np.ndarray], index: int, lengths: np.ndarray, batching: CustomBatching
) -> None:
    """Examples of the first shape take the slots that a longer one leaves in its last group."""
    shape, members, donors = batching.shapes[index], buckets[index], buckets[0]
    capacity = round_up(row_count(members, lengths, shape.lengths), shape.rows * batching.replicas)
    free = capacity * np.array(shape.lengths) - totals_of(lengths[members])
    able = np.flatnonzero(fits(lengths[donors[: min(len(donors) // 2, free.max())]], shape))
    count = int((lengths[donors[able]].cumsum(axis=0) <= 0.99 * free).all(axis=1).sum())
    while row_count(np.append(members, donors[able[:count]]), lengths, shape.lengths) > capacity:
        count = count * 9 // 10
    buckets[index] = np.append(members, donors[able[:count]])
    buckets[0] = np.delete(donors, able[:count])


def _packed_parts(
    buckets: list[np.ndarray],
    lengths: np.ndarray,
    batching: CustomBatching,
    random: Generator | None,
) -> Iterator[_Part]:
    for index, shape in reversed(list(enumerate(batching.shapes))):
        if not len(buckets[index]):
            continue
        if index:
            _fill_rows(buckets, index, lengths, batching)
        packer = pack if batching.version > 1 else pack_first_fit
        examples, rows = packer(buckets[index], lengths, shape.lengths, random)
        spans = _spans(_batch_sizes(int(rows[-1]) + 1, shape.rows, batching))
        yield _Part(index, examples, rows.searchsorted(spans.astype(rows.dtype)), rows)


def make_custom_steps(
    examples: np.ndarray,
    lengths: np.ndarray,
    batching: CustomBatching,
    seed: tuple[int, ...] | None,
) -> CustomSteps:
    """Batch `examples`, which index `lengths` and must each fit a shape.

    Without a seed, the short ones come first.
    """
    random = None if seed is None else np.random.default_rng([part % 2**63 for part in seed])
    examples = examples.astype(np.int32 if len(lengths) < 2**31 else np.int64)
    if random is not None:
        random.shuffle(examples)
    buckets = _buckets(examples, lengths, batching)
    del examples
    parts_of = _packed_parts if batching.packed else _padded_parts
    parts, moments = [], []
    for part in parts_of(buckets, lengths, batching, random):
        parts.append(part)
        steps = len(part.spans)
        if random is None or (batching.packed and batching.version == 1):
            moments.append(np.full(steps, part.shape_index))
        else:
            # Each shape is spread over the epoch, so that no stretch sees only short examples.
            moments.append((random.permutation(steps) + random.random(steps)) / steps)
    del buckets
    return _joined(parts, batching, np.argsort(np.concatenate(moments), kind="stable"))


def _joined(parts: list[_Part], batching: CustomBatching, order: np.ndarray) -> CustomSteps:
    spans, rows = [], []
    examples_in_use = rows_in_use = 0
    for part in parts:
        spans.append(part.spans + examples_in_use)
        examples_in_use += len(part.examples)
        if part.rows is not None:
            rows.append(np.add(part.rows, rows_in_use, out=part.rows))
            rows_in_use = int(part.rows[-1]) + 1
    return CustomSteps(
        batching,
        np.concatenate([part.examples for part in parts]),
        np.concatenate(rows) if rows else None,
        np.concatenate(spans)[order],
        np.concatenate([np.full(len(part.spans), part.shape_index) for part in parts])[order],
    )
