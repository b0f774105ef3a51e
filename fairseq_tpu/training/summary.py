"""The line that ends a run."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from fairseq_tpu.xla.diagnostics import compiles

logger = logging.getLogger(__name__)


@dataclass
class Summary:
    updates: int = 0
    skipped: int = 0
    graphs_at_start: int = 0
    working: float = 0.0
    """Seconds in updates, and in waiting for their results."""
    waiting: float = 0.0
    totals: Counter[str] = field(default_factory=Counter)

    def add_wait(self, seconds: float) -> None:
        self.waiting += seconds

    def log(self) -> None:
        graphs, seconds = compiles()
        parts = [f"{graphs} graphs ({graphs - self.graphs_at_start} after the start)"]
        parts.append(f"compile time {seconds:.1f} s")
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
