"""Take a run up where it was left, with what fairseq's own checkpoint forgets."""

import contextlib
import copy
import functools
import hashlib
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from fairseq import checkpoint_utils
from fairseq.dataclass import configs
from fairseq.distributed import utils as distributed_utils
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fairseq_tpu.config.job import fields_of
from fairseq_tpu.config.options import GROUP
from fairseq_tpu.errors import UsageError, require_known_version
from fairseq_tpu.patches import replaced
from fairseq_tpu.saving import recovery, storage
from fairseq_tpu.saving.contents import settings_of
from fairseq_tpu.saving.writer import IteratorPosition

logger = logging.getLogger(__name__)

VERSION = 2
"""From 2 on, BLEU is scored without language tags."""

_TRAINED = ("task", "model", "criterion", "optimizer", "lr_scheduler", "optimization")
_MAY_CHANGE = {"max_update", "max_epoch", "stop_time_hours", "update_freq", "seed"} | fields_of(
    configs.CommonConfig,
    configs.DistributedTrainingConfig,
    configs.DatasetConfig,
    configs.CheckpointConfig,
)


def command_digest(cfg: Any) -> str:
    """The same for a job that is started again, maybe on other devices or for longer."""
    settings: list[Any] = [
        {key: value for key, value in settings_of(cfg[name]).items() if key not in _MAY_CHANGE}
        for name in _TRAINED
    ]
    settings += [cfg.checkpoint[name] for name in ("restore_file", *recovery.RESETS)]
    settings += [cfg.common.seed, cfg.dataset.train_subset]
    return hashlib.sha256(json.dumps(settings, default=str, sort_keys=True).encode()).hexdigest()


def _patience(trainer: Any) -> dict[str, Any]:
    """fairseq keeps the count on this function."""
    return vars(getattr(trainer.process.loop, "should_stop_early", Namespace()))


def _plateau(trainer: Any) -> Any:
    """torch's part of `reduce_lr_on_plateau`, whose count of bad epochs fairseq does not save."""
    inner = getattr(trainer.lr_scheduler, "lr_scheduler", None)
    return inner if isinstance(inner, ReduceLROnPlateau) else None


def run_state(trainer: Any) -> dict[str, Any]:
    stopper, counted = trainer.stopper, _patience(trainer)
    interrupted = stopper.stopping and stopper.validating
    return {
        "version": VERSION,
        "command": trainer.command,
        "metric": trainer.cfg.checkpoint.best_checkpoint_metric,
        "patience": {name: counted[name] for name in ("best", "num_runs") if name in counted},
        "bad_epochs": getattr(_plateau(trainer), "num_bad_epochs", None),
        "validation_due": [stopper.place.epoch, stopper.place.at_end] if interrupted else None,
    }


@contextlib.contextmanager
def naming_misfits(path: str) -> Iterator[None]:
    """fairseq raises a bare exception over torch's, which says what does not fit."""
    try:
        yield
    except Exception as error:
        heading, *misfits = str(error.__context__).split("\n\t")
        if not heading.startswith("Error(s) in loading state_dict"):
            raise
        raise UsageError(
            f"{path} does not fit this job's model; give the flags and the dictionaries that it "
            "was trained with, or change its dictionary with `fairseq-tpu vocab`. "
            f"{' '.join(misfit[:300].strip() for misfit in misfits[:3])}"
        ) from None


def _choose(cfg: Any, trainer: Any) -> recovery.Start:
    start = None
    if trainer.is_data_parallel_master or trainer.should_save_checkpoint_on_current_rank:
        start = recovery.choose_start(cfg, trainer.checkpoint_suffix, trainer.command)
    if trainer.data_parallel_world_size > 1:
        group = trainer.data_parallel_process_group
        chosen = [start and vars(start)]
        (first,) = distributed_utils.broadcast_object(chosen, 0, group, trainer.device)
        start = start or recovery.Start(**first)
    assert start is not None
    return start


def _keep_count(trainer: Any, path: str) -> None:
    """Without the optimizer's state, fairseq would count from 0 again."""
    last = trainer._optim_history[-1]
    if trainer.get_num_updates() != last["num_updates"]:
        logger.warning(
            "%s has no optimizer state (--no-save-optimizer-state): the run goes on from update %d "
            "with a fresh optimizer",
            path,
            last["num_updates"],
        )
        trainer.lr_scheduler.load_state_dict(last["lr_scheduler_state"])
        trainer.set_num_updates(last["num_updates"])


