"""What a run has with and without `--tpu`: our loader, and checkpoints in stock's format."""

import contextlib
import copy
import functools
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

from fairseq import checkpoint_utils, utils
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import metrics
from fairseq.trainer import Trainer

from fairseq_tpu.config.job import options_of
from fairseq_tpu.config.options import GROUP
from fairseq_tpu.data.batching.custom_batches import CustomBatching
from fairseq_tpu.data.batching.layout import Layout
from fairseq_tpu.data.batching.shapes import LengthHistogram
from fairseq_tpu.data.batching.steps import Steps
from fairseq_tpu.data.feeding.background import Ahead
from fairseq_tpu.data.feeding.groups import Group, GroupMaker
from fairseq_tpu.data.feeding.iterator import Feed, GroupIterator
from fairseq_tpu.data.feeding.loader import Loader
from fairseq_tpu.data.feeding.planner import Planner
from fairseq_tpu.data.feeding.schedule import Schedule
from fairseq_tpu.data.feeding.stock_batches import Batching, stock_steps
from fairseq_tpu.data.feeding.survey import Survey, Surveyor
from fairseq_tpu.data.feeding.workers import Workers
from fairseq_tpu.errors import UsageError
from fairseq_tpu.family import adopt, runs_as_written
from fairseq_tpu.modules import dropout
from fairseq_tpu.optim.stock_state import adopt_optimizer_state
from fairseq_tpu.patches import replaced
from fairseq_tpu.saving import dictionaries
from fairseq_tpu.saving.contents import (
    check_can_save,
    drop_fused_copies,
    fused_copies,
    plain_config,
)
from fairseq_tpu.saving.writer import Writer
from fairseq_tpu.training import resuming
from fairseq_tpu.training.bleu import Bleu, wants_bleu
from fairseq_tpu.training.process import Process
from fairseq_tpu.training.stopping import Stopper

logger = logging.getLogger(__name__)


