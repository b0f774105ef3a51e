"""`--task sentence_prediction` and `--task sentence_ranking`."""

from typing import Any

import torch
from fairseq.models.bart.model import BARTClassificationHead, BARTModel
from fairseq.models.roberta.model import RobertaClassificationHead
from fairseq.tasks.sentence_prediction import SentencePredictionTask
from fairseq.tasks.sentence_ranking import SentenceRankingTask
from torch import Tensor

from fairseq_tpu.families.classification import objectives, sources, tasks
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import Allows, StaticModel, override


def _classify(
    self: Any,
    src_tokens: Tensor,
    *args: Any,
    classification_head_name: str | None = None,
    **kwargs: Any,
) -> Any:
    if classification_head_name is None:
        return BARTModel.forward(self, src_tokens, *args, **kwargs)
    x, extra = BARTModel.forward(self, src_tokens, *args, **{**kwargs, "features_only": True})
    ends = (src_tokens == self.eos).int()
    last = ends * (ends.cumsum(dim=1, dtype=torch.int32) == ends.sum(dim=1, keepdim=True))
    sentence = (x * last[..., None].to(x.dtype)).sum(dim=1)
    return self.classification_heads[classification_head_name](sentence), extra


def find_last_end_by_mask(static: StaticModel) -> None:
    """BART's head reads a row's last `</s>`, which stock selects."""
    for model in static.each(BARTModel, exact=False):
        if model.classification_heads and type(model).forward is BARTModel.forward:
            override(model, "forward", _classify)


FAMILY = Family(
    "classification",
    tasks={
        "sentence_prediction": tasks.TpuSentencePredictionTask,
        "sentence_ranking": tasks.TpuSentenceRankingTask,
    },
    sources={
        SentencePredictionTask: sources.labelled_source,
        SentenceRankingTask: sources.OptionSource,
    },
    objectives={
        "sentence_prediction": objectives.SentencePrediction,
        "sentence_ranking": objectives.SentenceRanking,
    },
    passes={Stage.REWRITE: [find_last_end_by_mask]},
    modules=dict.fromkeys(
        (BARTClassificationHead, RobertaClassificationHead), Allows.ALL & ~Allows.PACKING
    ),
)
