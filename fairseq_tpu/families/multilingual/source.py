"""Batches of several language pairs, in shapes that hold whatever a later epoch may draw."""

from typing import Any

import numpy as np

from fairseq_tpu.data.batching.shapes import LengthHistogram, Shape, assign
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.errors import UsageError

_BITS = 32


class Pool:
    """Each pair of lengths in all the data, and how often an epoch is expected to draw it."""

    def __init__(self) -> None:
        self._keys = np.zeros(0, np.int64)
        self._repeats: np.ndarray = np.zeros(0)

    def add(self, sizes: np.ndarray, drawn: float) -> None:
        """An epoch draws `drawn` of the examples with these `sizes`."""
        source, target = sizes.astype(np.int64).T
        keys, counts = np.unique(source << _BITS | target, return_counts=True)
        self._keys, places = np.unique(np.append(self._keys, keys), return_inverse=True)
        self._repeats = np.bincount(places, np.append(self._repeats, counts * drawn / len(sizes)))

    def within(self, max_positions: Any) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.stack(np.divmod(self._keys, 2**_BITS), axis=1).astype(np.int32)
        usable = (lengths <= np.array(max_positions)).all(axis=1)
        return lengths[usable], self._repeats[usable]


class PairSource(TokenSource):
    def __init__(self, dataset: Any, dictionary: Any, pool: Pool | None) -> None:
        super().__init__(dataset, dictionary)
        self._pool = pool

    def lengths(self, max_positions: Any) -> np.ndarray:
        self._max_positions = max_positions
        return np.asarray(self.dataset.sizes, np.int32)

    def histogram(self, lengths: np.ndarray, max_positions: Any) -> LengthHistogram:
        if self._pool is None:
            return super().histogram(lengths, max_positions)
        return LengthHistogram.of(*self._pool.within(max_positions))

    def named_shapes(self, words: Any) -> tuple[Shape, ...]:
        shapes = super().named_shapes(words)
        if self._pool is not None:
            lengths, _ = self._pool.within(self._max_positions)
            if len(homeless := lengths[assign(lengths, shapes) < 0]):
                raise UsageError(
                    f"an epoch may draw pairs of up to {homeless.max(axis=0).tolist()} tokens, "
                    "which fit none of --input-shapes. Add a shape of that length, or skip them "
                    f"with {self.length_flags} {max(shapes[-1].lengths)}."
                )
        return shapes

    def join(self, items: list[Any], batch: Batch) -> Sample:
        if batch.rows is None or not isinstance(items[0], tuple):
            return super().join(items, batch)
        # A sampled item comes with the number of its language pair.
        numbered = [(pair, {**item, "id": n}) for n, (pair, item) in enumerate(items)]
        sample = self.dataset.collater(numbered)
        return {**sample, "packing_order": np.argsort(sample["id"].numpy())}
