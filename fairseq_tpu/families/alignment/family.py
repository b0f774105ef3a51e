"""`--load-alignments`: a batch's list of links becomes a weight for each place of its attention."""

from typing import Any

import numpy as np
import torch
from fairseq.models.transformer_align import TransformerAlignModel
from fairseq.tasks.translation import TranslationTask
from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import LabelSmoothedCrossEntropy, net_input, scores_of
from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.data.sources.tokens import TokenSource, token_source
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.family import Family
from fairseq_tpu.modules.static_model import Allows, StaticModel


def _links(sample: Sample) -> np.ndarray:
    """[example, target, source]"""
    (examples, targets), sources = sample["target"].shape, sample["net_input"]["src_tokens"].size(1)
    weights = np.zeros((examples * targets, sources), np.float32)
    if "alignments" in sample:
        source, target = sample["alignments"].numpy().T
        np.add.at(weights, (target, source), sample["align_weights"].numpy())
    return weights.reshape(examples, targets, sources)


class AlignedSource(TokenSource):
    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        (arrays,) = super().pad(sample, batch, shape)
        sources, targets = shape.lengths
        links = np.zeros((shape.rows, targets, sources), np.float32)
        if sample is not None and batch.rows is None:
            links = pad_to(_links(sample)[:, :targets, :sources], links.shape, 0)
        elif sample is not None and batch.rows is not None:
            stock, sides = _links(sample), (sample["target"], sample["net_input"]["src_tokens"])
            for n, (line, row) in enumerate(zip(sample["packing_order"], batch.rows, strict=True)):
                real = (tokens[line].numpy() != self.pad_index for tokens in sides)
                places = (arrays[f"{side}_segments"][row] == n + 1 for side in ("target", "source"))
                links[row][np.ix_(*places)] = stock[line][np.ix_(*real)]
        return [{**arrays, "links": links}]


def _with_alignments(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    plain = token_source(task, dataset, model, training)
    if not getattr(task.cfg, "load_alignments", False):
        return plain
    links = getattr(dataset, "align_dataset", None)
    if links is not None and len(links) < len(dataset):
        raise UsageError(
            f"{getattr(links, '_path', 'the alignments')}.bin has {len(links)} lines for "
            f"{len(dataset)} sentence pairs; it needs one for each"
        )
    return AlignedSource(dataset, task.target_dictionary)


class WithAlignment(LabelSmoothedCrossEntropy):
    stock_is_static = False

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        self.statistics += ("alignment_loss",)
        task = criterion.task
        self._has_links = getattr(task.cfg or task.args, "load_alignments", False)

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        output = model.root(**net_input(batch))
        scores = self.of_words(model, batch, scores_of(model, output))
        if not self._has_links:
            return {**scores, "alignment_loss": torch.zeros_like(scores["loss"])}
        if "links" not in batch:
            raise UnsupportedError("--load-alignments works with --task translation alone")
        if (attention := output[1]["attn"][0]) is None:
            raise UsageError("--alignment-layer must be below --decoder-layers; it counts from 0")
        links = batch["links"]
        missed = -(links * torch.where(links > 0, attention.float(), 1.0).log()).sum()
        loss = scores["loss"] + self.criterion.alignment_lambda * missed
        return {**scores, "loss": loss, "alignment_loss": missed}

    def logging_outputs(self, sums: dict[str, float], batches: int) -> list[dict[str, Any]]:
        """fairseq logs the loss before it adds the alignments' part."""
        part = self.criterion.alignment_lambda * sums["alignment_loss"]
        return super().logging_outputs({**sums, "loss": sums["loss"] - part}, batches)


FAMILY = Family(
    "alignment",
    sources={TranslationTask: _with_alignments},
    objectives={"label_smoothed_cross_entropy_with_alignment": WithAlignment},
    modules={TransformerAlignModel: Allows.ALL},
)
