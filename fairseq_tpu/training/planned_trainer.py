"""What a run has with and without `--tpu`: planned batches, and checkpoints in stock's format."""

import copy
import functools
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, utils
from fairseq.trainer import Trainer

from fairseq_tpu.batching.plan import Layout
from fairseq_tpu.command_line import PREFIX
from fairseq_tpu.modules import dropout
from fairseq_tpu.optim.stock_state import adopt_mixed_precision
from fairseq_tpu.options import GROUP, flag_name
from fairseq_tpu.patches import replaced
from fairseq_tpu.saving.recovery import resumable
from fairseq_tpu.saving.writer import Writer
from fairseq_tpu.training.groups import Dealer, Group
from fairseq_tpu.training.iterator import PlannedIterator
from fairseq_tpu.training.job import count_replicas, options_of
from fairseq_tpu.training.loader import Loader
from fairseq_tpu.training.planner import Planner, Survey
from fairseq_tpu.training.stopping import STOPPED_EARLY, StopRequest

logger = logging.getLogger(__name__)

current: "PlannedTrainer | None" = None
"""The trainer of this process, for patches that fairseq calls without one."""


def finish_current() -> None:
    global current
    trainer, current = current, None
    if trainer is not None:
        trainer.finish()


def _without_plugin(node: Any) -> Any:
    """A saved config that does not lead stock fairseq to look for us."""
    if isinstance(node, Namespace):
        return Namespace(**_without_plugin(vars(node)))
    if not isinstance(node, dict):
        return node
    kept = {
        k: _without_plugin(v) for k, v in node.items() if k != GROUP and not k.startswith(PREFIX)
    }
    if kept.get("user_dir") and Path(kept["user_dir"]).name == GROUP:
        kept["user_dir"] = None
    return kept


def _flags_against_resuming(cfg: Any) -> str:
    resets = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader")
    names = [name for name in resets if cfg[name]]
    names += ["restore_file"] * (cfg.restore_file != "checkpoint_last.pt")
    return " ".join(map(flag_name, names))


