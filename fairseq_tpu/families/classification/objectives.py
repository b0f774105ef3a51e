"""`sentence_prediction` and `sentence_ranking`."""

import logging
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.token_loss import token_loss
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import StaticModel

logger = logging.getLogger(__name__)

_PENALTIES = {"mha": "_get_adaptive_head_loss", "ffn": "_get_adaptive_ffn_loss"}


def _target_of(model: StaticModel, batch: dict[str, Tensor], logits: Tensor) -> Tensor:
    if "target" not in batch or len(batch["target"]) != len(logits):
        raise UnsupportedError("the criterion needs a task with a label for each example")
    return model.root.get_targets(batch, [logits])


def _choice(model: StaticModel, batch: dict[str, Tensor], logits: Tensor) -> dict[str, Tensor]:
    real = below(batch["nsentences"], len(logits))
    result = token_loss(logits, _target_of(model, batch, logits), real, 0.0, model)
    return {"loss": result.loss, "ncorrect": result.correct, "sample_size": batch["nsentences"]}


def _regression(model: StaticModel, batch: dict[str, Tensor], values: Tensor) -> dict[str, Tensor]:
    real = below(batch["nsentences"], len(values))
    errors = values.float() - _target_of(model, batch, values).reshape(values.shape)
    loss = (errors * errors * real[:, None]).sum()
    size = batch["nsentences"] * values.size(1)
    return {"loss": loss, "sample_size": size, "nsentences": size}


class SentencePrediction(Objective):
    stock_is_static = True

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        self._penalties = {
            f"{part}_reg_loss": method
            for part, method in _PENALTIES.items()
            if getattr(getattr(model, "args", None), f"{part}_reg_scale_factor", 0)
        }
        self.sums_rows = not self._penalties
        self.statistics += tuple(self._penalties)
        self.statistics += () if criterion.regression_target else ("ncorrect",)

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs, head = net_input(batch), self.criterion.classification_head_name
        logits, _ = model.root(**inputs, features_only=True, classification_head_name=head)
        score = _regression if self.criterion.regression_target else _choice
        scores = score(model, batch, logits)
        for name, method in self._penalties.items():
            scores[name] = getattr(model.root, method)() * batch["real"]
            scores["loss"] = scores["loss"] + scores[name]
        return scores


class SentenceRanking(Objective):
    statistics = (*Objective.statistics, "ncorrect")

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if criterion.prediction_h is not None:
            raise UnsupportedError(
                "--save-predictions reads each batch's answers on the host; drop the flag, and "
                "give it to fairseq-validate without --tpu"
            )
        if getattr(getattr(model, "args", None), "encoder_layerdrop", 0):
            logger.warning("--encoder-layerdrop drops the same layers for all options of a batch")

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        options = batch["options"]
        # One batch makes a smaller graph, but a model with state may count its calls.
        parts = options.unbind() if model.has_own_code else [options.flatten(end_dim=1)]
        head = self.criterion.ranking_head_name
        scores = []
        for tokens in parts:
            lengths = (tokens != self.criterion.padding_idx).sum(dim=1)
            inputs = {"src_tokens": tokens, "src_lengths": lengths}
            scores.append(model.root(**inputs, classification_head_name=head)[0])
        return _choice(model, batch, torch.cat(scores).reshape(options.shape[:2]).t())
