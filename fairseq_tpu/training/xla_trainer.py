"""With `--tpu`: fairseq's training loop over our compiled update."""

import logging
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from fairseq.logging import metrics

from fairseq_tpu.batching.deal import Layout
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.chips import peak_flops
from fairseq_tpu.family import objective_for
from fairseq_tpu.feeding.groups import Group, GroupMaker
from fairseq_tpu.feeding.loader import Loader
from fairseq_tpu.job import lookup
from fairseq_tpu.optim.rules import rule_for
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.forward import Forward, Work, build_forward, group_maker_for
from fairseq_tpu.step.update import Report, Updater
from fairseq_tpu.training import rawloss
from fairseq_tpu.training.agreement import confirm_same_job
from fairseq_tpu.training.base_trainer import BaseTrainer
from fairseq_tpu.training.output import write_whole
from fairseq_tpu.training.profiling import Profile
from fairseq_tpu.training.stopping import DivergedError
from fairseq_tpu.training.summary import Summary
from fairseq_tpu.training.task_hooks import check_hooks
from fairseq_tpu.training.validation import validate_group
from fairseq_tpu.xla import diagnostics
from fairseq_tpu.xla.program import Policy

logger = logging.getLogger(__name__)

_UPDATES_AHEAD = 2


def largest_first(layout: Layout) -> list[Shape]:
    return sorted(layout.shapes, key=lambda shape: (shape.slots, shape.lengths), reverse=True)


