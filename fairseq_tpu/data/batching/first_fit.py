"""How version 1 of custom batching packs. A checkpoint's place in an epoch depends on every detail.

First-fit runs on many windows of the shuffled data at once.
"""

from collections.abc import Sequence

import numpy as np

_ROWS_PER_WINDOW = 128
_WINDOWS_AT_ONCE = 1024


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


def pack_first_fit(
    examples: np.ndarray,
    lengths: np.ndarray,
    room: Sequence[int],
    random: np.random.Generator | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The examples row by row, and the row of each."""
    rows = _rows(lengths[examples], room)
    if random is not None:
        rows = random.permutation(int(rows.max()) + 1)[rows]
    order = np.argsort(rows, kind="stable")
    return examples[order], rows[order]


def _rows(lengths: np.ndarray, room: Sequence[int]) -> np.ndarray:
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
