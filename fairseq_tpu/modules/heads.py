"""Attention's queries, keys and values, as [row, head, place, channel]."""

from typing import Any

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.precision import project
from fairseq_tpu.modules.static_model import StaticModel


class _Unseen(torch.autograd.Function):
    """Gives a bias a gradient of zero and not none, so that weight decay reaches it as in stock."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(bias)
        return keys.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.zeros_like(*ctx.saved_tensors)


def by_head(attention: Any, x: Tensor) -> Tensor:
    """From [place, row, channel]."""
    return x.reshape(*x.shape[:2], attention.num_heads, attention.head_dim).permute(1, 2, 0, 3)


def _is_plain(linear: Any) -> bool:
    hooked = linear._forward_pre_hooks or linear._forward_hooks
    return type(linear) is nn.Linear and not hooked and linear.bias is not None


def heads(static: StaticModel, attention: Any, linear: Any, x: Tensor) -> Tensor:
    if not _is_plain(linear):
        return by_head(attention, linear(x))
    # The bias comes after the transpose, so that its gradient needs none of its own.
    product = by_head(attention, project(static, linear, x))
    return (product.float() + by_head(attention, linear.bias[None, None])).to(product.dtype)


def keys_less_bias(static: StaticModel, attention: Any, x: Tensor) -> tuple[Tensor, Tensor | float]:
    """The keys, and what has been taken off each."""
    if not _is_plain(linear := attention.k_proj):
        return by_head(attention, linear(x)), 0.0
    return _Unseen.apply(by_head(attention, project(static, linear, x)), linear.bias), linear.bias
