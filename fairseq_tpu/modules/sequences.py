"""The lengths, positions and packing of the batch that a model is running on."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fairseq_tpu.modules.masks import below

SIDES = ("source", "target")


@dataclass(frozen=True)
class Sequences:
    """One side of a batch. A lone decoder's tokens count as the source."""

    batch: Mapping[str, Tensor]
    side: str = SIDES[0]

    @property
    def segments(self) -> Tensor | None:
        """[row, place]: the number of each place's example, or None unless the rows are packed."""
        return self.batch.get(f"{self.side}_segments")

    def positions(self, is_token: Tensor) -> Tensor:
        """Each token's place within its example, from 1. Padding has 0."""
        if self.segments is not None:
            return self.batch[f"{self.side}_positions"]
        counted = is_token.int()
        return counted.cumsum(dim=1, dtype=counted.dtype) * counted

    def stock_rows(self, rows: int) -> Tensor:
        """Which of so many rows fairseq's own batch has. The others are filler."""
        return below(self.batch["nsentences"], rows)

    def stock_columns(self, columns: int) -> Tensor:
        """Which columns fairseq's own batch has, its padding included."""
        return below(self.batch["widths"][SIDES.index(self.side)], columns)
