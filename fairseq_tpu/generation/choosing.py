"""Choose among a vocabulary's words: the best ones, or a sampled one.

Both first choose blocks of words, so that only a few hundred numbers are ever sorted or added up.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.data.batching.shapes import TILE
from fairseq_tpu.xla.loop import repeat

_RANGE, _HALVINGS = 32, 24
"""Top-p looks so far below the best log-probability, and finds its bound to within 2e-6."""


def places(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def fill(values: Tensor, chosen: Tensor, number: float) -> Tensor:
    """`masked_fill` would take the number as f64, which a TPU emulates."""
    return torch.where(chosen, values.new_full((), number), values)


def take(values: Tensor, chosen: Tensor) -> Tensor:
    """For each row, those entries of its second axis."""
    rows, size = values.shape[:2]
    flat = (chosen.int() + places(rows, values)[:, None] * size).flatten()
    return values.flatten(0, 1).index_select(0, flat).unflatten(0, chosen.shape)


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    return F.pad(values, (0, -values.size(-1) % TILE), value=padding).unflatten(-1, (-1, TILE))


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # Once its values are sliced further, XLA no longer knows a top-k, and sorts everything.
    chosen = values.topk(min(count, values.size(1))).indices.int()
    return take(values, chosen), chosen


def _tops(blocks: Tensor) -> Tensor:
    """XLA:CPU stores whatever it reduces, so this leaves it a quarter to store."""
    return functools.reduce(torch.maximum, blocks.chunk(4, dim=-1)).amax(dim=-1)


def _quotient(numbers: Tensor, divisor: int, most: int) -> Tensor:
    """By comparison, since XLA divides integers as floats."""
    return (numbers[..., None] >= (places(most, numbers) + 1) * divisor).sum(dim=-1).int()


class Blocks:
    """Scores of [sentence, hypothesis, word]. The last block is apart, so only it is padded."""

    def __init__(self, scores: Tensor) -> None:
        self._scores, self._words = scores, scores.size(-1)
        scores = F.pad(scores, (0, max(0, TILE + 1 - self._words)), value=-math.inf)
        whole = (scores.size(-1) - 1) // TILE * TILE
        self._parts = [_in_blocks(x, -math.inf) for x in (scores[..., :whole], scores[..., whole:])]
        self.tops = torch.cat([_tops(x) for x in self._parts], -1)
        """[sentence, hypothesis, block]."""

    def log_total(self) -> Tensor:
        """What turns each hypothesis's logits into log-probabilities."""
        top = self.tops.amax(dim=-1)
        return (self._scores - top[..., None]).exp().sum(dim=-1).log() + top

    def at(self, parents: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """For [sentence, choice] of hypotheses and blocks: their scores, and their words."""
        whole, last = self._parts
        count = whole.size(2)
        inner = take(whole.flatten(1, 2), parents * count + blocks.clamp(max=count - 1))
        scores = torch.where(blocks[..., None] == count, take(last[:, :, 0], parents), inner)
        return scores, blocks[..., None] * TILE + places(TILE, blocks)

    def best(
        self, count: int, tops: Tensor, adjusted: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best scores in order, their hypotheses and their words.

        Scores count as `adjusted(scores, hypotheses, words)`, which sees the chosen blocks alone.
        `tops` are therefore each block's best after that.
        """
        _, beam, blocks = tops.shape
        _, chosen = _largest(tops.flatten(1), count)
        parents = _quotient(chosen, blocks, beam)
        scores, words = self.at(parents, chosen - parents * blocks)
        top, among = _largest(adjusted(scores, parents, words).flatten(1), count)
        parents = take(parents, _quotient(among, TILE, parents.size(1)))
        return top, parents, take(words.flatten(1), among).clamp(max=self._words - 1)


def _landing(probabilities: Tensor, draws: Tensor) -> Tensor:
    """[row, 1]: where a uniform number falls among the chances, and never on one of zero."""
    reached = fill(probabilities.cumsum(dim=-1), ~probabilities.bool(), -1)
    goal = draws[:, None] * reached.amax(dim=-1, keepdim=True)
    size = probabilities.size(-1)
    return torch.where(reached >= goal, places(size, probabilities), size - 1).amin(
        dim=-1, keepdim=True
    )


def bound_of_nucleus(scores: Tensor, top_p: float) -> Tensor:
    """The highest score such that the words which reach it have `top_p` together, by bisection."""

    def halve(state: tuple[Tensor, Tensor], scores: Tensor) -> tuple[Tensor, Tensor]:
        bound, width = state
        middle = bound + width
        total = fill(scores.exp(), scores < middle, 0).sum(dim=-1, keepdim=True)
        return torch.where(total >= total.new_full((), top_p), middle, bound), width / 2

    first = scores.amax(dim=-1, keepdim=True) - _RANGE, scores.new_full((1,), _RANGE / 2)
    least = scores.new_full((), _RANGE / 2**_HALVINGS)
    return repeat(lambda state: state[1] >= least, halve, first, scores)[0]


def _least_allowed(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    if top_p > 0:
        return bound_of_nucleus(scores, top_p)
    if top_k <= 0:
        return scores.new_full((), -math.inf)
    blocks = Blocks(scores[:, None])
    return blocks.best(top_k, blocks.tops, lambda scores, *unused: scores)[0][:, -1:]


def draw(scores: Tensor, draws: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Of [row, word], with two uniform numbers for each row: a word's score, and that word."""
    allowed = scores >= _least_allowed(scores, top_k, top_p)
    # A forced word may be too unlikely for fp32.
    relative = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    probabilities = _in_blocks(fill(relative, ~allowed, 0), 0.0)
    block = _landing(probabilities.sum(dim=-1), draws[:, 0])
    words = block * TILE + _landing(take(probabilities, block)[:, 0], draws[:, 1])
    words = words.clamp(max=scores.size(-1) - 1)
    return take(scores, words)[:, 0], words[:, 0]
