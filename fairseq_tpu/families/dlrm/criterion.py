"""`--criterion dlrm`: a loss in its own units, accuracy, and in validation the AUC."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.model import described
from fairseq_tpu.modules.static_model import StaticModel

LOSSES: Any = ChoiceEnum(["mse", "bce", "wbce"])
_BINS, _WIDEST_LOGIT = 8192, 16


@dataclass
class DlrmCriterionConfig(FairseqDataclass):
    loss_function: LOSSES = described("mse", "wbce is bce with --loss-weights")
    loss_weights: str = described("1.0-1.0", "the weights of the classes 0 and 1")
    loss_threshold: float = described(0.0, "keep each probability this far from 0 and 1")


def score_histogram(logits: Tensor, target: Tensor) -> np.ndarray:
    """[class, bin]. Unlike an AUC, histograms add up over batches and hosts."""
    scores = logits.float().nan_to_num().cpu().numpy()
    places = (scores + _WIDEST_LOGIT) * (_BINS / 2 / _WIDEST_LOGIT)
    bins = places.clip(0, _BINS - 1).astype(np.int64) + _BINS * (target.cpu().numpy() > 0.5)
    return np.bincount(bins, minlength=2 * _BINS).reshape(2, _BINS)


def area_under_curve(histogram: np.ndarray) -> float:
    misses, clicks = histogram.astype(float)
    pairs = misses.sum() * clicks.sum()
    return float(clicks @ (misses.cumsum() - misses / 2) / pairs) if pairs else math.nan


def _ms_per_update(meters: Any) -> float:
    rate = meters["ups"].avg if "ups" in meters else 0
    return round(1000 / rate, 2) if rate else 0


@register_criterion("dlrm", dataclass=DlrmCriterionConfig)
class DlrmCriterion(FairseqCriterion):
    def __init__(self, cfg: DlrmCriterionConfig, task: Any) -> None:
        super().__init__(task)
        self.kind, threshold = str(cfg.loss_function), cfg.loss_threshold
        if not 0 <= threshold < 0.5:
            raise UsageError(f"--loss-threshold is {threshold}; it must be from 0 to below 0.5")
        self.widest = math.log((1 - threshold) / threshold) if threshold else None
        try:
            miss, click = map(float, cfg.loss_weights.split("-"))
        except ValueError:
            raise UsageError(
                f"--loss-weights is {cfg.loss_weights}; write two, as in 1.0-3.5"
            ) from None
        if self.kind != "wbce" and (miss, click) != (1, 1):
            raise UsageError("--loss-weights needs --loss-function wbce")
        self.weights = miss, click

    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.widest is not None:
            logits = logits.clamp(-self.widest, self.widest)
        if self.kind == "mse":
            return (logits.sigmoid() - target) ** 2
        return (F.softplus(logits) - logits * target) * torch.where(target < 1, *self.weights)

    def forward(
        self, model: Any, sample: Any, reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        logits, target = model(**sample["net_input"]).float(), sample["target"].float()
        loss, rows = self.losses(logits, target).sum(), len(target)
        logged = {"loss": loss.detach(), "correct": ((logits > 0) == target).sum()}
        if not model.training:
            logged["_scores"] = score_histogram(logits, target)
        return loss, rows, {**logged, "sample_size": rows, "ntokens": rows, "nsentences": rows}

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        loss, rows, correct = (
            float(sum(log.get(key, 0) for log in logging_outputs))
            for key in ("loss", "sample_size", "correct")
        )
        metrics.log_scalar("loss", loss / rows, rows, round=6)
        metrics.log_scalar("accuracy", 100 * correct / rows, rows, round=3)
        if histograms := [log["_scores"] for log in logging_outputs if "_scores" in log]:
            metrics.log_scalar("_scores", sum(histograms))
            metrics.log_derived(
                "auc", lambda meters: round(area_under_curve(meters["_scores"].sum), 5)
            )
        else:
            metrics.log_derived("ms_per_update", _ms_per_update)


class Dlrm(Objective):
    statistics = (*Objective.statistics, "correct")
    details = ("logits",)

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = model.root(batch["dense"], batch["indices"], batch["bag_sizes"]).float()
        target, real = batch["target"], batch["bag_sizes"][:, 0] > 0
        return {
            "loss": (self.criterion.losses(logits, target) * real).sum(),
            "correct": (((logits > 0).float() == target) & real).sum(),
            "sample_size": batch["nsentences"],
            "logits": logits,
        }

    def host_statistics(self, sample: Any, details: Sequence[Tensor]) -> dict[str, Any]:
        return {"_scores": score_histogram(details[0][: len(sample["target"])], sample["target"])}
