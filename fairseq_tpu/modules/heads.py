"""Attention's queries, keys and values, as [row, head, place, channel]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.precision import multiply
from fairseq_tpu.modules.static_model import StaticModel


class Heads(NamedTuple):
    queries: Tensor
    """Scaled already, which is less work than scaling their scores."""
    keys: Tensor
    values: Tensor
    key_bias: Tensor | float
    """What has been taken off each key."""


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


def _products(
    static: StaticModel, attention: Any, weights: list[Tensor], inputs: list[Tensor]
) -> list[Tensor]:
    """By head. Those of one input are one matmul, which reads it once."""
    products: dict[int, Tensor] = {}
    for x in {id(x): x for x in inputs}.values():
        places = [n for n, other in enumerate(inputs) if other is x]
        joined = torch.cat([weights[n].to(static.settings.dtype) for n in places])
        sizes = len(places), attention.num_heads, attention.head_dim
        parts = multiply(static, x, joined).unflatten(-1, sizes).permute(2, 1, 3, 0, 4)
        products.update(zip(places, parts.unbind(), strict=True))
    return [products[n] for n in range(len(inputs))]


def heads(static: StaticModel, attention: Any, query: Tensor, key: Tensor, value: Tensor) -> Heads:
    q, k, v, scaling = attention.q_proj, attention.k_proj, attention.v_proj, attention.scaling
    if not all(map(_is_plain, (q, k, v))):
        parts = q(query) * scaling, k(key), v(value)
        return Heads(*(by_head(attention, x) for x in parts), 0.0)

    def biased(x: Tensor, bias: Tensor) -> Tensor:
        # The bias comes after the transpose, so that its gradient needs none of its own.
        return (x.float() + by_head(attention, bias[None, None])).to(x.dtype)

    weights = [q.weight * scaling, k.weight, v.weight]
    queries, keys, values = _products(static, attention, weights, [query, key, value])
    keys = _Unseen.apply(keys, k.bias)
    return Heads(biased(queries, q.bias * scaling), keys, biased(values, v.bias), k.bias)