class BaseTrainer(Trainer):
    process: Process
    """Set before `__init__`, whose arguments are fairseq's."""

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        super().__init__(cfg, task, model, criterion, quantizer)
        self._ema: Any = None
        self.command = resuming.command_digest(self.cfg)
        self.options = options_of(self.cfg)
        task.plugin_options = self.options
        adopt(task)
        self.rates_switched_off = dropout.switch_off(model) if self.options.parity else []
        self._add_parts_of_subsets()
        self.replicas = self.options.emulate_replicas or self.device_count()
        task.replicas = self.replicas
        self.writer, self.stopper = Writer(self.process.lock), Stopper(self)
        self.surveyor = Surveyor(
            self.cfg, self.options, task, model, self.replicas, self.reads_whole_samples()
        )
        self.train_iterator: GroupIterator | None = None
        self._custom_batching: CustomBatching | None = None
        """For batches of our own. A resumed epoch may keep an older one."""
        self._histograms: list[LengthHistogram] = []
        self._ahead: Ahead[Schedule] | None = None
        self._valid_feed: Feed | None = None
        self._valid_steps: dict[str, tuple[Survey, Steps]] = {}
        self._loaded_cfg: Any = None
        self.epoch_iterator: Any = None
        """`train_iterator`, or fairseq's own if we cannot make the batches."""
        self._gathered_optim_state = None  # fairseq sets it only at the first save.
        scored = wants_bleu(task) and not self.cfg.dataset.disable_validation
        self.bleu = Bleu(self.cfg, task, model, self.replicas) if scored else None
        self._unscored: str | None = None
        """The subset in validation, until its BLEU has been counted."""
        self.started = False
        self._hooks = contextlib.ExitStack()
        self._hook(metrics, "get_smoothed_values", self._read_meters)
        self._hook(self.process.loop, "validate_and_save", self._validate_and_save)
        self.process.trainer = self

    def _hook(self, module: Any, name: str, method: Callable[..., Any]) -> None:
        if hasattr(module, name):
            hooked = functools.partial(method, getattr(module, name))
            self._hooks.enter_context(replaced(module, name, hooked))

    def _read_meters(self, stock: Callable[[str], Any], name: str) -> Any:
        self.before_reading_meters(name)
        return stock(name)

    def _validate_and_save(self, stock: Callable[..., Any], *args: Any) -> Any:
        self.stopper.validating = True
        result = stock(*args)
        self.stopper.validating = False
        return result

    def _add_parts_of_subsets(self) -> None:
        if hasattr(self.task, "parts_of"):
            data = self.cfg.dataset
            names = []
            for subset in data.valid_subset.split(","):
                names += [subset, *self.task.parts_of(subset)]
            data.valid_subset = ",".join(dict.fromkeys(names))

    def reads_whole_samples(self) -> bool:
        return runs_as_written(self.get_criterion(), self.get_model())

    def device_count(self) -> int:
        raise NotImplementedError

    def group_maker(self, training: bool) -> GroupMaker:
        raise NotImplementedError

    def layout(self, training: bool) -> Layout | None:
        """None leaves the batches as fairseq collates them."""
        return None

    def open_loader(
        self, training: bool, make: Callable[[int], Group], steps: range, seed: Any
    ) -> Loader:
        return Loader(make, steps, self.workers(devices=1).count, watcher=self.stopper, seed=seed)

    def workers(self, devices: int) -> Workers:
        """For a process that feeds so many devices."""
        return Workers.for_host(self.cfg.dataset.num_workers, devices)

    def flush(self) -> None:
        """Read what the updates so far have left on the device, and log it."""
        raise NotImplementedError

    def before_reading_meters(self, name: str) -> None:
        self.flush()

    def finish(self) -> None:
        self._hooks.close()
        for iterator in (self.train_iterator, self._valid_feed):
            if iterator is not None:
                iterator.close()
        try:
            with self.stopper.without_heartbeat():
                self.writer.wait()
        finally:
            self.stopper.close()

    def resume(self, stock_load: Callable[..., Any], cfg: Any, **options: Any) -> Any:
        return resuming.resume(stock_load, cfg, self, **options)

    def start(self) -> None:
        """What comes once, before the first update or validation."""
        if self.started:
            return
        # fairscale's sharded state can only be read by all ranks together.
        sharded = self.is_fsdp or self.cfg.distributed_training.zero_sharding == "os"
        saves = self.should_save_checkpoint_on_current_rank and not self.cfg.checkpoint.no_save
        if saves and not sharded:
            ema = self._ema  # It starts from the weights at its first use, and this is none.
            check_can_save(self.state_dict(), self.cfg.checkpoint.save_dir)
            self._ema = ema
        self.prepare()
        self.stopper.listen()
        self.started = True

    def prepare(self) -> None:
        """Get the devices ready, and say what will happen."""
        if self.train_iterator is not None:
            logger.info(self.describe_epoch())

    def begin_epoch(self, epoch: int) -> None:
        if 0 < self.cfg.optimization.max_update <= self.get_num_updates():
            # fairseq would make one more update each time that a finished job is started again.
            logger.info("done: the checkpoint has reached --max-update")
            sys.exit(0)
        super().begin_epoch(epoch)
        self.start()

    def snapshot(self) -> dict[str, Any]:
        """The state, safe from the updates that follow while it is written."""
        state = utils.move_to_cpu(self.state_dict())
        return state if self.cuda else copy.deepcopy(state)

    def load_train_data(self, epoch: int, combine: bool) -> None:
        if self._foreseen(epoch) is not None:
            return
        logger.info("loading train data for epoch %d", epoch)
        split = self.cfg.dataset.train_subset
        self.task.load_dataset(split, epoch=epoch, combine=combine, data_selector=None, tpu=False)

    def get_train_iterator(
        self, epoch: int, combine: bool = True, load_dataset: bool = True, **unused: Any
    ) -> Any:
        split = self.cfg.dataset.train_subset
        if load_dataset:
            self.load_train_data(epoch, combine)
        previous = self.train_iterator
        if previous is not None:
            previous.close()
        schedule, self._ahead = self._foreseen(epoch), None
        if schedule is not None and previous is not None and schedule.survey is not previous.survey:
            self.surveyor.adopt(schedule.survey)
        else:
            survey = self.surveyor.survey(split, training=True, epoch=epoch)
            if schedule is None or schedule.survey is not survey:
                schedule = self._schedule(survey, epoch)
        iterator = GroupIterator(schedule, self._train_feed, self._look_ahead)
        if previous is None:
            self._check_first(schedule)
        else:
            iterator.stored_layout = previous.stored_layout
        iterator.stock_cfg, self._loaded_cfg = self._loaded_cfg, None
        self.train_iterator = self.epoch_iterator = iterator
        return iterator

    def _training_histograms(self, survey: Survey, epoch: int) -> list[LengthHistogram]:
        self._histograms = self._histograms or self.surveyor.training_histograms(survey, epoch)
        return self._histograms

    def training_planner(self, devices: int, may_branch: bool = False) -> Planner:
        assert self.train_iterator is not None
        schedule, survey = self.train_iterator.schedule, self.train_iterator.survey
        epochs = {id(steps): (survey, steps) for steps in (schedule.steps, schedule.whole_epoch)}
        return Planner(
            list(epochs.values()),
            LengthHistogram.mean_of(self._training_histograms(survey, schedule.epoch)),
            self.surveyor.limits(survey, training=True),
            devices,
            self.options.num_batch_buckets,
            training=True,
            update_freq=schedule.update_freq,
            varies=not schedule.keeps_batches,
            keeps_whole=self.options.rawloss_per_replica,
            stored=self.train_iterator.stored_layout(),
            may_branch=may_branch,
            updates=self.cfg.optimization.max_update,
        )

    def _schedule(self, survey: Survey, epoch: int) -> Schedule:
        if self.surveyor.has_custom_batches and self._custom_batching is None:
            histograms = self._training_histograms(survey, epoch)
            self._custom_batching = self.surveyor.custom_batching(
                [survey], histograms, training=True
            )
        return Schedule(self.surveyor, survey, epoch, self._custom_batching)

    def _check_first(self, schedule: Schedule) -> None:
        if not len(schedule.steps):
            raise UsageError(
                "--skip-remainder-batch or --grouped-shuffling leaves no step in an epoch, since "
                f"the data has too few batches for {self.replicas} replicas; drop the flag"
            )
        keeps_order = schedule.keeps_batches and not self.surveyor.has_custom_batches
        if self.cfg.dataset.curriculum and keeps_order:
            logger.warning(
                "as in fairseq 0.12.2, --curriculum keeps the order in every epoch; add "
                "--update-epoch-batch-itr to shuffle the later ones"
            )

    def describe_epoch(self) -> str:
        assert self.train_iterator is not None
        schedule = self.train_iterator.schedule
        rounded = math.floor if self.cfg.optimization.skip_remainder_batch else math.ceil
        updates = f"{rounded(len(schedule.whole_epoch) / schedule.update_freq)} updates per epoch"
        if self.surveyor.has_custom_batches:
            of_stock = rounded(schedule.count_stocks_steps() / schedule.update_freq)
            return f"{updates}, where stock fairseq makes {of_stock}; schedules count updates"
        return f"{updates}, with the examples that fairseq has at a world size of {self.replicas}"

    def _feed(
        self, training: bool, survey: Survey, steps: Steps, epoch: int, update_freq: int
    ) -> Feed:
        return Feed(
            survey,
            steps,
            self.group_maker(training),
            functools.partial(self.open_loader, training),
            (self.cfg.common.seed, epoch),
            functools.partial(self.layout, training),
            update_freq,
        )

    def _train_feed(self, schedule: Schedule) -> Feed:
        return self._feed(
            True, schedule.survey, schedule.steps, schedule.epoch, schedule.update_freq
        )

    def _look_ahead(self) -> None:
        now, limits = self.train_iterator, self.cfg.optimization
        assert now is not None
        left = (len(now) - now.iterations_in_epoch) // now.schedule.update_freq
        if 0 < limits.max_epoch <= now.epoch or 0 < limits.max_update <= self._num_updates + left:
            return

        def following() -> Schedule | None:
            epoch = now.epoch + 1
            survey = self.surveyor.foresee(now.survey, epoch)
            # To batch a data set, fairseq sets its epoch, which would change this one's noise.
            if survey is None or (survey is now.survey and not self.surveyor.has_custom_batches):
                return None
            schedule = self._schedule(survey, epoch)
            schedule.steps  # noqa: B018 (that is the work)
            return schedule

        self._ahead = Ahead(following)

    def _foreseen(self, epoch: int) -> Schedule | None:
        schedule = self._ahead.result(self.stopper.while_waiting) if self._ahead else None
        return schedule if schedule is not None and schedule.epoch == epoch else None

    def validation_split(self, subset: str) -> tuple[Survey, Steps]:
        survey, known = self.surveyor.survey(subset, training=False), self._valid_steps.get(subset)
        if known is None or known[0] is not survey:
            batching = Batching.for_validation(self.cfg, self.replicas)
            known = self._valid_steps[subset] = survey, stock_steps(self.task, survey, batching, 1)
        return known

    def validation_splits(self) -> list[tuple[Survey, Steps]]:
        if self.cfg.dataset.disable_validation:
            return []
        return list(map(self.validation_split, self.cfg.dataset.valid_subset.split(",")))

    def get_valid_iterator(self, subset: str, disable_iterator_cache: bool = False) -> Any:
        if self._valid_feed is not None:
            self._valid_feed.close()
        self._unscored = subset
        self._valid_feed = self._feed(False, *self.validation_split(subset), epoch=1, update_freq=1)
        return self._valid_feed

    def bleu_counts(self, index: int, count: int) -> dict[str, int]:
        """One process's share of a whole subset's, at its first batch."""
        subset, self._unscored = self._unscored, None
        if self.bleu is None or subset is None:
            return {}
        return self.bleu.counts(
            subset, index, count, lambda sample: self._prepare_sample(sample)[0]
        )

    def begin_valid_epoch(self, epoch: int) -> None:
        self.flush()
        super().begin_valid_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["cfg"] = plain_config(state["cfg"])
        if hasattr(self.task, "further_state"):
            state["extra_state"] |= self.task.further_state(self.get_model())
        drop_fused_copies(state["model"])
        state["extra_state"][GROUP] = resuming.run_state(self)
        state["extra_state"][dictionaries.KEY] = self._dictionary_digests
        return state

    @functools.cached_property
    def _dictionary_digests(self) -> dict[str, Any]:
        return dictionaries.digests(self.task)

    def load_checkpoint(
        self, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        load = checkpoint_utils.load_checkpoint_to_cpu
        common = self.cfg.common

        def load_and_adapt(*args: Any, **kwargs: Any) -> Any:
            state = load(*args, **kwargs)
            self._loaded_cfg = state["cfg"]
            if not (reset_optimizer and self.options.new_dictionary):
                dictionaries.require_same(state, self.task, filename, fine_tuning=reset_optimizer)
            if hasattr(self.task, "adapt_checkpoint"):
                self.task.adapt_checkpoint(state, filename)
            if not (reset_optimizer or common.fp16 or common.bf16 or common.amp):
                named = dict(self.get_model().named_parameters())
                copies = {id(named[name]) for name in fused_copies(named)}
                adopt_optimizer_state(state, self.optimizer, self.cfg.optimizer._name, copies)
            return state

        if self.data_parallel_world_size > 1:
            self.optimizer  # noqa: B018 (building it wraps the model, which all ranks must do)
        model, tell = self.get_model(), self.get_model().set_num_updates

        def tell_one_less(updates: int) -> None:
            """The saved model was last told one less, and is yet to act on this count."""
            tell(updates if reset_optimizer else max(0, updates - 1))

        with (
            resuming.naming_misfits(filename),
            replaced(checkpoint_utils, "load_checkpoint_to_cpu", load_and_adapt),
            replaced(model, "set_num_updates", tell_one_less),
        ):
            extra_state = super().load_checkpoint(filename, reset_optimizer, *args, **kwargs)
        if self.data_parallel_world_size > 1:  # Only the first rank has read the file.
            group, loaded = self.data_parallel_process_group, [self._loaded_cfg]
            (self._loaded_cfg,) = distributed_utils.broadcast_object(loaded, 0, group, self.device)
        return extra_state
