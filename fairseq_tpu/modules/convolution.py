"""What convolutional models would do on the host: weight norm, GLU, and a test for padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from fairseq_tpu.modules.static_model import StaticModel, override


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


def move_glu_to_device(static: StaticModel) -> None:
    for module in static.each(nn.GLU):
        override(module, "forward", lambda self, x: glu(x, self.dim))


class _OnDevice(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.any:
            return True
        return (glu if func is F.glu else func)(*args, **(kwargs or {}))


def forward_on_device(self: Any, *args: Any, **kwargs: Any) -> Any:
    """For a stock forward that asks whether there is any padding, only to skip masking it."""
    with _OnDevice():
        return type(self).forward(self, *args, **kwargs)
