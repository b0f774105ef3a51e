"""Save in the background. fairseq still chooses the names and prunes, on a snapshot of the run."""

import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from fairseq import checkpoint_utils

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage


class Writer:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: UsageError | None = None

    def start(self, save: Callable[[], None], save_dir: str) -> None:
        def run() -> None:
            try:
                save()
            except Exception as error:
                # torch hides a failed write behind an error about the file's length.
                cause = error.__context__ if isinstance(error.__context__, OSError) else error
                self._failure = UsageError(
                    f"could not write a checkpoint to {save_dir}: {cause}. The older ones are "
                    "intact; mend the cause, and the same command goes on from them."
                )

        self._thread = threading.Thread(target=run)
        self._thread.start()

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        if self._failure is not None:
            self.check()


def _frozen(trainer: Any, iterator: Any) -> tuple[Any, Any]:
    """What fairseq's saving asks of a trainer and an iterator, as they are now."""
    state, updates = trainer.snapshot(), trainer.get_num_updates()
    position, at_end = iterator.state_dict(), iterator.end_of_epoch()

    def save(path: str, extra_state: dict[str, Any]) -> None:
        state["extra_state"].update(extra_state)
        with storage.writing(path) as file:
            torch.save(state, file)

    return SimpleNamespace(
        data_parallel_rank=None,  # Rank 0 would make a local folder of a URL.
        should_save_checkpoint_on_current_rank=True,
        checkpoint_suffix=trainer.checkpoint_suffix,
        consolidate_optimizer=lambda: None,
        get_num_updates=lambda: updates,
        save_checkpoint=save,
    ), SimpleNamespace(
        epoch=iterator.epoch, end_of_epoch=lambda: at_end, state_dict=lambda: position
    )


def in_background(stock_save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_save)
    def save(cfg: Any, trainer: Any, epoch_itr: Any, val_loss: float | None) -> None:
        if not hasattr(trainer, "writer"):
            return stock_save(cfg, trainer, epoch_itr, val_loss)
        trainer.writer.wait()
        if val_loss is not None:
            # fairseq keeps this on the function, and the training loop reads it at once.
            better = max if cfg.maximize_best_checkpoint_metric else min
            current = checkpoint_utils.save_checkpoint
            current.best = better(val_loss, getattr(current, "best", val_loss))
        if cfg.no_save:
            return
        trainer.consolidate_optimizer()
        if trainer.should_save_checkpoint_on_current_rank:
            frozen = _frozen(trainer, epoch_itr)
            trainer.writer.start(lambda: stock_save(cfg, *frozen, val_loss), cfg.save_dir)
        elif trainer.always_call_state_dict_during_save_checkpoint:
            trainer.state_dict()

    return save
