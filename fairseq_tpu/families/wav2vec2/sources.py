"""Batches of audio. Each is cropped or padded as on a GPU, and only then padded up to its shape."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from fairseq.data import data_utils

from fairseq_tpu.batching.deal import Batch
from fairseq_tpu.batching.padding import pad_to
from fairseq_tpu.batching.shapes import Shape, parse_shapes, round_up
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.wav2vec2.draws import Draws, seeded
from fairseq_tpu.families.wav2vec2.encoder import extents, frames_of, kept_frames
from fairseq_tpu.tasks.source import Arrays, Sample, Source

logger = logging.getLogger(__name__)

_FEWEST_FRAMES = 3
"""Masking takes two spans, and a frame to spare."""


class _SpeechSource(Source):
    alike = True
    length_flags = "--max-sample-size"
    _host_gumbel = False

    def __init__(self, dataset: Any, clips: Any, wav2vec: Any, masked: bool) -> None:
        super().__init__(dataset)
        self._clips, self._wav2vec, self._masked = clips, wav2vec, masked

    def _samples(self) -> np.ndarray:
        return np.minimum(self._clips.sizes, self._clips.max_sample_size).astype(np.int32)

    def ceilings(self, max_positions: Any) -> tuple[int, ...]:
        return (self._clips.max_sample_size, sys.maxsize)[: self.fields]

    def describe(self, example: int) -> str:
        describe = getattr(self._clips, "describe", super().describe)
        return describe(example)

    def usable(self, examples: np.ndarray) -> np.ndarray:
        short = kept_frames(self._wav2vec, self._samples()[examples]) < _FEWEST_FRAMES
        if short.any():
            logger.warning(
                "skipping %d clips that are too short for the feature extractor, such as %s",
                short.sum(),
                self.describe(int(examples[short][0])),
            )
        return examples[~short]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        own = int(np.random.SeedSequence([part % 2**63 for part in seed]).generate_state(1)[0])
        with data_utils.numpy_seed(own):
            items = [self.dataset[index] for index in batch.examples.tolist()]
            sample = self.dataset.collater(items)
        # As in fairseq, what was decoded counts, and not what the manifest says.
        sizes = np.array([len(item["source"]) for item in items])
        if kept_frames(self._wav2vec, sizes.min()) < _FEWEST_FRAMES:
            raise UsageError(
                f"{self.describe(int(batch.examples[sizes.argmin()]))} has only {sizes.min()} "
                "samples, too few for the model; copy it again, or correct the manifest"
            )
        inputs = sample["net_input"]
        extent = inputs["source"].size(1)
        inputs["padding_counts"] = torch.from_numpy(
            kept_frames(self._wav2vec, extent) - self._frames(sizes, extent)
        )
        return {**sample, "seed": own, "sizes": torch.from_numpy(sizes)}

    @contextlib.contextmanager
    def for_stock_model(self, sample: Sample) -> Iterator[Sample]:
        inputs = {k: v for k, v in sample["net_input"].items() if k != "padding_counts"}
        with seeded(self._wav2vec, sample["seed"], gumbel_too=self._host_gumbel):
            yield {**sample, "net_input": inputs}

    def _frames(self, sizes: np.ndarray, extent: int) -> np.ndarray:
        own = frames_of(self._wav2vec, np.minimum(sizes, extent))
        return np.minimum(own, kept_frames(self._wav2vec, extent))

    def _fitted(self, sample: Sample, room: int) -> np.ndarray:
        """Only a clip that was not measured at the start can overflow its shape."""
        source = sample["net_input"]["source"].numpy()
        if source.shape[1] > room:
            logger.warning(
                "%s is longer than the manifest says, so its batch loses its last %d samples; "
                "correct the manifest",
                self.describe(int(sample["id"][sample["sizes"].argmax()])),
                source.shape[1] - room,
            )
        return source[:, :room]

    def _audio(self, sample: Sample | None, shape: Shape) -> tuple[Arrays, np.ndarray]:
        """What the encoder reads, and the mask over the stock batch's own frames."""
        model, rows = self._wav2vec, shape.rows
        room = frames_of(model, shape.lengths[0])
        source, frames = np.zeros((0, shape.lengths[0]), np.float32), np.zeros(0, np.int64)
        masks = np.zeros((0, 0), bool), np.zeros((0, 0), bool)
        if sample is not None:
            source, sizes = self._fitted(sample, shape.lengths[0]), sample["sizes"].numpy()
            extent = kept_frames(model, source.shape[1])
            frames = self._frames(sizes, source.shape[1])
            if self._masked:
                padded = bool(sizes.min() < source.shape[1])
                masks = Draws(model, sample["seed"]).masks(frames, extent, padded)
        arrays = {
            "source": pad_to(source, (rows, shape.lengths[0]), 0),
            **{name: np.array(n) for name, n in extents(model, source.shape[1]).items()},
            "padding_counts": room - pad_to(frames, (rows,), 0),
        }
        if self._masked:
            arrays["masked_frames"] = pad_to(masks[0], (rows, room), False)
            arrays["masked_channels"] = pad_to(masks[1], (rows, len(model.mask_emb)), False)
        return arrays, masks[0]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        rows, extent = sample["net_input"]["source"].shape
        return {
            "ntokens": sample.get("ntokens", 0),
            "nsentences": rows,
            "real_slots": int(sample["sizes"].clamp(max=min(extent, shape.lengths[0])).sum()),
            "used_slots": rows * shape.lengths[0],
        }


