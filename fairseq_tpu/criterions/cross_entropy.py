"""`cross_entropy` and `label_smoothed_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.criterions.bands import band_loss, softmax_of
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.token_loss import token_loss
from fairseq_tpu.modules.sequences import Sequences
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection

_NET_INPUT = ("src_tokens", "src_lengths", "prev_output_tokens")


def net_input(batch: dict[str, Any]) -> dict[str, Any]:
    if "sample" in batch:
        return dict(batch["sample"]["net_input"])
    return {name: batch[name] for name in _NET_INPUT if name in batch}


def scores_of(model: StaticModel, output: Any) -> Tensor | Projection:
    if isinstance(output[0], Projection):
        return output[0]
    return model.root.get_normalized_probs(output, log_probs=True)


def word_scores(model: StaticModel, batch: dict[str, Tensor]) -> Tensor | Projection:
    return scores_of(model, model.root(**net_input(batch)))


class CrossEntropy(Objective):
    smoothing = 0.0
    ignored_prefix = 0
    stock_is_static = True

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.of_words(model, batch, word_scores(model, batch))

    def of_words(
        self, model: StaticModel, batch: dict[str, Tensor], scores: Tensor | Projection
    ) -> dict[str, Tensor]:
        target = batch["target"]
        counted = target != self.criterion.padding_idx
        if self.ignored_prefix:
            positions = Sequences(batch, "target").positions(torch.ones_like(counted))
            counted = counted & (positions > self.ignored_prefix)
        result = token_loss(scores, target, counted, self.smoothing, model)
        return {
            "loss": result.loss,
            "nll_loss": result.nll.sum(),
            "n_correct": result.correct,
            "total": counted.sum(),
            "token_nll": result.nll.view(target.shape),
            "sample_size": batch["nsentences" if self.criterion.sentence_avg else "ntokens"],
        }


class LabelSmoothedCrossEntropy(CrossEntropy):
    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        self.smoothing = self._eps = criterion.eps
        self.ignored_prefix = criterion.ignore_prefix_size
        self.statistics += ("nll_loss", "n_correct", "total")[
            : 3 if criterion.report_accuracy else 1
        ]

    def of_words(
        self, model: StaticModel, batch: dict[str, Tensor], scores: Tensor | Projection
    ) -> dict[str, Tensor]:
        if self.criterion.eps != self._eps:  # A task's hook has changed it.
            self.smoothing = self._eps = self.criterion.eps
        return super().of_words(model, batch, scores)


class TokenScores(CrossEntropy):
    details = ("token_nll",)

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if softmax_of(model.root) is None:
            return super().__call__(model, batch)
        features = model.root(**net_input(batch))[0]
        loss, nll = band_loss(model, features, batch["target"], self.criterion.padding_idx)
        return {"loss": loss, "token_nll": nll, "sample_size": batch["ntokens"]}
