"""Batches with a label for each row: of one text, or of one for each option."""

from typing import Any

import numpy as np
from fairseq.data import BaseWrapperDataset
from fairseq.models.bart import BARTModel

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.data.sources.tokens import TokenSource, token_source
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.user_code.foreign import is_foreign


def _no_labels(dataset: Any, folder: str) -> np.ndarray:
    """The labels of a batch without rows."""
    labels = dataset.collater([dataset[0]]).get("target")
    if labels is None:
        raise UsageError(f"{folder}/label lacks the labels of a split that this command reads")
    return labels.numpy()[:0].astype(np.float32 if labels.is_floating_point() else np.int64)


def _padded_labels(sample: Sample | None, empty: np.ndarray, shape: Shape) -> np.ndarray:
    labels = empty if sample is None else sample["target"].numpy().astype(empty.dtype)
    return pad_to(labels, (shape.rows, *empty.shape[1:]), 0)


class _Unlabelled(BaseWrapperDataset):
    def collater(self, samples: list[Any]) -> Sample:
        return {**self.dataset.collater(samples), "target": None}


class _LineSource(Source):
    length_flags = "--max-positions and --shorten-method"

    def describe(self, example: int) -> str:
        return f"line {example + 1}"


class LabelledSource(_LineSource, TokenSource):
    def __init__(self, dataset: Any, dictionary: Any, folder: str) -> None:
        # Beside a text of its own size, a label would pass for a language model's target.
        super().__init__(_Unlabelled(dataset), dictionary)
        self.dataset, self._empty = dataset, _no_labels(dataset, folder)
        self.collater, self._shared["['target']"] = dataset.collater, "target"

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        labels = _padded_labels(sample, self._empty, shape)
        return [{**arrays, "target": labels} for arrays in super().pad(sample, batch, shape)]


def _check_for_bart(task: Any, dataset: Any) -> None:
    """Stock's BART fails on a batch whose rows differ in their ends, or mixes those rows up."""
    if "net_input.prev_output_tokens" not in dataset[0]:
        raise UsageError("BART needs --add-prev-output-tokens to classify")

    def ends(example: int) -> int:
        return int((dataset[example]["net_input.src_tokens"] == task.dictionary.eos()).sum())

    sizes = dataset.sizes[0]
    usual = max(1, ends(int(sizes.argmin())))
    for example in np.flatnonzero(sizes == task.max_positions()).tolist():
        if ends(example) < usual:
            raise UsageError(
                f"--shorten-method cuts the </s> off line {example + 1} of a split in "
                f"{task.cfg.data}, and BART classifies by that token; raise --max-positions, or "
                "drop --shorten-method to skip such examples"
            )


def labelled_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    plain = token_source(task, dataset, model, training)
    if type(model) is BARTModel:
        _check_for_bart(task, dataset)
    if is_foreign(type(task)) and (plain.packable or plain.alike):
        return plain  # It has a label for each token, or batches of another kind.
    return LabelledSource(dataset, task.dictionary, task.cfg.data)


class OptionSource(_LineSource):
    def __init__(self, task: Any, dataset: Any, model: Any, training: bool) -> None:
        super().__init__(dataset)
        if type(model) is BARTModel:
            raise UsageError("--task sentence_ranking gives BART's decoder no input; use RoBERTa")
        if getattr(dataset, "supports_prefetch", False):
            dataset.prefetch(range(len(dataset)))
        self._pad, self._eos = task.dictionary.pad(), task.dictionary.eos()
        self._names = [f"net_input{n + 1}" for n in range(task.args.num_classes)]
        self._empty = _no_labels(dataset, task.args.data)
        inputs = dataset.collater([dataset[0]])[self._names[0]]
        if further := inputs.keys() - {"src_tokens", "src_lengths"}:
            raise UnsupportedError(f"its options hold {min(further)}, which we cannot pad")

    def lengths(self, max_positions: Any) -> np.ndarray:
        return self.dataset.sizes[0].astype(np.int32)[:, None]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        return self.dataset.collater([self.dataset[n] for n in batch.examples.tolist()])

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        options = np.full((len(self._names), shape.rows, *shape.lengths), self._pad)
        options[:, :, 0] = self._eos
        if sample:
            for padded, name in zip(options, self._names, strict=True):
                tokens = sample[name]["src_tokens"].numpy()
                padded[: len(tokens), : tokens.shape[1]] = tokens
        return [{"options": options, "target": _padded_labels(sample, self._empty, shape)}]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        """A slot stands for that place of every option."""
        real = sum(int(sample[name]["src_lengths"].sum()) for name in self._names)
        return {
            "ntokens": int(sample["ntokens"]),
            "nsentences": len(batch.examples),
            "real_slots": real // len(self._names),
            "used_slots": len(batch.examples) * shape.lengths[0],
        }
