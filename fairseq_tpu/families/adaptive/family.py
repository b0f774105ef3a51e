"""Each band of the vocabulary is computed for every token, and a mask keeps the token's own."""

import functools
from typing import Any

import torch
from fairseq.modules import AdaptiveInput, AdaptiveSoftmax
from fairseq.modules.adaptive_softmax import TiedHeadModule, TiedLinear
from torch import Tensor, nn

from fairseq_tpu.criterions.bands import band_loss, softmax_of
from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UsageError
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import Allows, StaticModel, override


def _embed(self: Any, input: Tensor) -> Tensor:
    total: Any = 0
    for band, start, end in zip(self.embeddings, [0, *self.cutoff], self.cutoff, strict=False):
        inside = (input >= start) & (input < end)
        total = total + band((input - start) * inside).float() * inside[..., None]
    return total


def _tied_linear(static: StaticModel, self: Any, input: Tensor) -> Tensor:
    dtype, weight = static.settings.dtype, self.weight if self.transpose else self.weight.t()
    static.count_products(input.numel() * weight.size(1))
    return input.to(dtype) @ weight.to(dtype)


def _tied_head(self: Any, input: Tensor) -> Tensor:
    rows = input.flatten(end_dim=-2)
    return torch.cat([self.word_proj(rows), self.class_proj(rows)], dim=1)


def _log_probabilities(self: Any, input: Tensor, target: Tensor | None) -> Tensor:
    rows, words = input.flatten(end_dim=1), self.cutoff[0]
    head = self.head(rows).float().log_softmax(dim=1)
    tails = [
        tail(rows).float().log_softmax(dim=1) + head[:, words + n, None]
        for n, tail in enumerate(self.tail)
    ]
    return torch.cat([head[:, :words], *tails], dim=1).unflatten(0, input.shape[:2])


def compute_every_band(static: StaticModel) -> None:
    for kind, forward in ((AdaptiveInput, _embed), (TiedHeadModule, _tied_head)):
        for module in static.each(kind):
            del module._float_tensor
            override(module, "forward", forward)
    for module in static.each(TiedLinear):
        override(module, "forward", functools.partial(_tied_linear, static))
    for module in static.each(AdaptiveSoftmax):
        override(module, "get_log_prob", _log_probabilities)


class AdaptiveLoss(Objective):
    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if softmax_of(model) is None:
            raise UsageError("--criterion adaptive_loss needs --adaptive-softmax-cutoff")

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        features, target = model.root(**net_input(batch))[0], batch["target"]
        pad = self.criterion.padding_idx
        # In every band, fairseq takes the word with the pad's number for padding.
        loss, _ = band_loss(model, features, target, pad, skipped_in_tails=pad)
        size = batch["nsentences"] if self.criterion.sentence_avg else (target != pad).sum()
        return {"loss": loss, "sample_size": size, "ntokens": (target != pad).sum()}


FAMILY = Family(
    "adaptive",
    objectives={"adaptive_loss": AdaptiveLoss},
    passes={Stage.REWRITE: [compute_every_band]},
    modules=dict.fromkeys(
        (AdaptiveInput, AdaptiveSoftmax, TiedHeadModule, TiedLinear, nn.LogSoftmax), Allows.ALL
    ),
)
