"""The line that ends a run, and the warning that its devices wait for input."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from fairseq_tpu.xla.diagnostics import cached_graphs, compiles

logger = logging.getLogger(__name__)

_NOTABLE_WAIT = 0.1
_FEWEST_BATCHES = 10


@dataclass
class Summary:
    updates: int = 0
    skipped: int = 0
    graphs_at_start: int = 0
    working: float = 0.0
    """Seconds in updates, and in waiting for their results."""
    waiting: float = 0.0
    totals: Counter[str] = field(default_factory=Counter)
    _waits: list[float] = field(default_factory=list)
    """Those of the stretch that is being watched."""
    _working_before: float = 0.0
    _stretch: float = 5.0
    """Its seconds. They grow after each warning."""

    def add_wait(self, seconds: float, advice: str) -> None:
        self.waiting += seconds
        self._waits.append(seconds)
        working = self.working - self._working_before
        if len(self._waits) % _FEWEST_BATCHES or working + sum(self._waits) < self._stretch:
            return
        waited = sum(self._waits) - max(self._waits)  # One long wait is the start of the workers.
        if waited > _NOTABLE_WAIT * (working + waited):
            logger.warning(
                f"the devices have waited for input for {waited / (working + waited):.0%} of the "
                f"last {working + waited:.0f} s: {advice}"
            )
            self._stretch *= 10
        self._waits, self._working_before = [], self.working

    def log(self) -> None:
        graphs, seconds = compiles()
        parts = [f"{graphs} graphs ({graphs - self.graphs_at_start} after the start)"]
        parts += [f"compile time {seconds:.1f} s", f"{cached_graphs()} from the compile cache"]
        if self.updates:
            spent = self.working + self.waiting
            parts.append(
                f"step time {1000 * spent / self.updates:.1f} ms over {self.updates} updates"
            )
            parts.append(f"input wait {self.waiting:.1f} s ({self.waiting / spent:.0%})")
        if self.totals["used_slots"]:
            parts.append(f"real tokens {self.totals['real_slots'] / self.totals['used_slots']:.1%}")
        if self.totals["truncated"]:
            parts.append(f"{self.totals['truncated']:.0f} sources truncated")
        if self.skipped:
            parts.append(f"{self.skipped} updates skipped")
        logger.info("summary: %s", " | ".join(parts))
