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

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape, parse_shapes, round_up
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import Backbone, Frames, frames_of

logger = logging.getLogger(__name__)

FEWEST_FRAMES = 3
"""Masking takes two spans, and a frame to spare."""


def one_seed(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence([part % 2**63 for part in seed]).generate_state(1)[0])


def shapes_with_labels(words: Any, longest_label: int) -> tuple[Shape, ...]:
    """A shape that names one length leaves the labels' to the data."""
    letters = round_up(longest_label + 1, 8)
    shapes = list(parse_shapes(words, 2))
    for place, shape in enumerate(shapes):
        if len(set(shape.lengths)) == 1:
            shapes[place] = replace(shape, lengths=(shape.lengths[0], letters))
    return tuple(shapes)


def require_room(length: int, room: int, longest: str, unit: str) -> None:
    """Only a clip that was not measured at the start can overflow its shape."""
    if length > room:
        raise UsageError(
            f"{longest} has at least {length} {unit}, more than the manifest says and than its "
            "batch has room for; correct the manifest's lengths, and run the command again"
        )


class ClipSource(Source):
    alike = draws_masks = True
    length_flags = "--max-sample-size"

    def __init__(self, dataset: Any, clips: Any, backbone: Backbone, masked: bool = True) -> None:
        super().__init__(dataset)
        self.clips, self.backbone, self._masked = clips, backbone, masked
        self.crops = not getattr(clips, "pad_audio", getattr(clips, "pad", True))

    def _samples(self) -> np.ndarray:
        sizes = getattr(self.clips, "measured", self.clips.sizes)
        return np.minimum(sizes, self.clips.max_sample_size).astype(np.int32)

    def lengths(self, max_positions: Any) -> np.ndarray:
        return self._samples()[:, None]

    def ceilings(self, max_positions: Any) -> tuple[int, ...]:
        return (self.clips.max_sample_size, sys.maxsize)[: self.fields]

    def describe(self, example: int) -> str:
        describe = getattr(self.clips, "describe", super().describe)
        return describe(example)

    def usable(self, examples: np.ndarray) -> np.ndarray:
        short = self.backbone.kept_frames(self._samples()[examples]) < FEWEST_FRAMES
        if short.any():
            logger.warning(
                "skipping %d clips that are too short for the feature extractor, such as %s",
                short.sum(),
                self.describe(int(examples[short][0])),
            )
        return examples[~short]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        batch_seed = one_seed(seed)
        with data_utils.numpy_seed(batch_seed):
            items = [self.dataset[index] for index in batch.examples.tolist()]
            sample = self.dataset.collater(items)
        # As in fairseq, what was decoded counts, and not what the manifest says.
        sizes = np.array([len(item["source"]) for item in items])
        if self.backbone.kept_frames(sizes.min()) < FEWEST_FRAMES:
            raise UsageError(
                f"{self.describe(int(batch.examples[sizes.argmin()]))} has only {sizes.min()} "
                "samples, too few for the model; copy it again, or correct the manifest"
            )
        sample |= {"seed": batch_seed, "sizes": torch.from_numpy(sizes)}
        frames = self.frames(sample, sample["net_input"]["source"].size(1))
        sample["net_input"]["padding_counts"] = torch.from_numpy(frames.kept - frames.real)
        return sample

    @contextlib.contextmanager
    def for_stock_model(self, sample: Sample) -> Iterator[Sample]:
        inputs = {k: v for k, v in sample["net_input"].items() if k != "padding_counts"}
        with self.backbone.seeded(sample["seed"]):
            yield {**sample, "net_input": inputs}

    def frames(self, sample: Sample, samples: int) -> Frames:
        return self.backbone.frames(sample["sizes"].numpy(), samples)

    def audio(self, sample: Sample | None, shape: Shape) -> tuple[Arrays, np.ndarray]:
        """What the encoder reads, and the mask over the stock batch's own frames."""
        backbone, rows, samples = self.backbone, shape.rows, self.backbone.aligned(shape.lengths[0])
        room, width = frames_of(backbone.model, samples), len(backbone.model.mask_emb)
        source, masks = np.zeros((0, samples), np.float32), (np.zeros((0, 0), bool),) * 2
        frames = Frames(room, room, np.zeros(0, np.int64), padded=False)
        if sample is not None:
            longest = self.describe(int(sample["id"][sample["sizes"].argmax()]))
            source = sample["net_input"]["source"].numpy()
            require_room(source.shape[1], shape.lengths[0], longest, "samples")
            frames = self.frames(sample, source.shape[1])
            if self._masked:
                masks = backbone.masks(frames, sample["seed"])
        arrays = {
            "source": pad_to(source, (rows, samples), 0),
            **{name: np.array(n) for name, n in backbone.extents(source.shape[1], frames).items()},
            "padding_counts": room - pad_to(frames.real, (rows,), 0),
        }
        if self._masked:
            arrays["masked_frames"] = pad_to(masks[0], (rows, room), False)
            arrays["masked_channels"] = pad_to(masks[1], (rows, width), False)
        return arrays, masks[0]

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        return [self.audio(sample, shape)[0]]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        rows, extent = sample["net_input"]["source"].shape
        return {
            "ntokens": sample.get("ntokens", 0),
            "nsentences": rows,
            "real_slots": int(sample["sizes"].clamp(max=extent).sum()),
            "used_slots": rows * shape.lengths[0],
        }


class LabelledSource(ClipSource):
    fields = 2

    def __init__(
        self, dataset: Any, clips: Any, backbone: Backbone, masked: bool, letters: list[int]
    ) -> None:
        super().__init__(dataset, clips, backbone, masked)
        self._letters = np.array(letters, np.int32)
        self.crops = False  # The labels are padded to the longest, even where the audio is cropped.

    def lengths(self, max_positions: Any) -> np.ndarray:
        return np.stack([self._samples(), self._letters], axis=1)

    def named_shapes(self, words: Any) -> tuple[Shape, ...]:
        return shapes_with_labels(words, int(self._letters.max()))

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        arrays, _ = self.audio(sample, shape)
        target = sample["target"].numpy() if sample else np.zeros((0, 0))
        lengths = sample["target_lengths"].numpy() if sample else np.zeros(0, np.int64)
        arrays["target"] = pad_to(target.astype(np.int64), (shape.rows, shape.lengths[1]), 0)
        arrays["target_lengths"] = pad_to(lengths, (shape.rows,), 0)
        return [arrays]
