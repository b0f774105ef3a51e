"""Save in the background. fairseq still chooses the names and prunes, on a snapshot of the run."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fairseq import checkpoint_utils

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage
from fairseq_tpu.saving.lock import Lock


class SaveError(UsageError):
    """A checkpoint could not be written."""


@dataclass(frozen=True)
class IteratorPosition:
    """Where an epoch's iterator stood. To fairseq's saving, it is that iterator."""

    epoch: int
    at_end: bool
    state: dict[str, Any]

    @classmethod
    def of(cls, iterator: Any) -> "IteratorPosition":
        return cls(iterator.epoch, iterator.end_of_epoch(), iterator.state_dict())

    def end_of_epoch(self) -> bool:
        return self.at_end

    def state_dict(self) -> dict[str, Any]:
        return self.state


class Writer:
    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self._thread: threading.Thread | None = None
        self._failure: SaveError | None = None
        self.around_first_save: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self.resumable_at: int | None = None
        """The update of the last save that wrote all that a restart needs."""

    def start(self, save: Callable[[], None], save_dir: str) -> None:
        def run() -> None:
            try:
                self._lock.confirm()
                save()
            except Exception as error:
                self._failure = SaveError(
                    f"could not write a checkpoint to {save_dir}: {error}. The older ones are "
                    "intact; mend the cause, and the same command goes on from them."
                )

        self._thread = threading.Thread(target=run)
        self._thread.start()

    def write(self, path: str, state: dict[str, Any]) -> None:
        around, self.around_first_save = self.around_first_save, nullcontext
        with around(path):
            storage.save(path, state)

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()


def _frozen(trainer: Any) -> Any:
    """What fairseq's saving asks of a trainer, as it is now."""
    state, updates = trainer.snapshot(), trainer.get_num_updates()

    def save(path: str, extra_state: dict[str, Any]) -> None:
        state["extra_state"].update(extra_state)
        trainer.writer.write(path, state)

    return SimpleNamespace(
        data_parallel_rank=None,  # Rank 0 would make a local folder of a URL.
        should_save_checkpoint_on_current_rank=True,
        checkpoint_suffix=trainer.checkpoint_suffix,
        consolidate_optimizer=lambda: None,
        get_num_updates=lambda: updates,
        save_checkpoint=save,
    )


def in_background(stock_save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_save)
    def save(cfg: Any, trainer: Any, epoch_itr: Any, val_loss: float | None) -> None:
        if not hasattr(trainer, "writer"):
            return stock_save(cfg, trainer, epoch_itr, val_loss)
        with trainer.stopper.without_heartbeat():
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
            frozen = _frozen(trainer), IteratorPosition.of(epoch_itr)
            trainer.writer.start(lambda: stock_save(cfg, *frozen, val_loss), cfg.save_dir)
        elif trainer.always_call_state_dict_during_save_checkpoint:
            trainer.state_dict()
        if not (cfg.no_last_checkpoints or cfg.no_save_optimizer_state):
            trainer.writer.resumable_at = trainer.get_num_updates()

    return save
