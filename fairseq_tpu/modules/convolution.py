"""What convolutional models would do on the host: weight norm and GLU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.weight_norm import WeightNorm

from fairseq_tpu.modules.static_model import StaticModel


class _NormalizeWeight:
    def __init__(self, stock: WeightNorm) -> None:
        self.name, self.dim = stock.name, stock.dim

    def __call__(self, module: Any, inputs: Any) -> None:
        length, direction = (getattr(module, f"{self.name}_{part}") for part in "gv")
        axes = [axis for axis in range(direction.dim()) if axis != self.dim]
        scale = length * torch.rsqrt((direction * direction).sum(axes, keepdim=self.dim != -1))
        setattr(module, self.name, direction * scale)


def move_weight_norm_to_device(static: StaticModel) -> None:
    for module in static.root.modules():
        for key, hook in module._forward_pre_hooks.items():
            if isinstance(hook, WeightNorm):
                module._forward_pre_hooks[key] = _NormalizeWeight(hook)


def glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
