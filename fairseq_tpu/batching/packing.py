"""Pack several examples into a row.

First-fit runs on many windows of the shuffled data at once, so NumPy does the work, and an example
meets new neighbours in every epoch.
"""

from collections.abc import Sequence

import numpy as np

from fairseq_tpu.batching.shapes import TILE, Census, Limits, Shape, round_up

_ROWS_PER_WINDOW = 128
_WINDOWS_AT_ONCE = 1024


def packed_shape(censuses: Sequence[Census], limits: Limits) -> Shape:
    """One shape, whose fields are as long as the data's fields are on average."""
    longest = np.max([census.longest.max(axis=0) for census in censuses], axis=0)
    totals = np.sum([census.totals for census in censuses], axis=0)
    # Positions restart with each example, so the model's limit does not bound a row.
    length = max(TILE, limits.padded(int(longest.max()), int(longest.argmax())))
    if limits.max_tokens:
        length = min(length, limits.max_tokens)
    lengths = (
        min(length, round_up(max(int(own), round(length * share)), max(2, limits.length_multiple)))
        for own, share in zip(longest, totals / totals.max(), strict=True)
    )
    return Shape(limits.rows_for(length), tuple(lengths))


def _first_fit(windows: np.ndarray, room: Sequence[int]) -> np.ndarray:
    """The row of each example within its window, for lengths of [window, example, field]."""
    count, width, _ = windows.shape
    small = np.int16 if max(room) < 2**15 else np.int32
    free = [np.full((count, width), length, small) for length in room]
    needs = np.ascontiguousarray(windows.transpose(1, 2, 0), small)
    rows = np.empty((width, count), np.int64)
    every_window = np.arange(count)
    opened = 0
    for step, need in enumerate(needs):
        fits = free[0][:, : opened + 1] >= need[0][:, None]
        for space, length in zip(free[1:], need[1:], strict=True):
            fits &= space[:, : opened + 1] >= length[:, None]
        rows[step] = chosen = fits.argmax(axis=1)
        for space, length in zip(free, need, strict=True):
            space[every_window, chosen] -= length
        opened = max(opened, chosen.max() + 1)
    return rows.T


def pack(lengths: np.ndarray, room: Sequence[int]) -> np.ndarray:
    """A row number for each example, from 0 without gaps. No row exceeds `room` in any field."""
    total, fields = lengths.shape
    per_row = 1 / max((lengths.mean(axis=0) / room).max(), 1 / max(room))
    count = max(1, round(total / (per_row * _ROWS_PER_WINDOW)))
    width = -(-total // count)
    windows = np.zeros((count * width, fields), np.int32)
    windows[:total] = lengths
    windows = windows.reshape(count, width, fields)

    rows = np.empty((count, width), np.int64)
    for start in range(0, count, _WINDOWS_AT_ONCE):
        block = windows[start : start + _WINDOWS_AT_ONCE]
        order = _placing_order(block, room)
        placed = _first_fit(np.take_along_axis(block, order[..., None], axis=1), room)
        np.put_along_axis(rows[start : start + len(block)], order, placed, axis=1)
    rows = (rows + width * np.arange(count)[:, None]).ravel()[:total]
    return (np.cumsum(np.bincount(rows) > 0) - 1)[rows]


def _placing_order(windows: np.ndarray, room: Sequence[int]) -> np.ndarray:
    """Long examples first, so that short ones are left to close the gaps."""
    return np.argsort(-(windows / np.asarray(room)).sum(axis=2), axis=1, kind="stable")
