"""For losses that compare directions."""

from torch import Tensor


def unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x * x).sum(dim=-1, keepdim=True).clamp(min=1e-16).rsqrt()
