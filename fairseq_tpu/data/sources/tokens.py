"""Batches of tokens: translation, language models, and any task whose batches look like theirs."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset, MonolingualDataset, data_utils

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.ragged import Ragged
from fairseq_tpu.data.batching.shapes import Shape, round_up
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.any_batch import AnySource
from fairseq_tpu.data.sources.bulk import BulkReader, Examples, examples_of, pair_reader, stack
from fairseq_tpu.data.sources.source import Arrays, Sample, Source, Stacked
from fairseq_tpu.user_code.foreign import is_foreign

_CHECKED = 4
"""How many examples go both ways before the bulk reader is trusted."""


def _tensors(sample: Sample) -> dict[str, Any]:
    return {**sample["net_input"], "target": sample.get("target")}


class TokenSource(AnySource):
    packable = True
    alike = whole_samples = False

    def __init__(self, dataset: Any, dictionary: Any) -> None:
        super().__init__(dataset)
        self.pad_index, self._eos = dictionary.pad(), dictionary.eos()
        sample = dataset.collater([dataset[0]])
        self._has_lengths = "src_lengths" in sample["net_input"]
        inputs, shape = sample["net_input"], getattr(sample.get("target"), "shape", None)
        self._aligned: list[tuple[str, ...]] = [("src_tokens", "target")]
        """Per field, the tensors whose columns go together. The first shows where padding is."""
        if "prev_output_tokens" in inputs and shape == inputs["prev_output_tokens"].shape:
            self._aligned = [("src_tokens",), ("target", "prev_output_tokens")]
        elif shape != inputs["src_tokens"].shape:  # A label for each row, say.
            self._aligned, self.packable = [("src_tokens",)], False
        self.fields = len(self._aligned)
        names = {"src_lengths", *(name for names in self._aligned for name in names)}
        self._shared = {f"['net_input']['{name}']": name for name in names - {"target"}}
        self._shared |= {"['target']": "target"} if "target" in names else {}
        self._has_further_inputs = bool(inputs.keys() - names)
        self._bulk_agrees: bool | None = None

    def has_other_fields(self) -> bool:
        """Whether a tensor of its batches runs over a length that is not one of its tokens'."""
        widths, sizes = self._tried_widths.T, dict(self._trials.axes())
        return any(np.ptp(sizes[axis] - widths, axis=1).all() for axis in self._axes)

    def variants(self) -> list[int]:
        return super().variants() if self._needs_padder else []

    @property
    def _needs_padder(self) -> bool:
        return self.whole_samples or self._has_further_inputs

    def _lengths_from_sizes(self) -> np.ndarray:
        data = self.dataset
        if isinstance(data, LanguagePairDataset):
            bos, eos = int(data.append_bos), int(data.append_eos_to_target)
            lengths = np.empty((len(data), 2), np.int32)
            lengths[:, 0], lengths[:, 1] = data.src_sizes + bos, data.tgt_sizes + (bos + eos)
            return lengths
        if isinstance(data, MonolingualDataset):
            return data.sizes.astype(np.int32)[:, None] + int(data.add_bos_token)
        sizes = self._dataset_sizes
        if sizes.shape[1] == self.fields:
            return sizes
        return sizes.max(axis=1, keepdims=True).repeat(self.fields, axis=1)

    def lengths(self, max_positions: Any) -> np.ndarray:
        self._dataset_sizes = lengths = self._lengths_from_sizes()
        examples, multiple = self._trials.examples, self._pad_to_multiple()
        room = -(-lengths[examples] // multiple) * multiple
        holds = (self._tried_widths[: len(examples)] <= room).all()
        return lengths if holds else super().lengths(max_positions)

    def ceilings(self, max_positions: Any) -> tuple[int, ...] | None:
        """fairseq pads to `--required-seq-len-multiple` even beyond the model's positions."""
        ceilings, multiple = Source.ceilings(self, max_positions), self._pad_to_multiple()
        return ceilings and tuple(round_up(ceiling, multiple) for ceiling in ceilings)

    def _pad_to_multiple(self) -> int:
        data = self.dataset
        while not hasattr(data, "pad_to_multiple") and hasattr(data, "dataset"):
            data = data.dataset
        return getattr(data, "pad_to_multiple", 1)

    def width_multiple(self) -> int | None:
        return self._pad_to_multiple()

    def items(self, batch: Batch) -> list[dict[str, Any]]:
        return [self.dataset[index] for index in batch.examples.tolist()]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        with data_utils.numpy_seed(*seed, 0):
            return self.join(self.items(batch), batch)

    def join(self, items: list[dict[str, Any]], batch: Batch) -> Sample:
        if batch.rows is None:
            return self.dataset.collater(items)
        # Collaters sort by length, and the ids show how. They repeat where examples are resampled.
        ids = np.array([int(item.get("id", 0)) for item in items])
        names = ids if len(np.unique(ids)) == len(ids) else np.arange(len(ids))
        sample = self.dataset.collater(
            [{**x, "id": n} for n, x in zip(names.tolist(), items, strict=True)]
        )
        order = np.argsort(sample["id"].numpy())[np.argsort(np.argsort(names))]
        sample["id"][order] = sample["id"].new_tensor(ids)
        return {**sample, "packing_order": order}

    def widths(self, sample: Sample) -> tuple[int, ...]:
        return tuple(_tensors(sample)[names[0]].size(1) for names in self._aligned)

    def _field(self, sample: Sample | None, batch: Batch, field: int) -> Arrays:
        names = self._aligned[field]
        if sample is None:
            return {name: np.zeros((0, 0), np.int64) for name in names}
        tensors = _tensors(sample)
        order = sample.get("packing_order", slice(len(batch.examples)))
        return {name: tensors[name].numpy().astype(np.int64)[order] for name in names}

    def _packed(self, fields: list[Arrays], batch: Batch, shape: Shape) -> Arrays:
        ragged = []
        for tokens in fields:
            real = next(iter(tokens.values())) != self.pad_index
            ragged.append({name: Ragged(x[real], real.sum(axis=1)) for name, x in tokens.items()})
        examples = Examples(ragged, np.zeros(len(batch)))
        if (stacked := stack(examples, [batch], shape, self.pad_index, self._eos)) is None:
            raise self._too_long(
                max(x.shape[1] for y in fields for x in y.values()), max(shape.lengths)
            )
        return {name: x[0].astype(np.int64) for name, x in stacked.arrays.items()}

    def _padded(self, fields: list[Arrays], shape: Shape) -> Arrays:
        arrays = {}
        for tokens, length in zip(fields, shape.lengths, strict=True):
            real = next(iter(tokens.values())) != self.pad_index
            if real[:, length:].any():
                raise self._too_long(real.shape[1], length)
            for name, values in tokens.items():
                arrays[name] = pad_to(values[:, :length], (shape.rows, length), self.pad_index)
                if name != "target":  # In stock code, attention over a row without a token is NaN.
                    arrays[name][len(values) :, 0] = self._eos
        return arrays | {"src_lengths": (arrays["src_tokens"] != self.pad_index).sum(axis=1)}

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        arrays = self._whole_sample(sample, batch, shape) if self._needs_padder else {}
        fields = [self._field(sample, batch, field) for field in range(self.fields)]
        packed = batch.rows is not None
        arrays |= self._packed(fields, batch, shape) if packed else self._padded(fields, shape)
        if not self._has_lengths:
            del arrays["src_lengths"]
        return [arrays]

    def bulk_reader(self) -> BulkReader | None:
        """Not inherited, since a subclass may make other batches."""
        return pair_reader(self.dataset)

    @functools.cached_property
    def _bulk(self) -> BulkReader | None:
        vouched = "bulk_reader" in vars(type(self))
        return self.bulk_reader() if vouched and not self._needs_padder else None

    def _stack(self, batches: Sequence[Batch], shape: Shape) -> Stacked | None:
        examples = self._bulk and self._bulk(batches, shape)
        return stack(examples, batches, shape, self.pad_index, self._eos) if examples else None

    def _agrees_on(self, batch: Batch, shape: Shape) -> bool:
        """A user's code may have changed a class of fairseq's in place."""
        sample = self.collate(batch, shape, (0,))
        shape = Shape(len(batch.examples), tuple(map(max, shape.lengths, self.widths(sample))))
        (expected,) = TokenSource.pad(self, sample, batch, shape)
        found = self._stack([batch], shape)
        return (
            found is not None
            and found.arrays.keys() == expected.keys()
            and found.counts["ntokens"][0] == sample["ntokens"]
            and all(np.array_equal(found.arrays[name][0], x) for name, x in expected.items())
        )

    def pad_in_bulk(self, batches: Sequence[Batch], shape: Shape) -> Stacked | None:
        if self._bulk and self._bulk_agrees is None:
            self._bulk_agrees = self._agrees_on(Batch(examples_of(batches)[:_CHECKED], None), shape)
        return self._stack(batches, shape) if self._bulk_agrees else None

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        tensors = _tensors(sample)
        rows = len(batch.examples) if batch.rows is None else int(batch.rows[-1]) + 1
        return {
            "ntokens": int(sample["ntokens"]),
            "nsentences": len(tensors["src_tokens"]),
            "real_slots": sum(
                np.count_nonzero(tensors[names[0]].numpy() != self.pad_index)
                for names in self._aligned
            ),
            "truncated": sample.get("truncated", 0),
            "used_slots": rows * sum(shape.lengths),
        }


def _holds_tokens(dataset: Any) -> bool:
    # Nothing obliges a data set to give an example before it has been batched.
    with contextlib.suppress(AssertionError, AttributeError, LookupError, RuntimeError, TypeError):
        sample = dataset.collater([dataset[0]])
        tokens = sample["net_input"]["src_tokens"]
        return "ntokens" in sample and tokens.dim() == 2 and not tokens.is_floating_point()
    return False


def token_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    """Or the general one, for batches that hold more, or something else."""
    if getattr(dataset, "supports_prefetch", False):
        dataset.prefetch(range(len(dataset)))
    with data_utils.numpy_seed(0):  # Looking at an example must not move stock's draws.
        if _holds_tokens(dataset) and task.target_dictionary is not None:
            source = TokenSource(dataset, task.target_dictionary)
            if not (is_foreign(type(task)) and source.has_other_fields()):
                return source
    return AnySource(dataset)
