"""Which places of a shape count."""

import torch
from torch import Tensor


def below(limits: Tensor, size: int) -> Tensor:
    """Whether each of `size` places comes before its limit, on a new last axis."""
    return torch.arange(size, dtype=limits.dtype, device=limits.device) < limits[..., None]
