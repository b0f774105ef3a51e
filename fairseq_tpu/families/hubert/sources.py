"""Batches of clips with a unit for each frame, or with a transcript."""

from typing import Any

import numpy as np
import torch
from fairseq.models.hubert import HubertCtc, HubertModel

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.any_batch import AnySource
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import Backbone, Frames, frames_of, without_head
from fairseq_tpu.families.speech.sources import FEWEST_FRAMES, ClipSource, LabelledSource


def _in_chunks(sizes: np.ndarray, samples: int, frames: int) -> Frames:
    """HuBERT gives each frame an equal chunk of the samples, and one real sample makes it real."""
    real = np.minimum(-(-sizes // (samples // frames)), frames)
    return Frames(frames, frames, real, padded=True)


class Hubert(Backbone):
    stock_class = HubertModel

    def frames(self, sizes: np.ndarray, samples: int) -> Frames:
        return _in_chunks(sizes, samples, frames_of(self.model, samples))

    def span_options(self) -> dict[str, Any]:
        return {}


class UnitSource(ClipSource):
    def _units(self, sample: Sample, samples: int) -> np.ndarray:
        """[row, frame, kind of label]. The frames end where the labels do."""
        model = self.backbone.model
        features = torch.empty(0, 0, frames_of(model, samples))
        _, units = model.forward_targets(features, sample["target_list"])
        return torch.stack(units, dim=-1).numpy()

    def frames(self, sample: Sample, samples: int) -> Frames:
        frames = self._units(sample, samples).shape[1]
        if frames < FEWEST_FRAMES:
            examples = sample["id"].tolist()
            worst = min(examples, key=lambda n: min(map(len, self.dataset.get_labels(n))))
            raise UsageError(
                f"the labels of {self.describe(worst)} end too early for any of its frames to be "
                "masked; correct them, or --label-rate"
            )
        return _in_chunks(sample["sizes"].numpy(), samples, frames)

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        arrays, _ = self.audio(sample, shape)
        units = np.zeros((0, 0, self.dataset.num_labels), np.int32)
        if sample is not None:
            units = self._units(sample, min(sample["net_input"]["source"].size(1), *shape.lengths))
        arrays["units"] = pad_to(units, (*arrays["masked_frames"].shape, units.shape[2]), 0)
        return [arrays]


def hubert_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    if not Hubert.describes(without_head(model)):
        return AnySource(dataset)
    backbone = Hubert(without_head(model))
    if isinstance(model, HubertCtc):
        if not dataset.single_target:
            raise UsageError("hubert_ctc needs --single-target, on a GPU too")
        letters = [len(dataset.get_label(index, 0)) for index in range(len(dataset))]
        masked = training and model.w2v_encoder.apply_mask
        return LabelledSource(dataset, dataset, backbone, masked, letters)
    if dataset.single_target or model.mask_prob <= 0 or model.feat2tar_ratio <= 0:
        raise UsageError(
            "pretraining needs --label-rate and --mask-prob above 0, and no --single-target, on a "
            "GPU too"
        )
    return UnitSource(dataset, dataset, backbone)
