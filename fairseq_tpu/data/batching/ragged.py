"""Many sequences in one array, so that NumPy works on all of them at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def spread(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, joined."""
    places = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return places


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(sequences), np.array([len(sequence) for sequence in sequences]))

    @classmethod
    def cut_from(cls, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(values[spread(starts, lengths)], lengths.astype(np.int64))

    @property
    def ends(self) -> np.ndarray:
        return self.lengths.cumsum()

    @property
    def starts(self) -> np.ndarray:
        return self.ends - self.lengths

    def count(self, marks: np.ndarray) -> np.ndarray:
        """How many of each sequence's values are marked."""
        if marks.all():
            return self.lengths
        return np.diff(np.flatnonzero(marks).searchsorted(self.ends), prepend=0)

    def prepended(self, value: int) -> "Ragged":
        return Ragged(np.insert(self.values, self.starts, value), self.lengths + 1)

    def appended(self, value: int) -> "Ragged":
        return Ragged(np.insert(self.values, self.ends, value), self.lengths + 1)

    def truncated(self, length: int) -> "Ragged":
        return Ragged.cut_from(self.values, self.starts, np.minimum(self.lengths, length))

    def stripped(self, value: int) -> "Ragged":
        """Without the runs of `value` at either end."""
        others = np.append(np.flatnonzero(self.values != value), len(self.values))
        first, after = others.searchsorted(self.starts), others.searchsorted(self.ends)
        lengths = np.where(after > first, others[after - 1] + 1 - others[first], 0)
        return Ragged.cut_from(self.values, others[first], lengths)

    def shifted(self, first: int | None) -> "Ragged":
        """Each, none of them empty, one place later: after `first`, or else its own last value."""
        values = np.roll(self.values, 1)
        values[self.starts] = self.values[self.ends - 1] if first is None else first
        return Ragged(values, self.lengths)
