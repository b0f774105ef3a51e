"""From the results of updates, which wait on the devices, to fairseq's meters and RAWLOSS."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from fairseq.logging import metrics

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.machine.chips import peak_flops
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.step.update import Report
from fairseq_tpu.training import rawloss
from fairseq_tpu.training.stopping import DivergedError
from fairseq_tpu.training.summary import Summary

logger = logging.getLogger(__name__)

_UPDATES_AHEAD = 2


class Reporter:
    def __init__(
        self, forward: Forward, options: PluginConfig, summary: Summary, reduce: Callable[..., Any]
    ) -> None:
        """`reduce` is the trainer's, which hands logging outputs to the criterion."""
        self._forward, self._devices = forward, forward.devices
        self._options, self._summary, self._reduce = options, summary, reduce
        self.pending: list[tuple[int, Report]] = []
        """The reports of the updates since the last log point. The newest are on the devices."""
        self._skipped_in_a_row = 0

    def add(self, update: int, report: Report) -> None:
        self.pending.append((update, report))
        # Reading an older one keeps the host near the devices, or a stop would wait for long.
        if len(self.pending) > _UPDATES_AHEAD:
            older = -1 - _UPDATES_AHEAD
            self.pending[older] = self._devices.download(self.pending[older])

    def flush(self) -> None:
        if not self.pending:
            return
        began = time.perf_counter()
        pending, self.pending = self.pending, []
        with metrics.aggregate("train"), metrics.aggregate("train_inner"):
            metrics.log_start_time("train_wall", priority=800, round=0)
            pending[-_UPDATES_AHEAD:] = self._devices.download(pending[-_UPDATES_AHEAD:])
            metrics.log_stop_time("train_wall")
            skipped = [update for update, report in pending if not self._log(update, report)]
        self._summary.working += time.perf_counter() - began
        self._note_skipped(skipped, [update for update, _ in pending])

    def begin_epoch(self) -> None:
        """A speed meter drops its first value, and ours come a log interval at a time."""
        with metrics.aggregate("train_inner"):
            for name, priority, digits in (("wps", 90, 1), ("ups", 100, 2)):
                metrics.log_speed(name, 0, priority=priority, round=digits)
            self._log_flops(0)
        for name in ("wps", "ups", "tflops", "mfu") if not self._summary.updates else ():
            metrics.reset_meter("train", name)
            metrics.reset_meter("train_inner", name)

    def _log(self, update: int, report: Report) -> bool:
        """Returns whether the update was made."""
        forward, norm = self._forward, report.norm[0]
        metric_sums = report.metric_sums.double().numpy()
        if self._devices.host == 0:
            replica_slots = slice(forward.replicas if self._options.rawloss_per_replica else None)
            losses, sizes = (
                metric_sums[replica_slots, forward.columns.index(name)].tolist()
                for name in ("loss", "sample_size")
            )
            rawloss.print_update(self._options, update, losses, sizes, "xla:0")
        totals = forward.totals(metric_sums)
        self._summary.totals.update(totals)
        self._log_flops(totals["teraflops"])
        if math.isfinite(norm) and totals["sample_size"]:
            outputs = forward.logging_outputs(totals, report.logs())
            if not forward.objective.logs and report.added:
                outputs = [{**output, **report.added[-1].entries} for output in outputs]
            self._reduce(outputs, totals["sample_size"], norm)
        return math.isfinite(norm)

    def _log_flops(self, teraflops: float) -> None:
        metrics.log_speed("tflops", teraflops, priority=110, round=4)
        if peak := peak_flops(self._devices.generation):
            percent_seconds = 100 * teraflops * 1e12 / (peak * self._devices.count)
            metrics.log_speed("mfu", percent_seconds, priority=111, round=1)

    def _note_skipped(self, skipped: list[int], updates: list[int]) -> None:
        if skipped:
            self._summary.skipped += len(skipped)
            logger.warning(
                "skipped update %s: the gradient was not finite (%d so far)",
                ", ".join(map(str, skipped)),
                self._summary.skipped,
            )
        for update in updates:
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if update in skipped else 0
            if 0 < self._options.max_skipped_updates <= self._skipped_in_a_row:
                raise DivergedError(
                    f"the gradient was not finite in {self._skipped_in_a_row} updates in a row, up "
                    f"to update {update}. No checkpoint holds them. Lower --lr, check the data, or "
                    "raise --max-skipped-updates."
                )
