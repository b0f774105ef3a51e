"""Batches of any kind. A field is a length that their axes follow."""

import contextlib
import functools
import logging
from typing import Any

import numpy as np
from fairseq.data import data_utils
from torch.utils import _pytree as pytree

from fairseq_tpu.data.batching.shapes import Shape, sizes_of
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.padder import Padder, Trials, widths_at
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UnsupportedError

logger = logging.getLogger(__name__)

_TRIED = 16
"""Examples, beside the shortest and the longest."""


class AnySource(Source):
    alike = whole_samples = True

    def __init__(self, dataset: Any, collater: Any = None) -> None:
        super().__init__(dataset)
        self.collater: Any = collater or getattr(dataset, "collater", list)
        self._shared: dict[str, str] = {}
        self._exact = True
        """Whether the lengths of a batch's examples give its width."""

    def _collated(self, examples: list[int]) -> Any:
        with data_utils.numpy_seed(0):  # Looking at an example must not move stock's draws.
            return self.collater([self.dataset[index] for index in examples])

    @functools.cached_property
    def _dataset_sizes(self) -> np.ndarray:
        """[example, column]: what the data set says of their lengths."""
        data, sizes = self.dataset, None
        with contextlib.suppress(NotImplementedError):
            sizes = getattr(data, "sizes", None)
        sizes = sizes[0] if isinstance(sizes, list) and len(sizes) == 1 else sizes
        try:
            if not isinstance(sizes, np.ndarray) or len(sizes) != len(data):
                sizes = np.array([pytree.tree_leaves(data.size(n)) for n in range(len(data))])
        except (AttributeError, NotImplementedError):
            sizes = np.zeros(len(data))
        return sizes.astype(np.int32).reshape(len(data), -1)

    @functools.cached_property
    def _trials(self) -> Trials:
        sizes = sizes_of(self._dataset_sizes)
        spread = np.linspace(0, len(sizes) - 1, _TRIED).astype(int)
        examples = np.unique([*spread, sizes.argmin(), sizes.argmax()])
        return Trials(self._collated, examples[sizes[examples].argsort(kind="stable")].tolist())

    @functools.cached_property
    def _tried_widths(self) -> np.ndarray:
        return np.array([self.widths(sample) for sample in self._trials.samples])

    @functools.cached_property
    def _axes(self) -> list[tuple[str, int]]:
        """One for each field. It is no longer in a batch than in one of its examples."""
        trials, found, rules = self._trials, dict[tuple[str, int], np.ndarray](), {min, max}
        for axis, sizes in trials.axes():
            of = {rule: [rule(sizes[members]) for members in trials.members] for rule in (min, max)}
            is_new = np.ptp(sizes) and all(np.ptp(sizes - other) for other in found.values())
            if is_new and (sizes <= of[max]).all():
                found[axis] = sizes
                rules &= {rule for rule in of if (sizes == of[rule]).all()}
        self.crops, self._exact = rules == {min}, bool(rules)
        return list(found)

    def widths(self, sample: Sample) -> tuple[int, ...]:
        return widths_at(sample, self._axes) or (1,)

    def width_multiple(self) -> int | None:
        return 1 if self._exact else None

    def ceilings(self, max_positions: Any) -> tuple[int, ...] | None:
        return None

    def lengths(self, max_positions: Any) -> np.ndarray:
        """From a column of the data set's sizes, if that is off by a constant."""
        stated, examples = self._dataset_sizes, self._trials.examples
        self.fields, lengths = self._tried_widths.shape[1], []
        for widths in self._tried_widths[: len(examples)].T:
            gaps = widths[:, None] - stated[examples]
            for column in np.flatnonzero(np.ptp(gaps, axis=0) == 0)[:1]:
                lengths.append(stated[:, column] + gaps[0, column])
        if len(lengths) == self.fields:
            return np.stack(lengths, axis=1).astype(np.int32)
        logger.info("size() does not tell how long a batch is, so each example is collated once")
        measured = [self.widths(self._collated([n])) for n in range(len(stated))]
        return np.array(measured, np.int32)

    @functools.cached_property
    def _padder(self) -> Padder:
        return Padder(self._trials, self._tried_widths, self._shared)

    def variants(self) -> list[int]:
        return self._padder.variants

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        with data_utils.numpy_seed(*seed, 0):
            return self.collater([self.dataset[index] for index in batch.examples.tolist()])

    def _too_long(self, width: int, length: int) -> UnsupportedError:
        return UnsupportedError(
            f"a batch of {type(self.dataset).__name__} is {width} long, but size() and the "
            f"examples that were tried promised at most {length}; make size() exact"
        )

    def _whole_sample(self, sample: Sample | None, batch: Batch, shape: Shape) -> Arrays:
        stock = None if sample is None else Shape(len(batch), self.widths(sample))
        return {"sample": self._padder.pad(sample, stock, shape, batch.rows is not None)}

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        if sample is not None and not shape.holds(widths := self.widths(sample)):
            raise self._too_long(max(widths), max(shape.lengths))
        return [self._whole_sample(sample, batch, shape)]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        """It cannot tell the stock batch's own padding from the rest."""
        return {
            "ntokens": int(sample.get("ntokens", 0)) if isinstance(sample, dict) else 0,
            "nsentences": len(batch),
            "real_slots": len(batch) * sum(self.widths(sample)),
            "used_slots": len(batch) * sum(shape.lengths),
        }