class PretrainingSource(_SpeechSource):
    def __init__(self, clips: Any, wav2vec: Any, host_gumbel: bool) -> None:
        super().__init__(clips, clips, wav2vec, masked=True)
        self._host_gumbel = host_gumbel and wav2vec.quantizer is not None

    def for_probe(self) -> Source:
        return PretrainingSource(self._clips, self._wav2vec, host_gumbel=True)

    def lengths(self, max_positions: Any) -> np.ndarray:
        return self._samples()[:, None]

    def _most_masked(self, frames: int) -> int:
        model = self._wav2vec
        if str(model.mask_selection) != "static":
            return frames
        spans = max(2, int(model.mask_prob * frames / model.mask_length) + 1)
        return min(frames, round_up(spans * model.mask_length, 8))

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        model = self._wav2vec
        arrays, mask = self._audio(sample, shape)
        frames = arrays["masked_frames"].shape[1]
        room = self._most_masked(frames)
        rows, masked = len(mask), int(mask[:1].sum())
        everywhere = model.negatives_from_everywhere
        pool, pool_room = (mask.shape[1], frames) if everywhere else (masked, room)
        draws = Draws(model, sample["seed"] if sample else 0)
        arrays["masked_places"] = pad_to(
            mask.nonzero()[1].reshape(rows, masked), (shape.rows, room), 0
        )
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


class LabelledSource(_SpeechSource):
    fields = 2

    def __init__(self, dataset: Any, wav2vec: Any, masked: bool) -> None:
        super().__init__(dataset, dataset.dataset, wav2vec, masked)
        self._letters = np.array(
            [len(dataset.get_label(i).split()) for i in range(len(dataset))], np.int32
        )

    def lengths(self, max_positions: Any) -> np.ndarray:
        return np.stack([self._samples(), self._letters], axis=1)

    def named_shapes(self, words: Any) -> tuple[Shape, ...]:
        """A shape that names one length leaves the labels' to the data."""
        letters = round_up(int(self._letters.max()) + 1, 8)
        return tuple(
            replace(shape, lengths=(shape.lengths[0], letters))
            if len(set(shape.lengths)) == 1
            else shape
            for shape in parse_shapes(words, 2)
        )

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        arrays, _ = self._audio(sample, shape)
        target = sample["target"].numpy() if sample else np.zeros((0, 0))
        lengths = sample["target_lengths"].numpy() if sample else np.zeros(0, np.int64)
        arrays["target"] = pad_to(target.astype(np.int64), (shape.rows, shape.lengths[1]), 0)
        arrays["target_lengths"] = pad_to(lengths, (shape.rows,), 0)
        return [arrays]
