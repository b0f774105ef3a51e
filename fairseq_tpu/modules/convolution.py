"""What convolutional models would do on the host: weight norm, `conv_tbc`, a test for padding."""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.fconv import FConvEncoder
from fairseq.modules import ConvTBC
from torch import Tensor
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


class _AlwaysPadded(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func is Tensor.any else func(*args, **(kwargs or {}))


def _encode_with_mask(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _AlwaysPadded():
        return FConvEncoder.forward(self, *args, **kwargs)


def always_mask_padding(static: StaticModel) -> None:
    """fconv's encoder asks whether there is `any` padding, only to skip masking it."""
    for encoder in static.each(FConvEncoder):
        override(encoder, "forward", _encode_with_mask)
