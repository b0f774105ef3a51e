"""A family from outside the package: how long is a sentence's translation?"""

import numpy as np
import torch
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from fairseq_tpu import Allows, Family, Objective, Source, Stage, override, pad_to, register_family

PAD = 1


# The model, as it is written for a GPU.
@register_task("lengths", dataclass=TranslationConfig)
class LengthTask(TranslationTask):
    pass


@register_model("word_weights", dataclass=FairseqDataclass)
class WordWeights(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model = cls()
        model.words = torch.nn.Embedding(len(task.source_dictionary), 1)
        return model

    def forward(self, tokens):
        return torch.stack([self.words(row[row != PAD]).sum() for row in tokens])


@register_criterion("squared_error", dataclass=FairseqDataclass)
class SquaredError(FairseqCriterion):
    def __init__(self, cfg, task):
        super().__init__(task)

    def forward(self, model, sample, reduce=True):
        lengths = (sample["target"] != PAD).sum(dim=1)
        loss = (model(sample["net_input"]["src_tokens"]) - lengths).square().sum()
        return loss, len(lengths), {"loss": loss.item(), "sample_size": len(lengths)}

    @staticmethod
    def reduce_metrics(logged):
        loss, size = (sum(log.get(key, 0) for log in logged) for key in ("loss", "sample_size"))
        metrics.log_scalar("loss", loss / size, size)


# A source says how long each example is, and pads the stock batch to a shape.
class LengthSource(Source):
    def lengths(self, max_positions):
        return self.dataset.src_sizes.astype(np.int32)[:, None]

    def collate(self, batch, shape, seed):
        return self.dataset.collater([self.dataset[index] for index in batch.examples])

    def pad(self, sample, batch, shape):
        tokens, lengths = np.zeros((0, 0), np.int64), np.zeros(0, np.int64)
        if sample is not None:  # None asks for a batch of nothing but filler.
            tokens = sample["net_input"]["src_tokens"].numpy()
            lengths = (sample["target"] != PAD).sum(dim=1).numpy()
        tokens = pad_to(tokens, (shape.rows, *shape.lengths), PAD)
        return [{"tokens": tokens, "lengths": pad_to(lengths, (shape.rows,), 0)}]

    def count(self, sample, batch, shape):
        real, rows = int(sample["net_input"]["src_lengths"].sum()), len(batch.examples)
        return {"nsentences": rows, "real_slots": real, "used_slots": rows * shape.lengths[0]}


# An objective is the criterion on that batch. A filler row predicts 0, as its length is.
class LengthObjective(Objective):
    def __call__(self, model, batch):
        loss = (model.root(batch["tokens"]) - batch["lengths"]).square().sum()
        return {"loss": loss, "sample_size": batch["nsentences"]}


# A pass rewrites what has no static shape, in a copy of the model.
def multiply_by_the_mask(static):
    def forward(self, tokens):
        return (self.words(tokens)[..., 0] * (tokens != PAD)).sum(dim=1)

    for model in static.each(WordWeights):
        override(model, "forward", forward)


register_family(
    Family(
        "lengths",
        sources={LengthTask: lambda task, dataset, model, training: LengthSource(dataset)},
        objectives={("squared_error", WordWeights): LengthObjective},
        passes={Stage.REWRITE: [multiply_by_the_mask]},
        modules={WordWeights: Allows.REPLAY},
    )
)
