"""Attention for long rows: a block of queries at a time, and no score is kept for the gradient.

The backward pass computes each block's scores and dropout again. A block skips the keys that none
of its queries can see: those of the future, and in a packed row those of other examples.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.data.batching.shapes import TILE, round_up
from fairseq_tpu.xla.exact_dropout import Mask
from fairseq_tpu.xla.tracing import barrier

FEWEST_KEYS, FEWEST_SCORES = 256, 2**24
"""Below either, keeping the scores costs less than computing them twice."""
SCORES_AT_ONCE = 2**26
"""256 MiB in fp32."""
_CAUSAL_BLOCKS, _MOST_BLOCKS = 4, 8
"""Each block adds to the compile time."""

Block = tuple[slice, slice]
"""Some queries, and the keys that they may see."""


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
    """Masks the products of those queries with those keys."""
    causal: bool
    dropout: float
    reach: int | None = None
    """In a packed row: no query sees a key that is further from it."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _Attention.apply(self, queries, keys, values)

    def blocks(self, queries: Tensor, keys: Tensor) -> list[Block]:
        count, length = -(-_count_scores(queries, keys) // SCORES_AT_ONCE), keys.size(2)
        reach = round_up(self.reach or max(length, queries.size(2)), TILE)
        # A block and its two margins have to leave some of the row out.
        skipping = length // reach if length > 3 * reach else _CAUSAL_BLOCKS * self.causal
        size = round_up(-(-queries.size(2) // min(_MOST_BLOCKS, max(count, skipping))), TILE)
        after = 0 if self.causal else reach
        return [
            (
                slice(start, start + size),
                slice(max(0, start - reach), min(length, start + size + after)),
            )
            for start in range(0, queries.size(2), size)
        ]

    def scores(self, queries: Tensor, keys: Tensor, block: Block) -> Tensor:
        return self.mask(wide_product("bhqd,bhkd->bhqk", queries, keys), *block)

    def draw_mask(self, scores: Tensor) -> list[Tensor]:
        return [*Mask.draw(scores.size(-1), self.dropout, scores.device)] if self.dropout else []


def _chooser(mask: Sequence[Tensor], like: Tensor) -> Callable[[Tensor, Any], Tensor]:
    """Takes its first argument where dropout keeps a place, and its second elsewhere."""
    if not mask:
        return lambda kept, dropped: kept
    keeps = Mask(*mask).kept(like.shape)
    return lambda kept, dropped: torch.where(keeps, kept, dropped)


class _Attention(torch.autograd.Function):
    """The mix is divided by its total afterwards, and stays in fp32 for the backward pass.

    So the largest weight is exactly 1 in bf16, and a peaked head keeps its gradient. Each use of
    the powers computes them itself, which costs less than writing and reading them.
    """

    @staticmethod
    def forward(ctx: Any, how: Blockwise, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        dtype, ctx.how, ctx.masks = values.dtype, how, []
        saved: list[Tensor] = []
        for block in how.blocks(queries, keys):
            asking = queries[:, :, block[0]]
            if saved:  # Without this XLA is free to compute every block's scores first.
                asking, saved[-1] = barrier([asking, saved[-1]])
            scores = how.scores(asking, keys[:, :, block[1]], block)
            top = scores.amax(dim=-1, keepdim=True)
            total = (scores - top).exp().sum(dim=-1, keepdim=True) * (1 - how.dropout)
            ctx.masks.append(how.draw_mask(scores))
            # Not written as above, or XLA would keep the powers, and `top` in their size.
            minus_top, choose = -top, _chooser(ctx.masks[-1], scores)
            weights = choose(scores + minus_top, -math.inf).exp().to(dtype)
            mix = wide_product("bhqk,bhkd->bhqd", weights, values[:, :, block[1]])
            saved += [minus_top, total.log(), mix / total]
        ctx.save_for_backward(queries, keys, values, *saved)
        return torch.cat(saved[2::3], dim=2).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        how, (queries, keys, values, *saved) = ctx.how, ctx.saved_tensors
        dtype, of_queries = values.dtype, []
        sums: list[Tensor] = []
        for number, block in enumerate(how.blocks(queries, keys)):
            minus_top, log_total, mix = saved[3 * number : 3 * number + 3]
            # Otherwise XLA would see the same work twice, and keep the first result after all.
            asking, grad, *rest = barrier(
                [queries[:, :, block[0]], upstream[:, :, block[0]], *sums, *ctx.masks[number]]
            )
            sums, mask = rest[: len(sums)], rest[len(sums) :]
            # XLA:CPU drops barriers too early. This changes only rows whose gradient is NaN anyway.
            asking = torch.where(grad[..., :1].isnan(), 0, asking)
            seen_keys, seen_values = keys[:, :, block[1]], values[:, :, block[1]]
            scores = how.scores(asking, seen_keys, block)
            log_weights, choose = scores + minus_top - log_total, _chooser(mask, scores)
            mean = (grad.float() * mix).sum(dim=-1, keepdim=True) * (1 - how.dropout)
            of_weights = wide_product("bhqd,bhkd->bhqk", grad, seen_values)
            of_scores = (log_weights.exp() * choose(of_weights - mean, -mean)).to(dtype)
            of_queries.append(
                wide_product("bhqk,bhkd->bhqd", of_scores, seen_keys).to(queries.dtype)
            )
            # With the places last, neither product has to transpose a matrix of scores.
            parts = [
                wide_product("bhqd,bhqk->bhdk", asking, of_scores),
                wide_product(
                    "bhqd,bhqk->bhdk", grad, choose(log_weights, -math.inf).exp().to(dtype)
                ),
            ]
            parts = [F.pad(x, (block[1].start, 0)) for x in parts]
            earlier = (F.pad(x, (0, block[1].stop - x.size(3))) for x in sums)
            sums = [a + b for a, b in zip(parts, earlier, strict=True)] if sums else parts
        of_keys, of_values = (total.transpose(2, 3).to(dtype) for total in sums)
        return None, torch.cat(of_queries, dim=2), of_keys, of_values
