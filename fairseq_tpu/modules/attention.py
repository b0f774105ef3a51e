"""Scaled dot-product attention, for every module that has some.

It stays finite on rows of padding, and keeps packed examples apart. Trained weights can give scores
in the thousands, where bf16's steps are 16 or more apart, so the scores stay in fp32.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from torch import Tensor

from fairseq_tpu.modules.blockwise import Blockwise, is_worth_it, wide_product
from fairseq_tpu.modules.static_model import StaticModel

BLOCKED = -1e9
"""Finite, so that a query with no key to look at gets an even mix and not NaN."""


@dataclass(frozen=True)
class AttentionMask:
    added: Tensor | None = None
    """Added to the scores. Its last axes are all the queries and all the keys."""
    hidden: Tensor | None = None
    """[row, query or 1, key]: true where a query may not see a key."""
    causal: bool = False
    """Whether `added` hides every later key."""
    reach: int | None = None
    """How far from a query the keys that it sees can lie, if that is known."""

    def apply(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        """To the scores of that block."""
        masks = [] if self.added is None else [self.added[..., queries, keys]]
        if self.hidden is not None:
            of_queries = self.hidden if self.hidden.size(1) == 1 else self.hidden[:, queries]
            masks.append(of_queries[:, None, :, keys].float() * BLOCKED)
        # The masks are added up first, while they have no axis for the heads.
        return scores + functools.reduce(torch.add, masks) if masks else scores


class _Scores(torch.autograd.Function):
    """Each query's product with each key. Only its result is wider than they are."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys)
        return wide_product("bhqd,bhkd->bhqk", queries, keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = ctx.saved_tensors
        return (
            torch.einsum("bhqk,bhkd->bhqd", grad.to(keys.dtype), keys),
            torch.einsum("bhqk,bhqd->bhkd", grad.to(queries.dtype), queries),
        )


class _Softmax(torch.autograd.Function):
    """A product with the reciprocal is cheap enough for XLA to repeat, and spares it a tensor."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        powers = (scores - scores.amax(dim=-1, keepdim=True)).exp()
        weights = powers * powers.sum(dim=-1, keepdim=True).reciprocal()
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weights,) = ctx.saved_tensors
        return weights * (grad - (grad * weights).sum(dim=-1, keepdim=True))


def _plain_rate(static: StaticModel, dropout: Any) -> float | None:
    """None for a dropout that has to see the weights itself."""
    hooked = dropout._forward_pre_hooks or dropout._forward_hooks
    if type(dropout) is not FairseqDropout or hooked or dropout.p >= 1:
        return None
    rate = dropout.p * (dropout.training or dropout.apply_during_inference)
    return None if rate and static.settings.plain_dropout else rate


def attend(
    static: StaticModel,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: AttentionMask,
    dropout: Any,
) -> tuple[Tensor, Tensor]:
    """The mix of the values, and its weights before dropout.

    The tensors are [row, head, place, channel], and the queries or the mask do the scaling.
    """
    static.count_products(2 * queries.numel() * keys.size(2))
    # Unless a model uses them, a blockwise graph leaves them out.
    weights = _Softmax.apply(mask.apply(_Scores.apply(queries, keys), slice(None), slice(None)))
    rate, learned = _plain_rate(static, dropout), getattr(mask.added, "requires_grad", False)
    if rate is not None and not learned and is_worth_it(queries, keys, bool(static.recomputed)):
        return Blockwise(mask.apply, mask.causal, rate, mask.reach)(queries, keys, values), weights
    # Dividing after the mix would be faster, but in bf16 it ruins autograd's gradient of a peaked
    # head.
    return torch.einsum("bhqk,bhkd->bhqd", dropout(weights.to(values.dtype)), values), weights
