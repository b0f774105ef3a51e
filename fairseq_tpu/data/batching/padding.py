"""Fit the tokens of one batch into its shape."""

import numpy as np


def pad_to(values: np.ndarray, shape: tuple[int, ...], fill: float) -> np.ndarray:
    """Pad at the end of each axis."""
    padded = np.full(shape, fill, values.dtype)
    padded[tuple(slice(size) for size in values.shape)] = values
    return padded