def _finish_validation(trainer: Any, place: IteratorPosition) -> None:
    logger.info("making up for the validation that the stop cut short")
    trainer.start()
    subsets = trainer.cfg.dataset.valid_subset.split(",")
    losses, done = trainer.process.loop.validate_and_save(
        trainer.cfg, trainer, trainer.task, place, subsets, place.at_end
    )
    if done:
        sys.exit(0)
    if place.at_end:
        trainer.lr_step(place.epoch, losses[0])


def _forget_inflated_best(trainer: Any, extra_state: dict[str, Any]) -> bool:
    """No later checkpoint could beat a BLEU that has counted language tags."""
    cfg, version = trainer.cfg.checkpoint, extra_state.get(GROUP, {}).get("version", 1)
    chosen_by_bleu = trainer.bleu and cfg.best_checkpoint_metric == "bleu" and "best" in extra_state
    if version >= 2 or not (chosen_by_bleu and trainer.bleu.strips_tags):
        return False
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    best = os.path.join(cfg.save_dir, f"checkpoint_best{trainer.checkpoint_suffix}.pt")
    kept = os.path.join(cfg.save_dir, f"earlier_best{trainer.checkpoint_suffix}.pt")
    if trainer.should_save_checkpoint_on_current_rank and not cfg.no_save:
        if storage.exists(best) and not storage.exists(kept):
            storage.copy(best, kept)
        logger.warning(
            "the best BLEU so far, %s, has counted language tags. The next validation sets a new "
            "best, and %s keeps the old one's checkpoint.",
            *(extra_state["best"], kept),
        )
    return True


def _go_on(trainer: Any, extra_state: dict[str, Any]) -> None:
    stored, cfg = extra_state.get(GROUP), trainer.cfg.checkpoint
    has_new_scores = _forget_inflated_best(trainer, extra_state)
    if stored is None:
        return
    require_known_version(stored, VERSION, "the checkpoint")
    if stored["metric"] == cfg.best_checkpoint_metric and not has_new_scores:
        _patience(trainer).update(stored["patience"])
        if 0 < cfg.patience <= stored["patience"].get("num_runs", 0):
            logger.info("done: the checkpoint has run out of --patience; raise it to go on")
            sys.exit(0)
    if stored.get("bad_epochs") is not None and _plateau(trainer):
        _plateau(trainer).num_bad_epochs = stored["bad_epochs"]
        place, loss = extra_state["train_iterator"], extra_state.get("val_loss")
        # fairseq saves at an epoch's end before its scheduler has heard of that validation.
        if not place["iterations_in_epoch"] and loss is not None:
            trainer.lr_step(place["epoch"] - 1, loss)
    if stored["validation_due"]:
        epoch, at_end = stored["validation_due"]
        trainer.stopper.place = IteratorPosition(epoch, at_end, extra_state["train_iterator"])
        _finish_validation(trainer, trainer.stopper.place)


def resume(stock_load: Callable[..., Any], cfg: Any, trainer: Any, **options: Any) -> Any:
    start, load = _choose(cfg, trainer), trainer.load_checkpoint
    if start.goes_on:
        cfg = copy.deepcopy(cfg)
        cfg.finetune_from_model = None
        for name in recovery.RESETS:
            cfg[name] = False

    def load_chosen(unused: str, *args: Any, **kwargs: Any) -> Any:
        extra_state = load(start.path, *args, **kwargs)
        if start.goes_on:
            _keep_count(trainer, start.path)
        return extra_state

    with replaced(trainer, "load_checkpoint", load_chosen):
        extra_state, iterator = stock_load(cfg, trainer, **options)
    updates = trainer.get_num_updates()
    if start.goes_on:
        trainer.writer.resumable_at = updates
        _go_on(trainer, extra_state)
    else:
        runs = len(trainer._optim_history)
        trainer.writer.around_first_save = functools.partial(
            recovery.setting_aside, start, trainer.checkpoint_suffix, updates, iterator.epoch, runs
        )
    return extra_state, iterator


def from_the_newest(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock_load)
    def load(cfg: Any, trainer: Any, **options: Any) -> Any:
        if hasattr(trainer, "resume"):
            return trainer.resume(stock_load, cfg, **options)
        return stock_load(cfg, trainer, **options)

    return load
