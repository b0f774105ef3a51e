"""All batches of a micro-step at once: what collating and padding each would give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.data import LanguagePairDataset

from fairseq_tpu.data.batching.ragged import Ragged, spread
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.mapped import is_plain, reader_of
from fairseq_tpu.data.sources.source import Arrays, Stacked
from fairseq_tpu.modules.sequences import SIDES


@dataclass(frozen=True)
class Examples:
    """Those of several batches, joined, and how the stock collater would arrange them."""

    fields: list[dict[str, Ragged]]
    """Per field, the tensors whose columns go together. The first shows where padding is."""
    ntokens: np.ndarray
    longest_first: np.ndarray | None = None
    """The lengths by which a batch is sorted."""
    left_padded: tuple[bool, ...] = (False, False)
    multiple: int = 1
    truncated: np.ndarray | None = None


BulkReader = Callable[[Sequence[Batch], Shape], Examples | None]
"""None leaves these batches to the stock code."""


def examples_of(batches: Sequence[Batch]) -> np.ndarray:
    return np.concatenate([batch.examples for batch in batches])


def pair_reader(pairs: Any) -> BulkReader | None:
    if not is_plain(pairs, LanguagePairDataset):
        return None
    edited = pairs.append_bos or pairs.append_eos_to_target or pairs.remove_eos_from_source
    sources, targets = reader_of(pairs.src), reader_of(pairs.tgt)
    if edited or not (sources and targets and pairs.input_feeding):
        return None

    def read(batches: Sequence[Batch], shape: Shape) -> Examples | None:
        indices, pad = examples_of(batches), pairs.src_dict.pad()
        source, target = sources(indices), targets(indices)
        if not target.lengths.all():
            return None
        return Examples(
            [
                {"src_tokens": source},
                {"target": target, "prev_output_tokens": target.shifted(pairs.eos)},
            ],
            target.count(target.values != pad),
            source.count(source.values != pad),
            (pairs.left_pad_source, pairs.left_pad_target),
            pairs.pad_to_multiple,
        )

    return read


class _Stacker:
    def __init__(self, examples: Examples, batches: Sequence[Batch], shape: Shape) -> None:
        self._examples, self._shape = examples, shape
        self.sizes = np.array([len(batch.examples) for batch in batches])
        self._owners = np.repeat(np.arange(len(batches)), self.sizes)
        self._numbers = spread(np.zeros_like(self.sizes), self.sizes)
        self.packed = batches[0].rows is not None
        if self.packed:
            rows = np.concatenate([batch.rows for batch in batches if batch.rows is not None])
        elif examples.longest_first is not None:
            # torch's sort, for its way with ties.
            keys = torch.from_numpy(examples.longest_first).split(self.sizes.tolist())
            rows = np.concatenate([key.sort(descending=True)[1].numpy().argsort() for key in keys])
        else:
            rows = self._numbers
        self.used_rows = self.most(rows + 1)
        self._rows = self._owners * shape.rows + rows

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners, values, len(self.sizes))

    def most(self, values: np.ndarray) -> np.ndarray:
        found = np.zeros(len(self.sizes), np.int64)
        np.maximum.at(found, self._owners, values)
        return found

    def _scatter(self, field: int, places: np.ndarray, values: Any, fill: int) -> np.ndarray:
        size = (len(self.sizes), self._shape.rows, self._shape.lengths[field])
        stacked = np.full(size, fill, np.int32)
        stacked.reshape(-1)[places] = values
        return stacked

    def padded(self, field: int, widths: np.ndarray, pad: int, eos: int) -> Arrays | None:
        tensors, length = self._examples.fields[field], self._shape.lengths[field]
        if widths.max() > length:
            return None
        lengths, starts = next(iter(tensors.values())).lengths, self._rows * length
        if self._examples.left_padded[field]:
            starts += widths[self._owners] - lengths
        places, arrays = spread(starts, lengths), {}
        filler = np.arange(self._shape.rows) >= self.sizes[:, None]
        for name, tokens in tensors.items():
            arrays[name] = self._scatter(field, places, tokens.values, pad)
            if name != "target":
                arrays[name][filler, 0] = eos
        return arrays

    def in_rows(self, field: int, real: np.ndarray, lengths: np.ndarray, pad: int) -> Arrays | None:
        length, starts = self._shape.lengths[field], lengths.cumsum() - lengths
        columns = starts - starts[self._rows.searchsorted(self._rows)]
        if (columns + lengths).max(initial=0) > length:
            return None
        places = spread(self._rows * length + columns, lengths)
        kept = slice(None) if len(places) == len(real) else real
        arrays = {
            name: self._scatter(field, places, tokens.values[kept], pad)
            for name, tokens in self._examples.fields[field].items()
        }
        segments = np.repeat(self._numbers + 1, lengths)
        positions = spread(np.ones_like(lengths), lengths)
        arrays[f"{SIDES[field]}_segments"] = self._scatter(field, places, segments, 0)
        arrays[f"{SIDES[field]}_positions"] = self._scatter(field, places, positions, 0)
        return arrays


def stack(
    examples: Examples, batches: Sequence[Batch], shape: Shape, pad: int, eos: int
) -> Stacked | None:
    """None if an example is longer than its data set said."""
    stacker, arrays, widths = _Stacker(examples, batches, shape), {}, []
    real_slots = np.zeros(len(batches))
    for field, tensors in enumerate(examples.fields):
        tokens = next(iter(tensors.values()))
        real = tokens.values != pad
        lengths = tokens.count(real)
        real_slots += stacker.total(lengths)
        widths.append(-(-stacker.most(tokens.lengths) // examples.multiple) * examples.multiple)
        if stacker.packed:
            of_field = stacker.in_rows(field, real, lengths, pad)
        else:
            of_field = stacker.padded(field, widths[-1], pad, eos)
        if of_field is None:
            return None
        arrays.update(of_field)
    arrays["src_lengths"] = np.count_nonzero(arrays["src_tokens"] != pad, axis=2).astype(np.int32)
    counts = {
        "ntokens": stacker.total(examples.ntokens),
        "nsentences": stacker.sizes,
        "real_slots": real_slots,
        "used_slots": stacker.used_rows * sum(shape.lengths),
    }
    if examples.truncated is not None:
        counts["truncated"] = stacker.total(examples.truncated)
    return Stacked(arrays, counts, np.stack(widths, axis=1))
