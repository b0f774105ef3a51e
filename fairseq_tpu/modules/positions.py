"""Position embeddings from a table on the device. They restart with each packed example."""

import functools
from typing import Any

import torch.nn.functional as F
from fairseq.modules import LearnedPositionalEmbedding, SinusoidalPositionalEmbedding
from torch import Tensor

from fairseq_tpu.modules.multihead import sides_of
from fairseq_tpu.modules.static_model import StaticModel, override


def _embed(
    static: StaticModel,
    side: str,
    self: Any,
    input: Tensor,
    incremental_state: None = None,
    positions: None = None,
) -> Tensor:
    counted = static.sequences(side).positions(input != self.padding_idx)
    return F.embedding(counted + self.padding_idx, self.weight, self.padding_idx)


def make_positions_static(static: StaticModel) -> None:
    sinusoidal = static.each(SinusoidalPositionalEmbedding)
    for module in sinusoidal:
        rows = module.padding_idx + 1 + static.settings.longest
        table = module.get_embedding(rows, module.embedding_dim, module.padding_idx)
        del module._float_tensor
        module.register_buffer("weight", table)
    sides = sides_of(static)
    for module in sinusoidal + static.each(LearnedPositionalEmbedding):
        if module.padding_idx is not None:
            override(module, "forward", functools.partial(_embed, static, sides[module]))
