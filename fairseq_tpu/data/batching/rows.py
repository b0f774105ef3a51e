"""Pack the examples of one update into rows, longest first.

An update has few distinct lengths, since fairseq sorts its batches. So each kind of example is
placed at once. That is several times quicker than the search behind `--pack`, which runs once for
a whole epoch.
"""

from collections.abc import Sequence

import numpy as np

_SPREAD = 0.6
"""The share of tokens that are spread over the rows. The rest close the gaps by first fit, which
alone would fill a row with one kind, and so waste the field in which that kind is short."""
_EXPECTED_WASTE = 1.03


def _first_fit(able: np.ndarray, count: int) -> np.ndarray:
    """How many each row takes."""
    return np.minimum(able, np.maximum(count - able.cumsum() + able, 0))


def rows_of(lengths: np.ndarray, room: Sequence[int]) -> np.ndarray:
    """Each example's row, from 0 without gaps. No row exceeds `room` in any field."""
    lengths, grid = np.maximum(lengths, 1), [length + 1 for length in room]
    cells, kind_of, counts = np.unique(
        np.ravel_multi_index(tuple(lengths.T), grid), return_inverse=True, return_counts=True
    )
    kinds = np.stack(np.unravel_index(cells, grid), axis=1)
    shares = kinds / np.asarray(room)
    expected = min(len(lengths), int(np.ceil((counts @ shares).max() * _EXPECTED_WASTE)))
    # First fit leaves at most one new row with half of every field free.
    numbers = np.arange(min(len(lengths), expected + int(2 * counts @ shares.sum(axis=1)) + 1))
    free = np.repeat(np.asarray(room)[:, None], len(numbers), axis=1)
    longest_first = np.argsort(-shares.max(axis=1), kind="stable")
    tokens = (counts * kinds.sum(axis=1))[longest_first].cumsum()
    placed = [numbers[:0]] * len(kinds)
    for kind, spreads in zip(longest_first.tolist(), tokens < _SPREAD * tokens[-1], strict=True):
        need, count = kinds[kind, :, None], int(counts[kind])
        able, taken = (free // need).min(axis=0), np.zeros_like(numbers)
        if spreads:
            emptiest = np.argsort(-kinds[kind] @ free[:, :expected], kind="stable")
            taken[emptiest] = _first_fit(able[emptiest].clip(max=-(-count // expected)), count)
        taken += _first_fit(able - taken, count - taken.sum())
        free -= taken * need
        placed[kind] = numbers.repeat(taken)
    rows = np.empty(len(lengths), np.int64)
    rows[np.argsort(kind_of, kind="stable")] = np.concatenate(placed)
    return (np.cumsum(np.bincount(rows) > 0) - 1)[rows]
