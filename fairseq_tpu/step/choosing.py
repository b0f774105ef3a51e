"""Take the first layout that leaves the loss, the sample size and every gradient alone."""

import logging
from collections.abc import Sequence

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.data.batching.layout import Kind, Layout
from fairseq_tpu.data.feeding.planner import MOST_SHAPES, Planner
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.step.probe import Finding, Probe

logger = logging.getLogger(__name__)

Moments = Sequence[int | None]
"""The update counts to probe at. None takes the model as it stands."""

_WHY_NOT_CHEAPER = {
    Kind.FILLED: "depends on which examples share a batch, so each of fairseq's stays whole",
    Kind.EXACT_ROWS: "would count filler rows, so each count of rows is a graph",
    Kind.EXACT: "would count our padding, so each shape of fairseq's batches is a graph",
}


class LayoutChoice:
    layout: Layout

    def __init__(
        self,
        planner: Planner,
        probe: Probe | None,
        static: StaticModel,
        objective: Objective,
        least: Kind = Kind.PACKED,
        of_training: Probe | None = None,
        best_metric: str | None = None,
    ) -> None:
        """Without a `probe`, it goes by what the model and the objective say of themselves."""
        self.planner, self.probe, self._static = planner, probe, static
        if not objective.sums_rows:
            least = max(least, Kind.FILLED)
        elif objective.details:  # They are read row by row.
            least = max(least, Kind.BUCKETS)
        self._of_training, self._best_metric = of_training, best_metric
        if probe is None and (static.has_own_code or not planner.survey.source.probed):
            least = max(least, Kind.EXACT_ROWS if objective.logs else Kind.FILLED)
        elif probe is None and not static.allows(Allows.PACKING):
            least = max(least, Kind.BUCKETS)
        kinds = planner.kinds()
        self._kinds = [kind for kind in kinds if kind >= least] or kinds[-1:]
        if (stored := planner.stored_kind()) in self._kinds[1:]:
            logger.info("the layout stays the checkpoint's, so that the run goes on exactly")
            self._kinds = self._kinds[self._kinds.index(stored) :]
        # Layer drop and a user's hooks act once for each step.
        self._may_pool = not (static.has_own_code or static.gates)
        self._warned: set[str] = set()

    def _finding(self, kind: Kind, moments: Moments) -> Finding:
        figures: list[str] = []
        for updates in moments if self.probe else ():
            assert self.probe is not None
            try:
                finding = self.probe.check(kind, updates, not self.planner.has_own_batches)
            except Exception as error:  # Code may fail in any way on a batch that it never had.
                if isinstance(error, UsageError) and not isinstance(error, UnsupportedError):
                    raise
                if kind >= Kind.EXACT_ROWS or kind is self._kinds[-1]:
                    raise
                finding = Finding(repr(error))
            if finding.difference:
                return finding
            figures += finding.figures
        return Finding(None, figures)

    def _most_shapes(self) -> int:
        return self.planner.at_most or MOST_SHAPES[Kind.EXACT]

    def choose(self, moments: Moments) -> bool:
        """Never goes back to a cheaper kind. Returns whether the layout has changed."""
        findings: dict[Kind, Finding] = {}
        if self._of_training is not None and self._of_training.saw_state:
            # A validation batch has to meet the state that its own replica has trained.
            self._kinds = [kind for kind in self._kinds if not kind.regroups]
        for kind in self._kinds:
            finding = findings[kind] = self._finding(kind, moments)
            if kind is Kind.EXACT and len(self.planner.layout(kind).shapes) > self._most_shapes():
                break
            if not (finding.difference or set(finding.figures) - self._warned):
                return self._take(kind, findings, moments)
        for kind, finding in findings.items():
            if not finding.difference and kind is not Kind.EXACT:
                self._warn_of(finding.figures)
                return self._take(kind, {}, moments)
        raise self._refusal(findings, moments)

    def _take(self, kind: Kind, findings: dict[Kind, Finding], moments: Moments) -> bool:
        if hasattr(self, "layout") and kind is self.layout.kind:
            return False
        self._kinds = [other for other in self._kinds if other >= kind]
        self.layout = layout = self.planner.layout(kind, self._may_pool)
        if len(findings) > 1 and kind in _WHY_NOT_CHEAPER and self.planner.training:
            cause = list(findings.values())[-2]
            what = "loss" if cause.difference else f"logged {cause.figures[0]!r}"
            line = self._blamed_line(moments) if kind is Kind.EXACT else ""
            logger.info("the %s %s%s", what, _WHY_NOT_CHEAPER[kind], line)
        if 0 < (self.planner.at_most or 0) < len(layout.shapes):
            logger.warning(
                "--num-batch-buckets %d cannot hold: filler rows would count, and the batches "
                "have %d counts of rows",
                *(self.planner.at_most, len(layout.shapes)),
            )
        return True

    def _warn_of(self, figures: list[str]) -> None:
        if self._best_metric in figures:
            raise UnsupportedError(
                f"its logged {self._best_metric!r} depends on padding, and would choose the best "
                "checkpoint; mask the padding there, or name another --best-checkpoint-metric"
            )
        for name in sorted(set(figures) - self._warned):
            self._warned.add(name)
            logger.warning(
                "the criterion's logged %r depends on padding, so it is not a GPU's; the loss and "
                "the gradients are",
                name,
            )

    def _blamed_line(self, moments: Moments) -> str:
        assert self.probe is not None
        lines = map(self.probe.line_that_counts_padding, moments)
        return next((f", at {line}" for line in lines if line), "")

    def _refusal(self, findings: dict[Kind, Finding], moments: Moments) -> UnsupportedError:
        (kind, last), *_ = reversed(findings.items())
        if kind is Kind.PACKED:
            names = ", ".join(self._static.against(Allows.PACKING)) or "the criterion"
            return UnsupportedError(
                f"--pack cannot keep examples apart in {names}. {last.difference}; drop --pack"
            )
        if last.difference and self.probe and (line := self.probe.branch_at_fault()):
            return UnsupportedError(
                f"{line} branches on a tensor's value, and neither side serves for both. "
                f"{last.difference}. Use torch.where in place of `if`"
            )
        if last.difference:
            return UnsupportedError(
                f"padding changes its result, or it keeps a tensor that is no buffer. "
                f"{last.difference}"
            )
        count = len(self.planner.layout(kind).shapes)
        how = findings[Kind.EXACT_ROWS].difference if Kind.EXACT_ROWS in findings else ""
        return UnsupportedError(
            f"padding changes its result{self._blamed_line(moments)}. {how}. Mask the padding "
            f"there, or allow a graph for each shape of fairseq's batches with "
            f"--num-batch-buckets {count}"
        )
