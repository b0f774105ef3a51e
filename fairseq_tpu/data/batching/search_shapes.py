"""The shapes in which sentences are decoded.

A step costs by the length of its cache, and few sentences come near the length that they may reach.
So most are first decoded with a short cache. One that outgrows it moves to a long one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fairseq_tpu.data.batching.shapes import Limits, round_up

STEP_MULTIPLE = 8
"""A cache's length is a multiple of this, so that few shapes serve all sentences."""
_SHORTEST = 16
_MOST_HYPOTHESES = 1024
"""On one device. More would only make more of them wait for the longest."""
_STRAGGLERS = 8
"""The long shape has room for one in so many sentences."""


@dataclass(frozen=True, order=True)
class SearchShape:
    source: int
    steps: int
    rows: int
    """Sentences on each device."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.source}/{self.steps}"


def on_grid(length: int) -> int:
    return max(_SHORTEST, 1 << (int(length) - 1).bit_length())


@dataclass
class SearchShapes:
    """Remembers the shapes that it has given out, since each costs a compile."""

    limits: Limits
    devices: int
    beam: int = 1
    _rows: dict[tuple[int, int], int] = field(default_factory=dict)

    def rows_for(self, source: int, sentences: int) -> int:
        """As few as decode so many sentences in the fewest batches."""
        most = min(self.limits.rows_for(source), max(1, _MOST_HYPOTHESES // self.beam))
        batches = -(-sentences // (most * self.devices))
        return -(-sentences // (batches * self.devices))

    def holding(self, source: int, steps: int, sentences: int) -> SearchShape:
        """A known shape for that source with at least those steps, or else a new one."""
        known = [
            known_steps
            for length, known_steps in self._rows
            if length == source and known_steps >= steps
        ]
        return self._shape(source, min(known, default=steps), self.rows_for(source, sentences))

    def _shape(self, source: int, steps: int, rows: int) -> SearchShape:
        return SearchShape(source, steps, self._rows.setdefault((source, steps), rows))

    def assign(
        self,
        lengths: np.ndarray,
        widths: np.ndarray,
        steps_for: Callable[[int], int],
        fewest_steps: int,
        expected: int | None,
    ) -> tuple[dict[SearchShape, np.ndarray], SearchShape | None]:
        """The sentences of each shape, and the shape for those that outgrow theirs, if any can.

        `widths` are those of the stock batches, from which `steps_for` gives the most steps.
        `expected` is how many sentences a shape should be ready for, if more may follow these.
        """

        def enough(members: np.ndarray) -> int:
            return round_up(steps_for(on_grid(members.max())), STEP_MULTIPLE)

        sources, first, at_risk = np.array(list(map(on_grid, lengths))), {}, []
        for source in np.unique(sources).tolist():
            (members,) = np.nonzero(sources == source)
            count = expected or len(members)
            rows = self.rows_for(source, count)
            short = round_up(fewest_steps + source * 5 // 4 + STEP_MULTIPLE - 1, STEP_MULTIPLE)
            if rows > 1 and 2 * short <= enough(widths[members]):
                at_risk.append(shape := self._shape(source, short, rows))
            else:
                shape = self.holding(source, enough(widths[members]), count)
            first[shape] = members[np.argsort(lengths[members], kind="stable")]
        if not at_risk:
            return first, None
        source, steps = max(shape.source for shape in at_risk), enough(widths)
        if known := [key for key in self._rows if key[0] >= source and key[1] >= steps]:
            source, steps = min(known)
        return first, self._shape(source, steps, -(-max(x.rows for x in at_risk) // _STRAGGLERS))
