"""Read many items at once from fairseq's mapped files, through the wrappers that we know."""

from collections.abc import Callable
from typing import Any

import numpy as np
from fairseq import data
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.data.shorten_dataset import TruncateDataset

from fairseq_tpu.data.batching.ragged import Ragged, spread

Reader = Callable[[np.ndarray], Ragged]
"""From indices to what `dataset[index]` is for each."""


def is_plain(dataset: Any, kind: type) -> bool:
    """A subclass, or an object that was given a method of its own, may do anything."""
    return type(dataset) is kind and not any(
        callable(value) and hasattr(kind, name) for name, value in vars(dataset).items()
    )


def _from_file(file: Any, items: np.ndarray, offsets: Any, lengths: np.ndarray) -> Ragged:
    tokens = np.frombuffer(file._bin_buffer, file._index.dtype)
    found = Ragged.cut_from(
        tokens, file._index._pointers[items] // tokens.itemsize + offsets, lengths
    )
    return Ragged(found.values.astype(np.int32), found.lengths)


def _joined(dataset: Any) -> Reader | None:
    readers = [reader for part in dataset.datasets if (reader := reader_of(part))]
    if len(readers) < len(dataset.datasets):
        return None
    firsts = np.array([0, *dataset.cumulative_sizes])

    def read(indices: np.ndarray) -> Ragged:
        owners = firsts.searchsorted(indices, "right") - 1
        within = (indices - firsts[owners]) % np.array(dataset.real_sizes)[owners]
        parts = [readers[owner](within[owners == owner]) for owner in np.unique(owners)]
        joined = Ragged(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )
        back = np.argsort(np.argsort(owners, kind="stable"))
        return Ragged.cut_from(joined.values, joined.starts[back], joined.lengths[back])

    return read


def _blocks(dataset: Any, inner: Reader, indices: np.ndarray) -> Ragged:
    first, offsets, last = dataset.block_to_dataset_index[indices].astype(np.int64).T
    starts, ends = dataset.slice_indices[indices].astype(np.int64).T
    if is_plain(dataset.dataset, MMapIndexedDataset):  # A block may be a small part of its line.
        return _from_file(dataset.dataset, first, offsets, ends - starts)
    counts = last + 1 - first
    lines, after = inner(spread(first, counts)), counts.cumsum()
    begins = lines.starts[after - counts] + offsets
    return Ragged.cut_from(
        lines.values, begins, np.minimum(ends - starts, lines.ends[after - 1] - begins).clip(0)
    )


def reader_of(dataset: Any) -> Reader | None:
    if is_plain(dataset, MMapIndexedDataset):
        return lambda indices: _from_file(dataset, indices, 0, dataset.sizes[indices])
    if is_plain(dataset, data.ConcatDataset):
        return _joined(dataset)
    if not hasattr(dataset, "dataset") or (inner := reader_of(dataset.dataset)) is None:
        return None
    if is_plain(dataset, data.PrependTokenDataset) and dataset.token is not None:
        return lambda indices: inner(indices).prepended(dataset.token)
    if is_plain(dataset, data.AppendTokenDataset) and dataset.token is not None:
        return lambda indices: inner(indices).appended(dataset.token)
    if is_plain(dataset, data.StripTokenDataset):
        return lambda indices: inner(indices).stripped(dataset.id_to_strip)
    if is_plain(dataset, TruncateDataset):
        return lambda indices: inner(indices).truncated(dataset.truncation_length)
    if is_plain(dataset, data.TokenBlockDataset) and not dataset.include_targets:
        return lambda indices: _blocks(dataset, inner, indices)
    return None