class XlaTrainer(BaseTrainer):
    forward: Forward
    updater: Updater

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        process = self.process
        assert process.devices is not None
        self.devices, self.settings, self.hosts = process.devices, process.settings, process.hosts
        self.objective = objective_for(criterion, model)
        check_hooks(task, cfg.task._name)
        with replaced(torch.cuda, "is_available", lambda: False):
            super().__init__(cfg, task, model, criterion, quantizer)
        self.summary = Summary()
        self._profile = Profile(self.options.profile_dir, self.devices)
        self._pending: list[tuple[int, Report]] = []
        """The reports of the updates since the last log point. The newest are on the devices."""
        self._skipped_in_a_row = 0
        self._host_weights_at = self._host_optimizer_at = -1

    @property
    def data_parallel_world_size(self) -> int:
        return 1  # To stock code this is one process; the devices are ours.

    @property
    def data_parallel_rank(self) -> int:
        return 0

    @property
    def should_save_checkpoint_on_current_rank(self) -> bool:
        return self.hosts.index == 0

    @property
    def always_call_state_dict_during_save_checkpoint(self) -> bool:
        return (
            self.settings.shard_optimizer or self.devices.group_size > 1
        )  # All hosts gather them.

    def snapshot(self) -> dict[str, Any]:
        return self.state_dict()  # A later download replaces the host's tensors; it changes none.

    def device_count(self) -> int:
        return self.devices.count

    def group_maker(self, training: bool) -> GroupMaker:
        return group_maker_for(self.devices, self.replicas, training)

    def open_loader(self, training: bool, make: Callable[[int], Group], steps: range) -> Loader:
        waited = self.summary.add_wait if training else None
        workers = self.cfg.dataset.num_workers
        return Loader(
            make, steps, workers, lambda group: self.forward.upload(group), waited, self.stopper
        )

    def prepare(self) -> None:
        confirm_same_job(self.hosts, self)
        self.move_to_devices()
        self.compile_all()

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        # A speed meter drops its first value, and ours come a log interval at a time.
        with metrics.aggregate("train_inner"):
            for name, priority, digits in (("wps", 90, 1), ("ups", 100, 2)):
                metrics.log_speed(name, 0, priority=priority, round=digits)
            self._log_flops(0)
        for name in ("wps", "ups", "tflops", "mfu") if not self.summary.updates else ():
            metrics.reset_meter("train", name)
            metrics.reset_meter("train_inner", name)

    def work(self) -> list[Work]:
        assert self.train_iterator is not None
        work = [(True, self.train_iterator.survey, self.train_iterator.layout)]
        return work + [(False, s, self.validation_layout) for s in self.validation_surveys()[:1]]

    def move_to_devices(self, policy: Policy | None = None) -> None:
        rule = rule_for(self.optimizer)
        clip_norm, seed = self.cfg.optimization.clip_norm, self.cfg.common.seed
        self.settings = replace(self.settings, sparse_tables=rule.is_sparse and not clip_norm)
        self.forward = build_forward(
            self.get_model(),
            self.objective,
            self.work(),
            self.devices,
            self.settings,
            self.options,
            policy,
        )
        if lookup(self.cfg, "task.eval_bleu"):
            logger.warning("--eval-bleu decodes on the host, while the devices wait")
        self.forward.num_updates = self._host_weights_at = self.get_num_updates()
        self.updater = Updater(self.forward, self.optimizer, rule, self.settings, clip_norm, seed)

    def compile_all(self) -> None:
        """Run each graph once on filler, largest first, so that a lack of memory shows now."""
        for training, survey, layout in self.work():
            for shape in largest_first(layout):
                logger.info("compiling %s for %s", "training" if training else "validation", shape)
                group = self.forward.upload(
                    self.group_maker(training).filler(survey.source, layout, shape)
                )
                if training:
                    self._rehearse(group)
                else:
                    self.forward.evaluate(group.turns[0])
        if self.devices.hosts > 1 and self.always_call_state_dict_during_save_checkpoint:
            self.forward.weights.copy_to_host()  # On a pod, that takes graphs too.
            self.updater.state.copy_to_host()
        self.forward.policy.starting = False
        self.summary.graphs_at_start, seconds = diagnostics.compiles()
        logger.info("compiled %d graphs in %.1f s", self.summary.graphs_at_start, seconds)

    def _rehearse(self, filler: Group) -> None:
        now = self.get_num_updates()
        later = {start for start in self.forward.static.phase_starts if start > now}
        for self.forward.num_updates in sorted({now, *later}, reverse=True):
            self.devices.download(self.updater.update([filler], rehearsal=True))

    @metrics.aggregate("train")
    def train_step(self, samples: list[Group], raise_oom: bool = False) -> dict[str, Any]:
        with self.stopper.updating():
            began = time.perf_counter()
            metrics.log_start_time("train_wall", priority=800, round=0)
            self.forward.num_updates = self.get_num_updates()
            report = self.updater.update(samples)
            self.set_num_updates(self.get_num_updates() + 1)
            self._pending.append((self.get_num_updates(), report))
            self._keep_near_the_devices()
            metrics.log_stop_time("train_wall")
            self.summary.updates += 1
            self.summary.working += time.perf_counter() - began
            self._profile.after_update(self.summary.updates)
        return {}

    def _keep_near_the_devices(self) -> None:
        """Far ahead, the host would block in torch_xla with the GIL, deaf to signals and peers."""
        if len(self._pending) > _UPDATES_AHEAD:
            update, report = self._pending[-1 - _UPDATES_AHEAD]
            tally, norm = self.devices.download(report)
            self._pending[-1 - _UPDATES_AHEAD] = update, (tally, norm)

    def flush(self) -> None:
        if not self._pending:
            return
        began = time.perf_counter()
        pending, self._pending = self._pending, []
        skipped = []
        with metrics.aggregate("train"), metrics.aggregate("train_inner"):
            metrics.log_start_time("train_wall", priority=800, round=0)
            values = self.devices.download([part for _, report in pending for part in report])
            metrics.log_stop_time("train_wall")
            for (update, _), tally, norm in zip(pending, values[::2], values[1::2], strict=True):
                if not self._log_update(update, tally.double().numpy(), norm[0]):
                    skipped.append(update)
        self.summary.working += time.perf_counter() - began
        self._note_skipped(skipped, [update for update, _ in pending])

    def _log_update(self, update: int, tally: Any, norm: torch.Tensor) -> bool:
        losses, sizes = (tally[:, self.forward.columns.index(c)] for c in ("loss", "sample_size"))
        if self.hosts.index == 0:
            rawloss.print_update(self.options, update, losses.tolist(), sizes.tolist(), "xla:0")
        totals = self.forward.totals(tally)
        self.summary.totals.update(totals)
        self._log_flops(totals["teraflops"])
        if math.isfinite(norm) and totals["sample_size"]:
            outputs = self.forward.logging_outputs(totals)
            self._reduce_and_log_stats(outputs, totals["sample_size"], norm)
        return math.isfinite(norm)

    def _log_flops(self, teraflops: float) -> None:
        metrics.log_speed("tflops", teraflops, priority=110, round=4)
        if peak := peak_flops(self.devices.generation):
            percent_seconds = 100 * teraflops * 1e12 / (peak * self.devices.count)
            metrics.log_speed("mfu", percent_seconds, priority=111, round=1)

    def _note_skipped(self, skipped: list[int], updates: list[int]) -> None:
        if skipped:
            self.summary.skipped += len(skipped)
            logger.warning(
                "skipped update %s: the gradient was not finite (%d so far)",
                ", ".join(map(str, skipped)),
                self.summary.skipped,
            )
        for update in updates:
            self._skipped_in_a_row = (self._skipped_in_a_row + 1) * (update in skipped)
            if 0 < self.options.max_skipped_updates <= self._skipped_in_a_row:
                raise DivergedError(
                    f"the gradient was not finite in {self._skipped_in_a_row} updates in a row, up "
                    f"to update {update}. No checkpoint holds them. Lower --lr, check the data, or "
                    "raise --max-skipped-updates."
                )

    def before_reading_meters(self, name: str) -> None:
        self.flush()
        if name == "train" and self.options.metrics_debug:
            write_whole(diagnostics.metrics_report(), sys.stdout)

    def begin_valid_epoch(self, epoch: int) -> None:
        super().begin_valid_epoch(epoch)
        if lookup(self.cfg, "task.eval_bleu"):
            self._copy_to_host(optimizer=False)

    @metrics.aggregate("valid")
    def valid_step(self, sample: Group, raise_oom: bool = False) -> None:
        self.stopper.stop_if_asked()
        outputs = validate_group(self.forward, sample, self.task, self.get_model(), self.hosts)
        if outputs[0]["sample_size"]:
            self._reduce_and_log_stats(outputs, outputs[0]["sample_size"])

    def _copy_to_host(self, optimizer: bool) -> None:
        now = self.get_num_updates()
        if self.started and self._host_weights_at != now:
            self.forward.weights.copy_to_host()
            self._host_weights_at = now
        if self.started and optimizer and self._host_optimizer_at != now:
            self.updater.state.copy_to_host()
            self._host_optimizer_at = now

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        self._copy_to_host(optimizer=not self.cfg.checkpoint.no_save_optimizer_state)
        return super().state_dict()

    def finish(self) -> None:
        if self.started:
            self._profile.finish()
        super().finish()
        if self.started:
            self.summary.log()
