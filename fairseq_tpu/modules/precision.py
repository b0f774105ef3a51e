"""Under --bf16 only matmuls are bf16: norms, and the sums behind a bias's gradient, are fp32."""

import functools
from typing import Any

import torch
from fairseq.modules import Fp32LayerNorm
from torch import Tensor, nn

from fairseq_tpu.modules.static_model import StaticModel, override


def _linear(static: StaticModel, self: Any, x: Tensor) -> Tensor:
    dtype = static.settings.dtype
    static.count_products(x.numel() * self.out_features)
    product = x.to(dtype) @ self.weight.to(dtype).t()
    return product if self.bias is None else (product.float() + self.bias).to(dtype)


def _convolve(static: StaticModel, self: Any, x: Tensor) -> Tensor:
    dtype = static.settings.dtype
    product = self._conv_forward(x.to(dtype), self.weight.to(dtype), None)
    static.count_products(product.numel() * self.weight.numel() // self.out_channels)
    return product if self.bias is None else (product.float() + self.bias[:, None]).to(dtype)


def _layer_norm(self: Any, x: Tensor) -> Tensor:
    # Spelt out, since torch_xla lowers layer_norm as a batch norm over a flattened tensor.
    axes = tuple(range(-len(self.normalized_shape), 0))
    x = x.float()
    centred = x - x.mean(axes, keepdim=True)
    normed = centred * torch.rsqrt((centred * centred).mean(axes, keepdim=True) + self.eps)
    if self.weight is not None:
        normed = normed * self.weight
    return normed if self.bias is None else normed + self.bias


def keep_sums_in_fp32(static: StaticModel) -> None:
    for module in static.each(nn.Linear):
        override(module, "forward", functools.partial(_linear, static))
    for module in static.each(nn.Conv1d):
        override(module, "forward", functools.partial(_convolve, static))
    for module in static.each(nn.LayerNorm) + static.each(Fp32LayerNorm):
        override(module, "forward", _layer_norm)
