"""Attention's queries, keys and values, as [row, head, place, channel]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.precision import multiply
from fairseq_tpu.modules.static_model import StaticModel

_QUERIES, _KEYS, _VALUES = range(3)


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
    """A projection that is no plain linear layer, such as one with an adapter, is called."""
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    inputs, scales = (query, key, value), (attention.scaling, 1, 1)
    plain = [n for n, linear in enumerate(linears) if _is_plain(linear)]
    weights = [linears[n].weight * scales[n] for n in plain]
    products = _products(static, attention, weights, [inputs[n] for n in plain])
    key_bias = linears[_KEYS].bias if _KEYS in plain else 0.0

    def projected(n: int) -> Tensor:
        if n not in plain:
            return by_head(attention, linears[n](inputs[n]) * scales[n])
        x = products[plain.index(n)]
        if n == _KEYS:
            return _Unseen.apply(x, key_bias)
        # The bias comes after the transpose, so that its gradient needs none of its own.
        bias = by_head(attention, linears[n].bias[None, None] * scales[n])
        return (x.float() + bias).to(x.dtype)

    return Heads(projected(_QUERIES), projected(_KEYS), projected(_VALUES), key_bias)