class PlannedTrainer(Trainer):
    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        global current
        super().__init__(cfg, task, model, criterion, quantizer)
        self.options = options_of(self.cfg)
        task.plugin_options = self.options
        if self.options.parity:
            dropout.switch_off(model)
        self._add_parts_of_subsets()
        self.replicas = count_replicas(self.options, self.device_count())
        task.replicas = self.replicas
        self.writer, self.stop_request = Writer(), StopRequest()
        self.planner = Planner(self.cfg, self.options, task, model, self.replicas)
        self.train_iterator: PlannedIterator | None = None
        self._valid_iterator: PlannedIterator | None = None
        current = self

    def _add_parts_of_subsets(self) -> None:
        if hasattr(self.task, "parts_of"):
            data = self.cfg.dataset
            names = [
                n for own in data.valid_subset.split(",") for n in (own, *self.task.parts_of(own))
            ]
            data.valid_subset = ",".join(dict.fromkeys(names))

    def device_count(self) -> int:
        raise NotImplementedError

    def dealer(self, training: bool) -> Dealer:
        raise NotImplementedError

    def open_loader(self, training: bool, make: Callable[[int], Group], steps: range) -> Loader:
        return Loader(make, steps, self.cfg.dataset.num_workers)

    def flush(self) -> None:
        """Read what the updates so far have left on the device, and log it."""
        raise NotImplementedError

    def before_reading_meters(self, name: str) -> None:
        self.flush()

    def finish(self) -> None:
        for iterator in (self.train_iterator, self._valid_iterator):
            if iterator is not None:
                iterator.close()
        try:
            self.writer.wait()
        finally:
            self.stop_request.close()

    def begin_epoch(self, epoch: int) -> None:
        if 0 < self.cfg.optimization.max_update <= self.get_num_updates():
            # fairseq would make one more update each time that a finished job is started again.
            logger.info("done: the checkpoint has reached --max-update")
            sys.exit(0)
        super().begin_epoch(epoch)

    def stop_signal(self) -> str | None:
        return self.stop_request.signal

    def stop_if_asked(self) -> None:
        """Called between updates, and between the batches of a validation."""
        self.writer.check()
        if (signal := self.stop_signal()) is None or self._is_last_update():
            return
        self.flush()
        cfg = self.cfg.checkpoint
        cfg.no_last_checkpoints = False
        checkpoint_utils.save_checkpoint(cfg, self, self.train_iterator, None)
        self.writer.wait()
        outlook = "the same command goes on from there"
        if cfg.no_save:
            outlook = "--no-save keeps nothing"
        elif flags := _flags_against_resuming(cfg):
            outlook = f"to go on from there, run the command without {flags}"
        logger.warning("stopped by %s after update %d; %s", signal, self.get_num_updates(), outlook)
        sys.exit(STOPPED_EARLY)

    def _is_last_update(self) -> bool:
        """Then the run validates and ends by itself, which a rerun would not do."""
        limits, iterator = self.cfg.optimization, self.train_iterator
        assert iterator is not None
        return (
            0 < limits.max_update <= self.get_num_updates()
            or 0 < limits.max_epoch < iterator.next_epoch_idx
        )

    def snapshot(self) -> dict[str, Any]:
        """The state, safe from the updates that follow while it is written."""
        state = utils.move_to_cpu(self.state_dict())
        return state if self.cuda else copy.deepcopy(state)

    def get_train_iterator(
        self, epoch: int, combine: bool = True, load_dataset: bool = True, **unused: Any
    ) -> Any:
        split = self.cfg.dataset.train_subset
        if load_dataset:
            logger.info("loading train data for epoch %d", epoch)
            self.task.load_dataset(
                split, epoch=epoch, combine=combine, data_selector=None, tpu=False
            )
        previous = self.train_iterator
        if previous is not None:
            previous.close()
        survey = self.planner.survey(split, training=True, epoch=epoch)
        layout = self.planner.training_layout(survey) if previous is None else previous.layout
        update_freq = self.cfg.optimization.update_freq
        self.train_iterator = self._iterator(survey, layout, True, epoch, update_freq[:epoch][-1])
        if previous is None:
            self.planner.announce(survey, self.train_iterator.plan(shuffle=True))
        return self.train_iterator

    def validation_surveys(self) -> list[Survey]:
        if self.cfg.dataset.disable_validation:
            return []
        subsets = self.cfg.dataset.valid_subset.split(",")
        return [self.planner.survey(subset, training=False) for subset in subsets]

    @functools.cached_property
    def validation_layout(self) -> Layout:
        return self.planner.validation_layout(self.validation_surveys())

    def get_valid_iterator(self, subset: str, disable_iterator_cache: bool = False) -> Any:
        if self._valid_iterator is not None:
            self._valid_iterator.close()
        survey = self.planner.survey(subset, training=False)
        self._valid_iterator = self._iterator(survey, self.validation_layout, False)
        return self._valid_iterator

    def _iterator(
        self, survey: Survey, layout: Layout, training: bool, epoch: int = 1, update_freq: int = 1
    ) -> PlannedIterator:
        loader = functools.partial(self.open_loader, training)
        seed = self.cfg.common.seed
        return PlannedIterator(
            survey, layout, self.dealer(training), loader, seed, epoch, update_freq
        )

    def begin_valid_epoch(self, epoch: int) -> None:
        self.flush()
        super().begin_valid_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["cfg"] = _without_plugin(state["cfg"])
        return state

    def load_checkpoint(
        self, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        load = checkpoint_utils.load_checkpoint_to_cpu
        common = self.cfg.common

        def load_and_adapt(*args: Any, **kwargs: Any) -> Any:
            state = load(*args, **kwargs)
            if hasattr(self.task, "adapt_checkpoint"):
                self.task.adapt_checkpoint(state, filename)
            if not (reset_optimizer or common.fp16 or common.bf16 or common.amp):
                adopt_mixed_precision(state, self.optimizer, self.cfg.optimizer._name)
            return state

        if flags := _flags_against_resuming(self.cfg.checkpoint):
            logger.warning(
                "with %s, this command does not go on from where it is stopped; "
                "--finetune-from-model and --continue-once do",
                flags,
            )
        if self.is_data_parallel_master:
            filename = resumable(filename, self.cfg.checkpoint.save_dir, self.checkpoint_suffix)
        if self.data_parallel_world_size > 1:
            self.optimizer  # noqa: B018 (building it wraps the model, which all ranks must do)
        with replaced(checkpoint_utils, "load_checkpoint_to_cpu", load_and_adapt):
            return super().load_checkpoint(filename, reset_optimizer, *args, **kwargs)
