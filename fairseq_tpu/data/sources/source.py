"""What the loader needs of a data set."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairseq_tpu.data.batching.shapes import LengthHistogram, Shape, parse_shapes
from fairseq_tpu.data.batching.steps import Batch

Sample = dict[str, Any]
"""A batch as fairseq collates it, which is what a GPU trains on."""
Arrays = dict[str, Any]
"""A batch in its shape: NumPy arrays, and under `sample` what a `Padder` gives."""

COUNTS = ("ntokens", "nsentences", "real_slots", "used_slots", "real_share", "truncated", "batches")
"""What the host knows about a batch. It travels with the batch, to be summed over all hosts."""


@dataclass(frozen=True)
class Stacked:
    """What `pad`, `count` and `widths` give for each of several batches, along a first axis."""

    arrays: Arrays
    counts: Arrays
    widths: np.ndarray


class Source:
    fields = 1
    """How many lengths an example has."""
    alike = False
    """Whether an example is cropped, normalised or noised by its batch. Then fairseq's batches
    stay whole, and our own hold examples of similar length."""
    crops = False
    """Whether a stock batch is as wide as its shortest example, and not as its longest."""
    keeps_lengths = True
    """Whether no example is longer than `lengths` says, as noise could make it."""
    draws_masks = False
    """Whether `pad` makes the draws of the model's `compute_mask_indices`."""
    shuffled = True
    packable = False
    probed = True
    """Whether to compare the padded model with the stock one at the start."""
    whole_samples = False
    """Set for a criterion that runs as it is written, and may read any entry of the stock batch."""
    length_flags = "--max-source-positions and --max-target-positions"
    """What limits an example's length."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def lengths(self, max_positions: Any) -> np.ndarray:
        """[example, field] in the current epoch."""
        raise NotImplementedError

    def ceilings(self, max_positions: Any) -> tuple[int, ...] | None:
        """Per field, the most that a shape may hold."""
        if isinstance(max_positions, int | float):
            max_positions = (max_positions,)
        if not isinstance(max_positions, tuple) or {None, math.inf} & set(max_positions):
            return None
        if len(max_positions) != self.fields:
            max_positions = (min(max_positions),) * self.fields
        return tuple(map(int, max_positions))

    def histogram(self, lengths: np.ndarray, max_positions: Any) -> LengthHistogram:
        """What shapes must hold in any epoch, given this epoch's usable `lengths`."""
        return LengthHistogram.of(lengths)

    def in_another_epoch(self) -> Any:
        """A data set like this one, whose `set_epoch` leaves this one alone, if there is one."""
        return None

    def named_shapes(self, words: Any) -> tuple[Shape, ...]:
        return parse_shapes(words, self.fields)

    def usable(self, examples: np.ndarray) -> np.ndarray:
        """Those that the model can take, apart from their being too long. The others are logged."""
        return examples

    def describe(self, example: int) -> str:
        return f"example {example} (counted from 0)"

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        """The stock batch. Whatever is random in it comes from `seed`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def for_stock_model(self, sample: Sample) -> Iterator[Sample]:
        """Around a run of the stock model on `sample`, so that it makes the draws of `pad`."""
        yield sample

    def for_probe(self) -> "Source":
        """One that leaves no draw to the devices, so that its result can be compared."""
        return self

    def widths(self, sample: Sample) -> tuple[int, ...]:
        """Per field, how wide the stock batch is, or 0 for no wider than its longest example."""
        return (0,) * self.fields

    def width_multiple(self) -> int | None:
        """If a stock batch is as wide as its longest example, rounded up: to what multiple."""
        return None

    def variants(self) -> list[int]:
        """If batches differ in more than their arrays: an example for each kind."""
        return []

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        """The batch in its shape, or filler for None. Rarely, a batch needs several micro-steps."""
        raise NotImplementedError

    def pad_in_bulk(self, batches: Sequence[Batch], shape: Shape) -> Stacked | None:
        """A quicker way to the same batches, some of which may be empty. None if there is none."""
        return None

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        """Values for `COUNTS`; those left out are 0."""
        raise NotImplementedError
