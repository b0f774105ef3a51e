"""Which examples go in which shape, to which replica, at which step.

A deal is a pure function of the lengths, the layout, the seed and the epoch. It deals out groups:
one batch per replica, all of one shape.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fairseq_tpu.batching.packing import pack
from fairseq_tpu.batching.shapes import Shape, assign


@dataclass(frozen=True)
class Layout:
    shapes: tuple[Shape, ...]
    replicas: int
    row_multiple: int = 1
    packed: bool = False
    alike: bool = False
    """Keep examples of similar length together, for batches that are cropped to their shortest."""
    whole_rows: bool = False
    """No batch has filler rows: one that is not full runs an example at a time, in `single`."""

    @property
    def single(self) -> Shape:
        return Shape(1, tuple(map(max, zip(*(own.lengths for own in self.shapes), strict=True))))

    def compiled(self) -> tuple[Shape, ...]:
        singles = self.whole_rows and not self.packed and any(own.rows > 1 for own in self.shapes)
        return tuple(dict.fromkeys((*self.shapes, *[self.single] * singles)))

    def as_plain_data(self) -> dict[str, Any]:
        data = {**vars(self), "shapes": [[shape.rows, *shape.lengths] for shape in self.shapes]}
        if not self.whole_rows:
            del data["whole_rows"]  # So that the first release can read it.
        return data

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> "Layout":
        shapes = tuple(Shape(rows, tuple(lengths)) for rows, *lengths in data["shapes"])
        return cls(**{**data, "shapes": shapes})


@dataclass(frozen=True)
class Batch:
    examples: np.ndarray
    rows: np.ndarray | None
    """In a packed batch, the row of each example, ascending."""


@dataclass(frozen=True)
class Deal:
    layout: Layout
    examples: np.ndarray
    rows: np.ndarray | None
    spans: np.ndarray
    """[group, replica, 2]: where each batch starts and ends in `examples`."""
    shape_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.spans)

    def shape(self, group: int) -> Shape:
        return self.layout.shapes[self.shape_indices[group]]

    def batch(self, group: int, replica: int) -> Batch:
        span = slice(*self.spans[group, replica])
        rows = None if self.rows is None else self.rows[span] - self.rows[span][:1]
        return Batch(self.examples[span], rows)

    def examples_from(self, group: int) -> np.ndarray:
        """What is left once the groups before this one are done, ascending."""
        marks = np.zeros(len(self.examples) + 1, np.int64)
        np.add.at(marks, self.spans[group:, :, 0].ravel(), 1)
        np.add.at(marks, self.spans[group:, :, 1].ravel(), -1)
        return np.sort(self.examples[marks.cumsum()[:-1] > 0])

    def real_share(self, lengths: np.ndarray) -> tuple[float, float]:
        """The share of slots that hold real tokens: in the rows that are used, and in all rows."""
        real = int(lengths[self.examples].sum(dtype=np.int64))
        starts, ends = self.spans[..., 0], self.spans[..., 1]
        if self.rows is not None:
            rows_before = np.append(self.rows, self.rows[-1] + 1)
            starts, ends = rows_before[starts], rows_before[ends]
        shapes = self.layout.shapes
        row_slots = np.array([sum(shape.lengths) for shape in shapes])[self.shape_indices]
        slots = np.array([shape.slots for shape in shapes])[self.shape_indices]
        used = (ends - starts).sum(axis=1) @ row_slots
        return real / used, real / (slots.sum() * self.layout.replicas)


def _batch_sizes(count: int, rows: int, layout: Layout) -> np.ndarray:
    """Spread rows evenly over the fewest groups that hold them, so that no update is tiny."""
    groups = -(-count // (rows * layout.replicas))
    batches = groups * layout.replicas
    if layout.whole_rows and not layout.packed:
        full, rest = divmod(count, rows)
        others = max(1, batches - full)
        spread = rest // others + (np.arange(batches - full) < rest % others)
        return np.concatenate([np.full(full, rows), spread]).reshape(groups, layout.replicas)
    multiple = layout.row_multiple
    unit = multiple if rows % multiple == 0 and count >= batches * multiple else 1
    units = -(-count // unit)
    sizes = np.full(batches, units // batches * unit)
    sizes[: units % batches] += unit
    sizes[0] -= units * unit - count
    return sizes.reshape(layout.replicas, groups).T


def _spans(sizes: np.ndarray) -> np.ndarray:
    ends = sizes.ravel().cumsum().reshape(sizes.shape)
    return np.stack([ends - sizes, ends], axis=-1)


def _packed_deal(
    examples: np.ndarray, lengths: np.ndarray, layout: Layout, random: np.random.Generator | None
) -> Deal:
    (shape,) = layout.shapes
    rows = pack(lengths[examples], shape.lengths)
    count = int(rows.max()) + 1
    if random is not None:
        rows = random.permutation(count)[rows]
    order = np.argsort(rows, kind="stable")
    spans = np.searchsorted(rows[order], _spans(_batch_sizes(count, shape.rows, layout)))
    return Deal(layout, examples[order], rows[order], spans, np.zeros(len(spans), np.int64))


def deal_out(
    examples: np.ndarray, lengths: np.ndarray, layout: Layout, seed: tuple[int, ...] | None
) -> Deal:
    """Deal out `examples`, which index `lengths` and must each fit a shape. Unseeded, short
    first."""
    random = None if seed is None else np.random.default_rng([part % 2**63 for part in seed])
    if random is not None:
        examples = random.permutation(examples)
    if layout.packed:
        return _packed_deal(examples, lengths, layout, random)

    chosen = assign(lengths, layout.shapes)[examples]
    buckets, spans, shape_indices, moments = [], [], [], []
    dealt = 0
    for index, shape in enumerate(layout.shapes):
        bucket = examples[chosen == index]
        if not len(bucket):
            continue
        own = _spans(_batch_sizes(len(bucket), shape.rows, layout)) + dealt
        if layout.alike or random is None:
            bucket = bucket[np.argsort(lengths[bucket, 0], kind="stable")]
            if random is not None:
                # Each replica's batches in an order of their own, so that a group mixes lengths.
                turns = random.random(own.shape[:2]).argsort(axis=0)
                own = np.take_along_axis(own, turns[..., None], axis=0)
        if random is not None:
            # Each shape is spread over the epoch, so that no stretch sees only short examples.
            moments.append((random.permutation(len(own)) + random.random(len(own))) / len(own))
        buckets.append(bucket)
        spans.append(own)
        shape_indices.append(np.full(len(own), index))
        dealt += len(bucket)
    order = np.argsort(np.concatenate(moments)) if moments else slice(None)
    return Deal(
        layout,
        np.concatenate(buckets),
        None,
        np.concatenate(spans)[order],
        np.concatenate(shape_indices)[order],
    )


def replicas_of_host(replicas: int, devices: int, host: int, hosts: int) -> np.ndarray:
    """[turn, device]: the replicas that one host's devices work through."""
    return np.arange(replicas).reshape(replicas // devices, hosts, devices // hosts)[:, host]
