"""With `--tpu`: fairseq's training loop over our compiled update."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from fairseq.logging import metrics

from fairseq_tpu.data.batching.layout import Layout
from fairseq_tpu.data.feeding.groups import Group, GroupMaker
from fairseq_tpu.data.feeding.loader import Loader
from fairseq_tpu.data.feeding.planner import Planner
from fairseq_tpu.errors import Reasons
from fairseq_tpu.family import adopt, make_static, objective_for
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.static_model import Settings
from fairseq_tpu.optim.lookup import rules_for
from fairseq_tpu.optim.rules import OnHost, Rule
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.branches import Branches
from fairseq_tpu.step.building import (
    MANY_UPDATES,
    Builder,
    fillers,
    flag_of,
    graphs_of,
    group_maker_for,
)
from fairseq_tpu.step.ema import Average
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.step.host_code import HostCode
from fairseq_tpu.step.host_optimizer import step_on_host
from fairseq_tpu.step.rechecking import Recheck
from fairseq_tpu.step.update import Report, Updater
from fairseq_tpu.training.agreement import confirm_same_job, confirm_same_layouts
from fairseq_tpu.training.base_trainer import BaseTrainer
from fairseq_tpu.training.output import write_whole
from fairseq_tpu.training.overview import log_overview
from fairseq_tpu.training.profiling import Profile
from fairseq_tpu.training.reporting import Reporter
from fairseq_tpu.training.summary import Summary
from fairseq_tpu.training.task_hooks import TrainStep, check_hooks, own_hooks
from fairseq_tpu.training.validation import validate_group, validate_on_host
from fairseq_tpu.user_code import late_state
from fairseq_tpu.user_code.snapshot import Snapshot
from fairseq_tpu.xla import diagnostics
from fairseq_tpu.xla.hosts import Hosts

logger = logging.getLogger(__name__)


class XlaTrainer(BaseTrainer):
    forward: Forward
    updater: Updater
    builder: Builder
    reporter: Reporter

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        process = self.process
        assert process.devices is not None
        self.devices, self.settings, self.hosts = process.devices, process.settings, process.hosts
        adopt(task)
        self._reasons, self._own_hooks = Reasons(self.settings.refused), own_hooks(task)
        step = TrainStep(task, model, criterion, lambda: cfg.optimization.lr[0])
        last = cfg.optimization.max_update or MANY_UPDATES
        self._traces_step = not step.only_surrounds_the_criterion((0, last))
        self._own_hooks -= {"train_step"} if self._traces_step else set()
        with self._reasons.about(flag_of(cfg, "criterion")):
            self.objective = objective_for(criterion, model, task if self._traces_step else None)
        with self._reasons.about(flag_of(cfg, "task")):
            check_hooks(task, cfg.ema.store_ema)
        with replaced(torch.cuda, "is_available", lambda: False):
            super().__init__(cfg, task, model, criterion, quantizer)
        self.summary, self._seed = Summary(), cfg.common.seed
        self._profile = Profile(self.options.profile_dir, self.devices)
        self._average: Average | None = None
        self._host_weights_at = self._host_optimizer_at = -1
        self._was_told = False
        """Whether the model has heard of the next update already."""

    def reads_whole_samples(self) -> bool:
        return self._traces_step or super().reads_whole_samples()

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
        """All hosts take part in gathering what is sharded."""
        return self.settings.shard_optimizer or self.devices.group_size > 1

    def snapshot(self) -> dict[str, Any]:
        return self.state_dict()  # A later download replaces the host's tensors; it changes none.

    def device_count(self) -> int:
        return self.devices.count

    def group_maker(self, training: bool) -> GroupMaker:
        return group_maker_for(self.devices, training)

    def layout(self, training: bool) -> Layout | None:
        """A task's own valid_step has none, since it runs on the host."""
        choices = (x for x in self.builder.choices if x.planner.training == training)
        return next((choice.layout for choice in choices), None)

    def open_loader(
        self, training: bool, make: Callable[[int], Group], steps: range, seed: Any
    ) -> Loader:
        workers = self.workers(self.devices.count // self.devices.hosts)
        waited = (lambda wait: self.summary.add_wait(wait, workers.advice)) if training else None
        return Loader(make, steps, workers.count, self._upload, waited, self.stopper, seed)

    def _upload(self, group: Group) -> Group:
        return self.forward.upload(group)

    def prepare(self) -> None:
        confirm_same_job(self.hosts, self)
        self.move_to_devices()
        confirm_same_layouts(self.hosts, [choice.layout for choice in self.builder.choices])
        self.compile_all()
        log_overview(self)

    def get_train_iterator(self, *args: Any, **kwargs: Any) -> Any:
        with self._reasons.about():
            return super().get_train_iterator(*args, **kwargs)
        self._rules()
        with self._reasons.about(flag_of(self.cfg, "model")):
            make_static(self.get_model(), Settings())
        self._reasons.raise_any()

    def _hooks_seed(self, between_updates: bool = False) -> list[int]:
        return [self._seed, self.get_num_updates(), between_updates]

    def _hooks_running(self) -> contextlib.AbstractContextManager[None]:
        if not (self.started and self.forward.has_own_code):
            return contextlib.nullcontext()
        self._host_weights_at = -1
        return self._host_code.running(self._hooks_seed(between_updates=True))

    def begin_epoch(self, epoch: int) -> None:
        with self._hooks_running():
            super().begin_epoch(epoch)
        self.reporter.begin_epoch()

    def planners(self) -> list[Planner]:
        training = self.training_planner(self.devices.count, not self.settings.shard_weights)
        splits = self.validation_splits()
        if not splits or "valid_step" in self._own_hooks:
            return [training]
        return [training, Planner.for_validation(self.surveyor, splits, self.devices.count)]

    def _rules(self) -> list[Rule]:
        with self._reasons.about(flag_of(self.cfg, "optimizer")):
            return rules_for(self.optimizer, "optimizer_step" in self._own_hooks)
        return []

    def new_builder(self, rules: list[Rule]) -> Builder:
        clip_norm, model = self.cfg.optimization.clip_norm, self.get_model()
        reads_all_weights = clip_norm or self.cfg.ema.store_ema
        sparse = len(rules) == 1 and rules[0].is_sparse and not reads_all_weights
        accumulates = set(self.cfg.optimization.update_freq) != {1}
        # A task's own train_step has code between the gradient and the optimizer's step.
        one_step = not accumulates and "train_step" not in self._own_hooks
        settings = replace(self.settings, sparse_tables=sparse, one_graph=one_step)
        if any(isinstance(rule, OnHost) for rule in rules):
            logger.warning(
                "the optimizer's step is your own, so it runs on the host while the devices wait"
            )
            settings = replace(settings, shard_optimizer=settings.shard_weights)
        return Builder(
            *(self.cfg, self.task, model, self.objective, self.devices),
            settings,
            *(self.options, self.replicas, rules),
            hooks=self._task_hooks,
            has_hooks=bool(self._own_hooks - {"valid_step", "optimizer_step"}),
            longest=self.bleu.longest() if self.bleu else 0,
            rates=self.rates_switched_off,
        )

    @functools.cached_property
    def _task_hooks(self) -> TrainStep:
        traced = getattr(self, "objective", None) if self._traces_step else None
        return TrainStep(self.task, self.get_model(), self.get_criterion(), self.get_lr, traced)

    def move_to_devices(self) -> None:
        rules, model, now = self._rules(), self.get_model(), self.get_num_updates()
        clip_norm, seed = self.cfg.optimization.clip_norm, self._seed
        self._was_told = late_state.creates_state(model, now)
        if self._was_told:
            model.train()
            model.set_num_updates(now)
        with self._reasons.about():
            if hasattr(self, "objective"):
                self.builder = self.new_builder(rules)
                self.forward = forward = self.builder.build(self.planners(), now)
                self.settings = self.builder.settings
                self._host_code = HostCode(forward.static, forward.weights, forward.policy)
        with self._reasons.about(flag_of(self.cfg, "task" if self._own_hooks else "model")):
            if hasattr(self, "forward"):
                self._dry_run_hooks(compiling=False)
            else:  # The run ends here, so the host's model may change.
                self._task_hooks(now, lambda: None)
        self._reasons.raise_any()
        choice, iterator = self.builder.choices[0], self.train_iterator
        assert iterator is not None
        choice.planner.warn_of_idle_devices(choice.layout)
        self._say_what_parity_leaves_out()
        iterator.stored_layout = lambda: choice.planner.as_plain_data(choice.layout)
        if "valid_step" in self._own_hooks:
            logger.warning("the task's own valid_step runs on the host, while the devices wait")
        elif self.bleu is not None:
            self.bleu.move_to_devices(self.forward, may_gather=not self.settings.shard_weights)
            if self.bleu.on_devices is not None:
                self.bleu.on_devices.engine.between_batches = self.stopper.stop_if_asked
        self._host_weights_at = now
        self.updater = Updater(self.forward, rules, self.settings, clip_norm, seed)
        self.reporter = Reporter(
            self.forward, self.options, self.summary, self._reduce_and_log_stats
        )
        self._offer_branches()
        if self.cfg.ema.store_ema:
            begun = self._ema is not None or self.cfg.ema.ema_seed_model is not None
            self._average = Average(
                self.ema, model, self.forward.weights, self.forward.policy, begun
            )

    def _offer_branches(self) -> None:
        choice = self.builder.choices[0]
        empty = fillers(self.devices, choice) if choice.layout.side_by_side else ()
        self.updater.branches = Branches(
            {shape: self.forward.upload(filler).micro_steps[0] for shape, filler in empty}
        )

    def _say_what_parity_leaves_out(self) -> None:
        untested = sorted(dropout.kinds_among(self.rates_switched_off))
        if "dropout" in untested and self.builder.choices[0].probe is not None:
            untested[0] = (
                "dropout on the devices; its sites and rates agree with fairseq's on the host"
            )
        if untested:
            facts = {"untested": untested}
            logger.info("--parity leaves out %s", ", and ".join(untested), extra={"facts": facts})

    def _choose_again(self) -> bool:
        choice = self.builder.choices[0]
        if choice.probe is not None and self.train_iterator is not None:
            choice.probe.take_examples_from(self.train_iterator.survey)
        if changed := self.builder.choose(choice):
            logger.warning("a term that has come on needs another layout, which is compiled now")
            choice.planner.announce(choice.layout)
            self._offer_branches()
        return changed

    def _in_present_layout(self, group: Group) -> Group:
        assert self.train_iterator is not None and self.train_iterator.feed is not None
        layout = self.builder.choices[0].layout
        if group.kind is layout.kind:
            return group
        return self.forward.upload(self.train_iterator.feed.group(group.step, layout))

    def _dry_run_hooks(self, compiling: bool) -> None:
        """Those of the next two updates, since many do nothing in the first."""
        with Snapshot([*self.forward.static.roots(), self.task]):
            for ahead in (0, 1) if self.forward.has_own_code else ():
                no_work = self._host_code.paused()(lambda: None)
                with self._host_code.running(self._hooks_seed(), True, compiling):
                    self._task_hooks(self.get_num_updates() + ahead, no_work)

    def _update(self, groups: list[Group], dry_run: bool = False) -> Report:
        if not self.forward.has_own_code:
            return self.updater.update(groups, dry_run)

        def around(work: Callable[[], None]) -> dict[str, Any]:
            told, self._was_told = self._was_told and not dry_run, self._was_told and dry_run
            muted = replaced(self.get_model(), "set_num_updates", lambda count: None)
            with (
                muted if told else contextlib.nullcontext(),
                self._host_code.running(self._hooks_seed(), dry_run),
            ):
                return self._task_hooks(self.forward.num_updates, self._host_code.paused()(work))

        # As stock's `_set_seed`, less the GPUs' generators, for which torch formats a stack trace.
        torch.default_generator.manual_seed(self._seed + self.get_num_updates())
        return self.updater.update(groups, dry_run, around)

    def _count_graphs(self) -> int:
        """Of the start, without those that a user's hooks and a pod's downloads may need."""
        training, *others = (len(graphs_of(self.devices, x)) for x in self.builder.choices)
        further = (not self.settings.one_graph, self._average, self.forward.static.tables)
        decoding = self.bleu.count_graphs() if self.bleu else 0
        return training * len(self._phases()) + sum(others) + sum(map(bool, further)) + decoding

    def _phases(self) -> list[int]:
        """The update counts at which the current phase and the later ones begin, the last first."""
        now = self.get_num_updates()
        later = {start for start in self.forward.static.phase_starts if start > now}
        return sorted({now, *later}, reverse=True)

    def compile_all(self) -> None:
        """Run each graph once on filler, largest first, so that a lack of memory shows now."""
        self.devices.expected_graphs = self._count_graphs()
        for choice in self.builder.choices:
            training = choice.planner.training
            for shape, filler in graphs_of(self.devices, choice):
                logger.info("compiling %s for %s", "training" if training else "validation", shape)
                with Snapshot([*self.forward.static.roots(), self.task]):
                    self._dry_run(self.forward.upload(filler), training)
        self._dry_run_hooks(compiling=True)
        if self.bleu is not None:
            self.bleu.compile()
        if self._average is not None:
            self._average.run(decay=1.0)
        if self.devices.hosts > 1 and self.always_call_state_dict_during_save_checkpoint:
            self.forward.weights.copy_to_host()  # On a pod, that takes graphs too.
            self.updater.optimizer.state.copy_to_host()
        self.forward.policy.starting = False
        if self.forward.has_own_code:
            self.updater.watch(Recheck(self.forward, self._choose_again), self._in_present_layout)
        self.summary.graphs_at_start, _ = diagnostics.compiles()

    def _dry_run(self, filler: Group, training: bool) -> None:
        if not training:
            validate_group(self.forward, filler, Hosts())
            return
        for number in self._phases():
            self.forward.num_updates = number
            self.devices.download(self._update([filler], dry_run=True))

    @metrics.aggregate("train")
    def train_step(self, samples: list[Group], raise_oom: bool = False) -> dict[str, Any]:
        with self.stopper.updating():
            began = time.perf_counter()
            metrics.log_start_time("train_wall", priority=800, round=0)
            self.forward.num_updates = self.get_num_updates()
            report = self._update(samples)
            state = self.updater.optimizer.state
            if isinstance(rule := state.rules[0], OnHost):
                self.writer.wait()  # The step changes the optimizer's state in place.
                step_on_host(self.forward.weights, state, rule, self._own_optimizer_step)
            self.set_num_updates(self.get_num_updates() + 1)
            if self._average is not None:
                self._average.update(self.get_num_updates())
                metrics.log_scalar("ema_decay", self.ema.get_decay(), 0, priority=10000, round=5)
            self.reporter.add(self.get_num_updates(), report)
            metrics.log_stop_time("train_wall")
            self.summary.updates += 1
            self.summary.working += time.perf_counter() - began
            self._profile.after_update(self.summary.updates)
        return {}

    def _own_optimizer_step(self) -> None:
        number = self.get_num_updates()
        self.task.optimizer_step(self.optimizer, model=self.get_model(), update_num=number)
        self.optimizer.zero_grad()

    def flush(self) -> None:
        if self.started:
            self.reporter.flush()

    def before_reading_meters(self, name: str) -> None:
        self.flush()
        if name == "train" and self.options.metrics_debug:
            write_whole(diagnostics.metrics_report(), sys.stdout)

    def begin_valid_epoch(self, epoch: int) -> None:
        self.flush()
        with self._hooks_running():
            super().begin_valid_epoch(epoch)
        for choice in self.builder.choices[1:] if self.forward.has_own_code else ():
            self.get_model().eval()
            self.get_criterion().eval()
            if self.forward.validation_has_changed():  # A hook may have switched a term on.
                self.forward.weights.copy_fixed_to_host()
                self.builder.choose(choice)
        if "valid_step" in self._own_hooks:
            self.writer.wait()  # It may change the host's weights for a while.
        if "valid_step" in self._own_hooks or (self.bleu and not self.bleu.on_devices):
            self._copy_to_host(optimizer=False)

    @metrics.aggregate("valid")
    def valid_step(self, sample: Group, raise_oom: bool = False) -> None:
        self.stopper.stop_if_asked()
        task, model, hosts = self.task, self.get_model(), self.hosts
        if "valid_step" in self._own_hooks:
            assert self._valid_feed is not None
            source, criterion = self._valid_feed.survey.source, self.get_criterion()
            outputs, size = validate_on_host(sample, source, task, model, criterion, hosts)
        else:
            counts = self.bleu_counts(hosts.index, hosts.count)
            outputs, size = validate_group(self.forward, sample, hosts, counts)
        if size:
            self._reduce_and_log_stats(outputs, size)

    def _copy_to_host(self, optimizer: bool) -> None:
        now = self.get_num_updates()
        if self.started and self._host_weights_at != now:
            self.forward.weights.copy_to_host()
            self._host_weights_at = now
        if self.started and optimizer and self._host_optimizer_at != now:
            self.updater.optimizer.state.copy_to_host()
            self._host_optimizer_at = now

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        self._copy_to_host(optimizer=not self.cfg.checkpoint.no_save_optimizer_state)
        if self._average is not None and self.started:
            self._average.copy_to_host()
        state = super().state_dict()
        if self.started and (changed := self.forward.weights.changed_fixed()):
            stored = late_state.stored(self.get_model(), changed, state["model"])
            state["extra_state"][late_state.KEY] = stored
        return state

    def load_checkpoint(
        self, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        extra_state = super().load_checkpoint(filename, reset_optimizer, *args, **kwargs)
        if late_state.KEY in (extra_state or ()) and not reset_optimizer:
            late_state.restore(self.get_model(), extra_state.pop(late_state.KEY))
        return extra_state

    def finish(self) -> None:
        if self.started:
            self._profile.finish()
        super().finish()
        if self.started:
            self.summary.log()
