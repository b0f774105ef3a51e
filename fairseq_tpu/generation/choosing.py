"""Choose among a vocabulary's words: the best ones, or one by chance.

Both first choose blocks of words, so that only a few hundred numbers are ever sorted or added up.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.batching.shapes import TILE


def places(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def take(values: Tensor, chosen: Tensor) -> Tensor:
    """For each row, those entries of its second axis."""
    rows, size = values.shape[:2]
    flat = (chosen.int() + places(rows, values)[:, None] * size).flatten()
    return values.flatten(0, 1).index_select(0, flat).unflatten(0, chosen.shape)


def _in_blocks(values: Tensor, fill: float) -> Tensor:
    return F.pad(values, (0, -values.size(-1) % TILE), value=fill).unflatten(-1, (-1, TILE))


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # Once its values are sliced further, XLA no longer knows a top-k, and sorts everything.
    chosen = values.topk(min(count, values.size(1))).indices.int()
    return take(values, chosen), chosen


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of [sentence, hypothesis, word]: the best scores in order, their hypotheses and words."""
    blocks = _in_blocks(scores, -math.inf)
    beam, size = blocks.size(1), blocks.size(2) * TILE
    blocks = blocks.flatten(1, 2)
    _, chosen = _largest(blocks.amax(dim=-1), count)
    top, among = _largest(take(blocks, chosen).flatten(1), count)
    found = take((chosen[..., None] * TILE + places(TILE, scores)).flatten(1), among)
    # By comparison, since XLA divides integers as floats.
    parents = (found[..., None] >= (places(beam, scores) + 1) * size).sum(dim=-1).int()
    return top, parents, (found - parents * size).clamp(max=scores.size(-1) - 1)


def _landing(chances: Tensor, draws: Tensor) -> Tensor:
    """[row, 1]: where a uniform number falls among the chances, and never on one of zero."""
    reached = torch.where(chances > 0, chances.cumsum(dim=-1), -1.0)
    goal = draws[:, None] * reached.amax(dim=-1, keepdim=True)
    size = chances.size(-1)
    return torch.where(reached >= goal, places(size, chances), size - 1).amin(dim=-1, keepdim=True)


def _least_allowed(scores: Tensor, top_k: int, top_p: float) -> Tensor | float:
    if top_p > 0:
        ranked = scores.sort(dim=-1, descending=True).values
        chances = _in_blocks(ranked.exp(), 0.0)
        totals = chances.sum(dim=-1)
        before = (totals.cumsum(dim=-1) - totals)[..., None] + (chances.cumsum(dim=-1) - chances)
        needed = before.flatten(1)[:, : scores.size(1)] < top_p
        return torch.where(needed, ranked, math.inf).amin(dim=-1, keepdim=True)
    return best(scores[:, None], top_k)[0][:, -1:] if top_k > 0 else -math.inf


def draw(scores: Tensor, draws: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Of [row, word], with two uniform numbers for each row: a word's score, and that word."""
    allowed = scores >= _least_allowed(scores, top_k, top_p)
    # A forced word may be too unlikely for fp32.
    relative = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    chances = _in_blocks(torch.where(allowed, relative, 0.0), 0.0)
    block = _landing(chances.sum(dim=-1), draws[:, 0])
    words = block * TILE + _landing(take(chances, block)[:, 0], draws[:, 1])
    words = words.clamp(max=scores.size(-1) - 1)
    return take(scores, words)[:, 0], words[:, 0]
