"""The loss of an adaptive softmax, a band of the vocabulary at a time."""

from typing import Any

import torch
from fairseq.modules import AdaptiveSoftmax
from torch import Tensor

from fairseq_tpu.criterions.token_loss import token_loss
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection


def softmax_of(model: Any) -> Any:
    softmax = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
    return softmax if isinstance(softmax, AdaptiveSoftmax) else None


def band_loss(
    model: StaticModel, features: Tensor, target: Tensor, pad: int, skipped_in_tails: int = -1
) -> tuple[Tensor, Tensor]:
    """The sum, and each token's NLL. Word `skipped_in_tails` of a tail does not count there."""
    softmax = softmax_of(model.root)
    x, words = softmax.dropout_module(features.flatten(end_dim=-2)), target.flatten()
    in_head, parts = words, []
    for number, (narrow, dropout, table) in enumerate(softmax.tail):
        start, end = softmax.cutoff[number : number + 2]
        inside = (words >= start) & (words < end)
        in_head = torch.where(inside, softmax.cutoff[0] + number, in_head)
        in_band, scores = (words - start) * inside, Projection(dropout(narrow(x)), table.weight)
        parts.append(
            token_loss(scores, in_band, inside & (in_band != skipped_in_tails), 0.0, model)
        )
    head = token_loss(softmax.head(x), in_head, words != pad, 0.0, model)
    loss = sum((part.loss for part in parts), head.loss)
    return loss, sum((part.nll for part in parts), head.nll).view(target.shape)
