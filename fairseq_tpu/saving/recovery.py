"""Choose where a run starts: never behind its newest checkpoint, unless it is told to."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fairseq_tpu.config.options import flag_name
from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage
from fairseq_tpu.saving.catalog import Header, Saved, checkpoints_in, refuse_other_formats

logger = logging.getLogger(__name__)

RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader", "reset_meters")
_LAST = "checkpoint_last.pt"


@dataclass(frozen=True)
class Start:
    path: str
    """It does not exist if the run starts afresh."""
    goes_on: bool = False
    """Whether it is the job's own newest checkpoint, from which nothing is reset."""


def _newest(saved: list[Saved], last_path: str) -> Saved | None:
    last = next((file for file in saved if file.path == last_path), None)
    least = last.header if last else Header()
    # A run that went back on purpose has fewer updates than the one before it, and yet is newer.
    rivals = [
        f for f in saved if f.updates >= least.updates and (not last or f.header.runs >= least.runs)
    ]
    for files in (rivals, [file for file in saved if file not in rivals]):
        by_updates = sorted(files, key=lambda file: file.updates, reverse=True)
        for _, equals in itertools.groupby(by_updates, key=lambda file: file.updates):
            for file in sorted(equals, key=lambda f: (not f.header.has_optimizer, f is not last)):
                if file.header.updates >= 0 and file.is_whole():
                    return file
                logger.warning("%s is damaged", file.path)
    return None


def _named(path: str, flag: str) -> Start:
    if not storage.exists(path):
        raise UsageError(f"{flag} {path} does not exist; copy it again, or name another checkpoint")
    refuse_other_formats(path)
    if not Saved(path).is_whole():
        raise UsageError(f"{flag} {path} is damaged; copy it again, or name another checkpoint")
    return Start(path)


def choose_start(cfg: Any, suffix: str, command: str) -> Start:
    """`cfg` is fairseq's checkpoint config, and `command` a digest of what the job trains."""
    last = os.path.join(cfg.save_dir, f"checkpoint_last{suffix}.pt")
    named = cfg.restore_file.replace(".pt", f"{suffix}.pt")
    elsewhere = cfg.restore_file != _LAST and not storage.same_file(named, last)
    flags = [flag_name(name) for name in RESETS if cfg[name]] + ["--restore-file"] * elsewhere
    if flags and cfg.finetune_from_model:
        raise UsageError(f"--finetune-from-model resets all by itself; drop {' '.join(flags)}")
    saved = checkpoints_in(cfg.save_dir, suffix)
    newest = _newest(saved, last)
    if newest is not None and flags and newest.header.command == command:
        has_moved_on = elsewhere and not cfg.reset_optimizer and storage.exists(named)
        if not (has_moved_on and Saved(named).updates > newest.updates):
            logger.warning(
                "this command has applied %s before, and goes on from its own %s. To start "
                "again, use an empty --save-dir.",
                " ".join(flags),
                newest.path,
            )
            return Start(newest.path, goes_on=True)
    if elsewhere:
        return _named(named, "--restore-file")
    model = cfg.finetune_from_model
    is_anothers = newest is not None and newest.header.command != command
    lies_here = model and any(storage.same_file(file.path, model) for file in saved)
    if lies_here and is_anothers and not storage.exists(last):
        return _named(model, "--finetune-from-model")
    if newest is not None:
        if newest.path != last:
            _announce(newest, last)
        return Start(newest.path, goes_on=not flags)
    if saved:
        raise UsageError(
            f"{saved[-1].path} is damaged, and {cfg.save_dir} has no other checkpoint that is "
            "whole; to start afresh, remove the damaged files"
        )
    for name in ("continue_once", "finetune_from_model") if cfg.restore_file == _LAST else ():
        if cfg[name] is not None:
            return _named(cfg[name], flag_name(name))
    return Start(last)


def _announce(newest: Saved, last: str) -> None:
    problem = "does not exist"
    if storage.exists(last):
        updates = Saved(last).updates
        problem = f"is of update {updates}" if 0 <= updates < newest.updates else "is damaged"
    logger.warning(
        "%s %s; going on from %s, the newest good checkpoint. To go back, name another with "
        "--restore-file; to start afresh, use an empty --save-dir.",
        last,
        problem,
        newest.path,
    )


@contextlib.contextmanager
def setting_aside(
    start: Start, suffix: str, updates: int, epoch: int, runs: int, first_save: str
) -> Iterator[None]:
    """Around a run's first save: move away what lies ahead of where it has started.

    The run would overwrite those files, prune its own in their favour, or resume from them.
    """
    save_dir = os.path.dirname(first_save)
    ahead = [
        file.path
        for file in checkpoints_in(save_dir, suffix)
        if file.updates > updates or (file.named_epoch or 0) >= epoch or file.header.runs > runs
    ]
    # Killed during this save, the same command must still find what it has started from.
    kept = [path for path in ahead if storage.same_file(path, start.path)]
    if ahead:
        taken = storage.names_in(save_dir)
        number = next(n for n in itertools.count(1) if f"earlier-{n}" not in taken)
        folder = os.path.join(save_dir, f"earlier-{number}")
        logger.warning("this run has gone behind %d checkpoints; they go to %s", len(ahead), folder)
        storage.make_folder(folder)
        for path in ahead:
            target = os.path.join(folder, os.path.basename(path))
            (storage.copy if path in kept else storage.move)(path, target)
    yield
    for path in set(kept) - {first_save}:
        storage.remove(path)
