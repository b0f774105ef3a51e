"""As many shapes as are worth their compile, each holding the one before it.

Source and target get their lengths separately, so the shapes follow the ratio of the two.
"""

from collections.abc import Sequence

import numpy as np

from fairseq_tpu.batching.shapes import Census, Limits, Shape, row_cost

_SHARE_PER_COMPILE = 0.005
_EXAMPLES_PER_COMPILE = 100
"""A further shape must save this share of an epoch's tokens, and those of this many examples."""


def _snug(examples: np.ndarray, rows: int, replicas: int, multiple: int) -> tuple[np.ndarray, ...]:
    """The groups, and their rows without those that would only be filler: at most half."""
    groups = np.ceil(examples / (rows * replicas))
    needed = np.maximum(examples / (np.maximum(groups, 1) * replicas), rows // 2 + 1)
    return groups, np.minimum(rows, np.ceil(needed / multiple) * multiple)


def shape_ladder(censuses: Sequence[Census], limits: Limits, replicas: int) -> tuple[Shape, ...]:
    """For censuses that have their `cells`. Of several shards, the mean one counts."""
    cells = np.concatenate([census.cells for census in censuses if census.cells is not None])
    longest = np.max([census.longest.max(axis=0) for census in censuses], axis=0)
    axes, places = [], []
    for field, column in enumerate(np.minimum(cells[:, :-1], longest).astype(np.int64).T):
        lengths, place = np.unique(column, return_inverse=True)
        axes.append([limits.padded(length, field) for length in lengths.tolist()])
        places.append(place)
    held = np.zeros([len(axis) for axis in axes])
    np.add.at(held, tuple(places), cells[:, -1] / len(censuses))
    # A shape is worth a look only if each of its lengths is needed by an example that it holds.
    worthwhile = np.ones(held.shape, bool)
    for field in range(held.ndim) if held.ndim > 1 else ():
        worthwhile &= held.cumsum(axis=field) > 0
    for field in range(held.ndim):
        held = held.cumsum(axis=field)
    nodes = np.argwhere(worthwhile)
    held = held[worthwhile].round(6)

    tokens = np.mean([census.totals.sum() for census in censuses])
    price = tokens * max(_SHARE_PER_COMPILE, _EXAMPLES_PER_COMPILE / held[-1])
    # Entry 0 stands for no shape at all, and entry n for node n - 1.
    nodes, held = np.vstack([np.zeros_like(nodes[:1]), nodes]), np.append(0, held)
    best, before = np.zeros(len(nodes)), np.zeros(len(nodes), np.int64)
    shapes = [Shape(0, ())]
    for end, node in enumerate(nodes[1:].tolist(), 1):
        lengths_here = tuple(axis[place] for axis, place in zip(axes, node, strict=True))
        within = np.flatnonzero(nodes[:end, -1] <= node[-1])
        examples = held[end] - held[within]
        groups, rows = _snug(
            examples, limits.rows_for(max(lengths_here)), replicas, limits.row_multiple
        )
        # A filler row is computed like any other, but padding also shrinks the updates.
        slots = (groups * rows * replicas + examples) / 2 * row_cost(lengths_here)
        costs = best[within] + slots + price
        chosen = costs.argmin()
        best[end], before[end] = costs[chosen], within[chosen]
        shapes.append(Shape(int(rows[chosen]), lengths_here))

    ladder, end = [], len(nodes) - 1
    while end:
        ladder.append(shapes[end])
        end = int(before[end])
    if len(ladder) == 1:
        return (Shape(limits.rows_for(max(ladder[0].lengths)), ladder[0].lengths),)
    return tuple(reversed(ladder))
