"""`--no-repeat-ngram-size`."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.generation.choosing import places

logger = logging.getLogger(__name__)


def without_repeats(scores: Tensor, words: Tensor, step: Tensor | int, ngram: int) -> Tensor:
    """`scores` is [row, word]. `words` is [row, step], and starts with the decoder's first."""
    rows, steps = words.shape
    columns = places(steps, words)
    repeats = ((columns > 0) & (columns <= step)).expand(rows, steps)
    for back in range(1, ngram):
        recent = torch.where(columns + (back - 1) == step, words, 0).sum(dim=-1, keepdim=True)
        repeats = repeats & (F.pad(words, (back, 0), value=-1)[:, :steps] == recent)
    where = (places(rows, words)[:, None].expand(rows, steps).long(), words.clamp(min=0).long())
    bans = torch.where(repeats, -math.inf, scores.new_zeros(()))
    return scores.index_put(where, bans, accumulate=True)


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
