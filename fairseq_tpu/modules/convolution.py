"""What convolutional models would do on the host: weight norm, `conv_tbc`, GLU's gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.fconv import FConvDecoder, FConvEncoder
from fairseq.modules import ConvTBC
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


def _conv_tbc(self: Any, x: Tensor) -> Tensor:
    kernel = self.weight.permute(2, 1, 0)
    return F.conv1d(x.permute(1, 2, 0), kernel, self.bias, padding=self.padding).permute(2, 0, 1)


def move_conv_tbc_to_device(static: StaticModel) -> None:
    for module in static.each(ConvTBC, exact=False):
        override(module, "conv_tbc", _conv_tbc)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def move_glu_to_device(static: StaticModel) -> None:
    for module in static.each(nn.GLU):
        override(module, "forward", lambda self, x: _glu(x, self.dim))


class _OnDevice(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.any:
            return True  # fconv asks whether there is any padding, only to skip masking it.
        return (_glu if func is F.glu else func)(*args, **(kwargs or {}))


def _forward_on_device(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _OnDevice():
        return type(self).forward(self, *args, **kwargs)


def keep_fconv_on_device(static: StaticModel) -> None:
    for module in static.each(FConvEncoder) + static.each(FConvDecoder):
        override(module, "forward", _forward_on_device)
