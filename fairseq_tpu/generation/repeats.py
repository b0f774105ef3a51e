"""`--no-repeat-ngram-size`."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.data.batching.shapes import TILE
from fairseq_tpu.generation.choosing import fill, places

logger = logging.getLogger(__name__)


def without_repeats(scores: Tensor, words: Tensor, step: Tensor | int, ngram: int) -> Tensor:
    """`scores` is [..., word]. `words` is [..., step], and starts with the decoder's first."""
    size, steps = scores.size(-1), words.size(-1)
    columns = places(steps, words)
    repeats = (columns > 0) & (columns <= step)
    for back in range(1, ngram):
        recent = torch.where(columns + (back - 1) == step, words, 0).sum(dim=-1, keepdim=True)
        repeats = repeats & (F.pad(words, (back, 0), value=-1)[..., :steps] == recent)
    # A TPU scatters one number at a time. So a matmul joins each word's block and place in it.
    lanes = words & (TILE - 1)
    starts = places(-(-size // TILE), words)[:, None] * TILE
    in_block = repeats[..., None, :] & ((words - lanes)[..., None, :] == starts)
    in_lane = lanes[..., None] == places(TILE, words)
    hits = (in_block.float() @ in_lane.float()).flatten(-2)[..., :size]
    return fill(scores, hits.bool(), -math.inf)


@functools.cache
def announce() -> None:
    logger.warning(
        "--no-repeat-ngram-size blocks repeats here, as with fairseq's CUDA extension. Without "
        "that and without this plugin, fairseq 0.12.2 blocks none, so its output may differ."
    )


def blocking_on_the_host(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Stock's looks at the padding after the words: fairseq issue 5206."""

    @functools.wraps(stock)
    def mended(self: Any, tokens: Tensor, lprobs: Tensor, bsz: int, beam: int, step: int) -> Tensor:
        announce()
        return without_repeats(lprobs, tokens[:, : step + 1], step, self.no_repeat_ngram_size)

    return mended
