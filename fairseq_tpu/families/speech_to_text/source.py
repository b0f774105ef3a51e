"""Batches of feature frames with their text. fairseq's own transforms run on the host."""

import logging
from typing import Any

import numpy as np
from fairseq.data import ConcatDataset, ResamplingDataset, data_utils
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset
from fairseq.models.speech_to_text import BerardModel, ConvTransformerModel, XMTransformerModel
from fairseq.models.speech_to_text.s2t_transformer import Conv1dSubsampler

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import LengthHistogram, Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.any_batch import AnySource
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.families.speech.sources import one_seed, require_room, shapes_with_labels

logger = logging.getLogger(__name__)


def _parts(dataset: Any) -> list[tuple[Any, np.ndarray]]:
    """The data set of each manifest, and which of its examples this epoch has."""
    if isinstance(dataset, ConcatDataset):
        return [part for child in dataset.datasets for part in _parts(child)]
    if isinstance(dataset, ResamplingDataset):
        return [(dataset.dataset, dataset._cur_indices.array)]
    return [(dataset, np.arange(len(dataset)))]


def _frames(part: Any) -> Any:
    return getattr(part, "measured", part.n_frames)


class FeatureSource(Source):
    fields = 2
    alike = True

    def __init__(self, dataset: Any, dictionary: Any) -> None:
        super().__init__(dataset)
        self._pad, self._eos = dictionary.pad(), dictionary.eos()
        first = _parts(dataset)[0][0]
        self._marks = first.append_eos + first.cfg.prepend_tgt_lang_tag
        self._marks += 2 * first.cfg.prepend_bos_and_append_tgt_lang_tag
        """The tokens that a target has beyond its text's."""
        with data_utils.numpy_seed(0):
            self.width = tuple(first[int(np.argmax(_frames(first)))].source.shape[1:])

    def _all_lengths(self, part: Any) -> np.ndarray:
        return np.array([_frames(part), np.add(part.tgt_lens, self._marks)], np.int32).T

    def lengths(self, max_positions: Any) -> np.ndarray:
        return np.concatenate([self._all_lengths(x)[drawn] for x, drawn in _parts(self.dataset)])

    def ceilings(self, max_positions: Any) -> tuple[int, ...] | None:
        """fairseq holds only the text to --max-target-positions."""
        ceilings = super().ceilings(max_positions)
        return ceilings and (ceilings[0], ceilings[1] + self._marks)

    def histogram(self, lengths: np.ndarray, max_positions: Any) -> LengthHistogram:
        """Another epoch may resample other examples."""
        parts = _parts(self.dataset)
        lengths = np.concatenate([self._all_lengths(part) for part, _ in parts])
        weights = np.concatenate([np.full(len(x), len(drawn) / len(x)) for x, drawn in parts])
        stated = np.column_stack([np.concatenate([x.n_frames for x, _ in parts]), lengths[:, 1]])
        fit = (stated <= (self.ceilings(max_positions) or np.inf)).all(axis=1)
        return LengthHistogram.of(lengths[fit], weights[fit])

    def named_shapes(self, words: Any) -> tuple[Shape, ...]:
        longest = max(max(part.tgt_lens) for part, _ in _parts(self.dataset))
        return shapes_with_labels(words, longest + self._marks)

    def describe(self, example: int) -> str:
        place = example
        for part, drawn in _parts(self.dataset):
            if 0 <= place < len(drawn) and hasattr(part, "describe"):
                return part.describe(int(drawn[place]))
            place -= len(drawn)
        return super().describe(example)

    def usable(self, examples: np.ndarray) -> np.ndarray:
        empty = self.lengths(None)[examples, 0] == 0
        if empty.any():
            first = self.describe(int(examples[empty][0]))
            logger.warning("skipping %d clips without a frame, such as %s", empty.sum(), first)
        return examples[~empty]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        with data_utils.numpy_seed(one_seed(seed)):
            items = [self.dataset[index] for index in batch.examples.tolist()]
        for example, item in zip(batch.examples.tolist(), items, strict=True):
            if item.source.shape[1:] != self.width or not len(item.source):
                raise UsageError(
                    f"{self.describe(example)} has the shape {list(item.source.shape)}; it needs "
                    f"frames of {list(self.width)}, like the others"
                )
        longest = batch.examples[np.argmax([len(item.source) for item in items])]
        return {**self.dataset.collater(items), "longest": int(longest)}

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        rows, (room, words) = shape.rows, shape.lengths
        features = np.zeros((0, 0, *self.width), np.float32)
        target = before = np.zeros((0, 0), np.int64)
        frames = lengths = np.zeros(0, np.int64)
        if sample is not None:
            inputs = {name: x.numpy() for name, x in sample["net_input"].items()}
            features, frames = inputs["src_tokens"], inputs["src_lengths"]
            require_room(features.shape[1], room, self.describe(sample["longest"]), "frames")
            target, before = sample["target"].numpy(), inputs["prev_output_tokens"]
            lengths = sample["target_lengths"].numpy()
        before = pad_to(before, (rows, words), self._pad)
        before[len(target) :, 0] = self._eos  # Attention over nothing is NaN in stock code.
        arrays = {
            "src_tokens": pad_to(features, (rows, room, *self.width), 0),
            "src_lengths": pad_to(frames, (rows,), 0),
            "prev_output_tokens": before,
            "target": pad_to(target, (rows, words), self._pad),
            "target_lengths": pad_to(lengths, (rows,), 0),
        }
        return [arrays]

    def widths(self, sample: Sample) -> tuple[int, ...]:
        return sample["net_input"]["src_tokens"].size(1), sample["target"].size(1)

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        frames = sample["net_input"]["src_lengths"]
        return {
            "ntokens": sample["ntokens"],
            "nsentences": len(frames),
            "real_slots": int(frames.sum()) + sample["ntokens"],
            "used_slots": len(frames) * sum(shape.lengths),
        }


def feature_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    if type(model) in (BerardModel, ConvTransformerModel, XMTransformerModel):
        raise UnsupportedError(
            f"the encoder of {type(model).__name__} reads its clips' lengths on the host; "
            "s2t_transformer and s2t_conformer train"
        )
    if not all(isinstance(part, SpeechToTextDataset) for part, _ in _parts(dataset)):
        return AnySource(dataset)
    source = FeatureSource(dataset, task.target_dictionary)
    for subsampler in (module for module in model.modules() if type(module) is Conv1dSubsampler):
        if source.width != (wanted := (subsampler.conv_layers[0].in_channels,)):
            raise UsageError(
                f"{source.describe(0)} gives frames of {list(source.width)}, and the model takes "
                f"{list(wanted)}; see input_feat_per_channel and use_audio_input in --config-yaml"
            )
    return source
