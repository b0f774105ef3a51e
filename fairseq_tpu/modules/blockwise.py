"""Attention for long rows: a block of queries at a time, and no score is kept for the gradient.

The backward pass computes each block's scores and dropout again. A causal block skips the keys
that all of its queries are blind to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.batching.shapes import TILE, round_up
from fairseq_tpu.xla import chance
from fairseq_tpu.xla.tracing import barrier

FEWEST_KEYS, FEWEST_SCORES = 256, 2**24
"""Below either, keeping the scores costs less than computing them twice."""
SCORES_AT_ONCE = 2**26
"""256 MiB in fp32."""
_CAUSAL_BLOCKS, _MOST_BLOCKS = 4, 8
"""Each block adds to the compile time."""


def is_worth_it(queries: Tensor, keys: Tensor, layer_is_recomputed: bool) -> bool:
    """Both are [row, head, place, channel]."""
    fewest = SCORES_AT_ONCE if layer_is_recomputed else FEWEST_SCORES
    return keys.size(2) >= FEWEST_KEYS and _count_scores(queries, keys) >= fewest


def _count_scores(queries: Tensor, keys: Tensor) -> int:
    return math.prod(queries.shape[:3]) * keys.size(2)


def wide_product(pattern: str, left: Tensor, right: Tensor) -> Tensor:
    """An einsum whose result is fp32, whatever its operands are."""
    with torch.autocast("xla", enabled=False):
        return torch.einsum(pattern, left.float(), right.float())


@dataclass(frozen=True)
class Blockwise:
    mask: Callable[[Tensor, slice, slice], Tensor]
    """Scales and masks the products of those queries with those keys."""
    scaling: float
    causal: bool
    dropout: float

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _Attention.apply(self, queries, keys, values)

    def blocks(self, queries: Tensor, keys: Tensor) -> list[tuple[slice, slice]]:
        """The queries of each, and its keys."""
        count = -(-_count_scores(queries, keys) // SCORES_AT_ONCE)
        count = min(_MOST_BLOCKS, max(count, _CAUSAL_BLOCKS * self.causal))
        size = round_up(-(-queries.size(2) // count), TILE)
        return [
            (slice(start, start + size), slice(start + size if self.causal else None))
            for start in range(0, queries.size(2), size)
        ]

    def scores(self, queries: Tensor, keys: Tensor, block: tuple[slice, slice]) -> Tensor:
        return self.mask(wide_product("bhqd,bhkd->bhqk", queries, keys), *block)

    def dropper(self, like: Tensor, dtype: torch.dtype, seed: Tensor) -> Callable[[Tensor], Tensor]:
        """Zeroes the same places of whatever it is given, and scales nothing."""
        if not self.dropout:
            return lambda x: x

        def draw() -> Tensor:
            ones = torch.ones(like.shape, dtype=dtype, device=seed.device)
            return torch.native_dropout(ones, self.dropout, True)[1]

        kept = chance.seeded(draw, seed)
        return lambda x: torch.where(kept, x, 0)


class _Attention(torch.autograd.Function):
    """The mix is divided by its total afterwards, and stays in fp32 for the backward pass.

    So the largest weight is exactly 1 in bf16, and a peaked head keeps its gradient.
    """

    @staticmethod
    def forward(ctx: Any, how: Blockwise, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        dtype = values.dtype
        kept_for_later: list[Tensor] = []
        for block in how.blocks(queries, keys):
            own = queries[:, :, block[0]]
            if kept_for_later:  # Without this XLA is free to compute every block's scores first.
                own, kept_for_later[-1] = barrier([own, kept_for_later[-1]])
            scores = how.scores(own, keys[:, :, block[1]], block)
            top = scores.amax(dim=-1, keepdim=True)
            powers = (scores - top).exp()
            total = powers.sum(dim=-1, keepdim=True)
            seed = chance.new_seed(queries.device) if how.dropout else top.new_zeros(())
            weights = how.dropper(scores, dtype, seed)(powers).to(dtype)
            mix = wide_product("bhqk,bhkd->bhqd", weights, values[:, :, block[1]])
            kept_for_later += [seed, top, total, mix / (total * (1 - how.dropout))]
        ctx.how = how
        ctx.save_for_backward(queries, keys, values, *kept_for_later)
        return torch.cat(kept_for_later[3::4], dim=2).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        how, (queries, keys, values, *saved) = ctx.how, ctx.saved_tensors
        dtype, of_queries = values.dtype, []
        sums: list[Tensor] = []
        for number, block in enumerate(how.blocks(queries, keys)):
            seed, top, total, mix = saved[4 * number : 4 * number + 4]
            # Otherwise XLA would see the same work twice, and keep the first result after all.
            own, grad, seed, *sums = barrier(
                [queries[:, :, block[0]], upstream[:, :, block[0]], seed, *sums]
            )
            # XLA:CPU drops barriers too early. This changes only rows whose gradient is NaN anyway.
            own = torch.where(grad[..., :1].isnan(), 0, own)
            seen_keys, seen_values = keys[:, :, block[1]], values[:, :, block[1]]
            scores = how.scores(own, seen_keys, block)
            chances = (scores - top).exp() * total.reciprocal()
            drop, boost = how.dropper(scores, dtype, seed), 1 / (1 - how.dropout)
            of_chances = drop(wide_product("bhqd,bhkd->bhqk", grad, seen_values) * boost)
            expected = (grad.float() * mix).sum(dim=-1, keepdim=True)
            of_scores = (chances * (of_chances - expected) * how.scaling).to(dtype)
            of_queries.append(
                wide_product("bhqk,bhkd->bhqd", of_scores, seen_keys).to(queries.dtype)
            )
            # With the places last, neither product has to transpose a matrix of scores.
            parts = [
                wide_product("bhqd,bhqk->bhdk", own, of_scores),
                wide_product("bhqd,bhqk->bhdk", grad, drop(chances * boost).to(dtype)),
            ]
            earlier = (F.pad(x, (0, seen_keys.size(2) - x.size(3))) for x in sums)
            sums = [a + b for a, b in zip(parts, earlier, strict=True)] if sums else parts
        of_keys, of_values = (total.transpose(2, 3).to(dtype) for total in sums)
        return None, torch.cat(of_queries, dim=2), of_keys, of_values
