"""Fit the tokens of one batch into its shape."""

import numpy as np


def pad_to(values: np.ndarray, shape: tuple[int, ...], fill: float) -> np.ndarray:
    """Pad at the end of each axis."""
    padded = np.full(shape, fill, values.dtype)
    padded[tuple(slice(size) for size in values.shape)] = values
    return padded


class Packer:
    """Moves the tokens of one field, an example to a line, to their places in packed rows."""

    def __init__(self, real: np.ndarray, rows: np.ndarray, shape: tuple[int, int]) -> None:
        """`real` tells tokens from padding, and `rows`, ascending, has each example's row."""
        lengths = real.sum(axis=1)
        starts = lengths.cumsum() - lengths
        starts -= starts[np.searchsorted(rows, rows)]
        self._real, self._shape = real, shape
        self._example = np.repeat(np.arange(len(rows)), lengths)
        self._position = real.cumsum(axis=1)[real] - 1
        self._places = rows[self._example], starts[self._example] + self._position

    def _scatter(self, values: np.ndarray, fill: int) -> np.ndarray:
        packed = np.full(self._shape, fill, values.dtype)
        packed[self._places] = values
        return packed

    def tokens(self, values: np.ndarray, fill: int) -> np.ndarray:
        return self._scatter(values[self._real], fill)

    def segments(self) -> np.ndarray:
        """Which example a slot belongs to, from 1; padding is 0."""
        return self._scatter(self._example + 1, 0)

    def positions(self) -> np.ndarray:
        """A slot's place within its example, from 1; padding is 0."""
        return self._scatter(self._position + 1, 0)
