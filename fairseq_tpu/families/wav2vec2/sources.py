"""Batches for wav2vec 2.0's pretraining, with their negatives."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from fairseq.models.wav2vec import Wav2Vec2Model

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape, round_up
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import Backbone, frames_of
from fairseq_tpu.families.speech.sources import ClipSource
from fairseq_tpu.families.wav2vec2.draws import Draws, seeded


class Wav2vec2(Backbone):
    stock_class = Wav2Vec2Model
    calls = ("forward", "get_extra_losses")

    def kept_frames(self, samples: Any) -> Any:
        frames = frames_of(self.model, samples)
        return frames - frames % self.model.crop_seq_to_multiple

    def pretraining_source(self, task: Any, dataset: Any, training: bool) -> Source:
        if self.model.mask_prob <= 0 or not self.model.cfg.require_same_masks:
            raise UsageError(
                "pretraining needs --mask-prob above 0 and require_same_masks, on a GPU too"
            )
        parity = getattr(task, "plugin_options", PluginConfig()).parity
        return PretrainingSource(dataset, self.model, host_gumbel=training and parity)


class PretrainingSource(ClipSource):
    def __init__(self, clips: Any, wav2vec: Any, host_gumbel: bool) -> None:
        super().__init__(clips, clips, Wav2vec2(wav2vec))
        self._wav2vec, self._host_gumbel = wav2vec, host_gumbel and wav2vec.quantizer is not None

    def for_probe(self) -> Source:
        return PretrainingSource(self.clips, self._wav2vec, host_gumbel=True)

    @contextlib.contextmanager
    def for_stock_model(self, sample: Sample) -> Iterator[Sample]:
        with (
            super().for_stock_model(sample) as plain,
            seeded(self._wav2vec, sample["seed"], gumbel_too=self._host_gumbel),
        ):
            yield plain

    def _most_masked(self, frames: int) -> int:
        model = self._wav2vec
        if str(model.mask_selection) != "static":
            return frames
        spans = max(2, int(model.mask_prob * frames / model.mask_length) + 1)
        return min(frames, round_up(spans * model.mask_length, 8))

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        model = self._wav2vec
        arrays, mask = self.audio(sample, shape)
        frames = arrays["masked_frames"].shape[1]
        room = self._most_masked(frames)
        rows, masked = len(mask), int(mask[:1].sum())
        everywhere = model.negatives_from_everywhere
        pool, pool_room = (mask.shape[1], frames) if everywhere else (masked, room)
        draws = Draws(model, sample["seed"] if sample else 0)
        masked_places = mask.nonzero()[1].reshape(rows, masked)
        arrays["masked_places"] = pad_to(masked_places, (shape.rows, room), 0)
        arrays["masked_counts"] = pad_to(np.full(rows, masked), (shape.rows,), 0)

        # How often each candidate was drawn, so that the device needs no gather, and no scatter.
        across = shape.rows if model.cross_sample_negatives else 1
        kind = np.uint8 if model.n_negatives + model.cross_sample_negatives < 256 else np.int32
        drawn = np.zeros((shape.rows, room, across, pool_room), kind)
        if rows:
            asking, chosen = draws.negatives(rows, masked, pool)
            places = (*np.divmod(asking, masked), chosen // pool % across, chosen % pool)
            np.add.at(drawn.reshape(-1), np.ravel_multi_index(places, drawn.shape), kind(1))
        arrays["negatives"] = drawn.reshape(shape.rows // across, across * room, across * pool_room)
        if model.codebook_negatives and model.quantizer is not None:
            codes = draws.codebook_negatives(rows, masked)
            arrays["codebook_negatives"] = pad_to(codes, (shape.rows, room, *codes.shape[2:]), 0)
        if self._host_gumbel:
            noise = draws.gumbel_noise(rows, pool)
            arrays["gumbel_noise"] = pad_to(noise, (shape.rows, pool_room, *noise.shape[2:]), 0)
        return [arrays]
