"""Under --bf16 only matmuls are bf16: norms, and the sums behind a bias's gradient, are fp32."""

import functools
from typing import Any

import torch
from fairseq.modules import Fp32LayerNorm
from torch import Tensor, nn

from fairseq_tpu.modules.static_model import StaticModel, override
from fairseq_tpu.xla.tracing import barrier


def multiply(static: StaticModel, x: Tensor, weight: Tensor) -> Tensor:
    dtype = static.settings.dtype
    static.count_products(x.numel() * len(weight))
    return x.to(dtype) @ weight.to(dtype).t()


def project(static: StaticModel, linear: Any, x: Tensor) -> Tensor:
    """A linear layer without its bias."""
    return multiply(static, x, linear.weight)


def _linear(static: StaticModel, self: Any, x: Tensor) -> Tensor:
    if self.bias is None:
        return project(static, self, x)
    # As one matrix, so that the gradients of the bias and of the weight read the same tensor.
    product = project(static, self, x.reshape(-1, x.size(-1)))
    return (product.float() + self.bias).to(product.dtype).view(*x.shape[:-1], -1)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """What bf16 holds of `x`, which carries the gradient, and the rest."""
    (rounded,) = barrier([x.bfloat16()])  # Or XLA may skip the rounding, and leave no rest.
    return rounded.float() + (x - x.detach()), x.detach() - rounded.float()


def _convolve(static: StaticModel, self: Any, x: Tensor) -> Tensor:
    dtype, kernel = static.settings.dtype, self.weight
    if self.in_channels == 1:
        # A filter that picks a quiet band out of a waveform would hear mostly bf16's rounding,
        # which the norm after it amplifies. As four channels, both sides keep 16 bits.
        (high, low), (kernel_high, kernel_low) = _halves(x.float()), _halves(kernel)
        x = torch.cat([high, low, high, low], dim=-2)
        kernel = torch.cat([kernel_high, kernel_high, kernel_low, kernel_low], dim=1)
    product = self._conv_forward(x.to(dtype), kernel.to(dtype), None)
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


def read_in_bf16(static: StaticModel) -> set[int]:
    """The ids of the weights that may be rounded before the forward pass, to travel as bf16."""
    if static.settings.dtype != torch.bfloat16 or static.has_own_code:
        return set()
    matrices = static.each(nn.Linear) + static.each(nn.Embedding, exact=False)
    kernels = [module for module in static.each(nn.Conv1d) if module.in_channels > 1]
    return {id(module._parameters.get("weight")) for module in matrices + kernels}


def keep_sums_in_fp32(static: StaticModel) -> None:
    for module in static.each(nn.Linear):
        override(module, "forward", functools.partial(_linear, static))
    for module in static.each(nn.Conv1d):
        override(module, "forward", functools.partial(_convolve, static))
    for module in static.each(nn.LayerNorm) + static.each(Fp32LayerNorm):
        override(module, "forward", _layer_norm)
