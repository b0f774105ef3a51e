"""End a run early and lose no update: at a signal, an error, or when its data stops coming."""

import contextlib
import copy
import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from fairseq import checkpoint_utils

from fairseq_tpu.data.feeding.worker_pool import STOP_SIGNALS
from fairseq_tpu.errors import FailedCheck, UsageError
from fairseq_tpu.saving.writer import IteratorPosition, SaveError
from fairseq_tpu.xla.hosts import LOST_HOST

logger = logging.getLogger(__name__)

STOPPED_EARLY = 75
"""The exit status after a signal: EX_TEMPFAIL, which asks to be run again."""

_NO_DATA = "a failure of another host's loader"
_SECONDS_FOR_DATA = 2
"""How long a batch may take after a signal, before the run stops without it."""
_HEARTBEAT_GRACE = 5
"""So that a wait for data, after which the run can still save, times out first."""


class DivergedError(UsageError):
    """The run has gone wrong, and its state is not worth saving."""


class StopRequest:
    """SIGTERM, or a first Ctrl-C."""

    def __init__(self) -> None:
        self.signal: str | None = None
        self._before: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        if not self._before and threading.current_thread() is threading.main_thread():
            self._owner = os.getpid()
            self._before = {n: signal.signal(n, self._receive) for n in STOP_SIGNALS}

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._owner:
            return  # A forked process, such as a worker of fairseq's own loader.
        if self.signal == "SIGINT" and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = signal.Signals(number).name

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._before = {}


class Stopper:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._hosts = trainer, trainer.process.hosts
        # fairseq's ranks on several GPUs have no way to agree, and a timeout of their own.
        self._alone = trainer.data_parallel_world_size == 1
        self._timeout = trainer.cfg.distributed_training.heartbeat_timeout * self._alone
        self.request = StopRequest()
        self.place: IteratorPosition | None = None
        """Where the last update ended; the iterator runs ahead of it. None within one."""
        self.validating = False
        self.stopping = False

    def listen(self) -> None:
        if self._alone:
            self.request.listen()

    def close(self) -> None:
        self._beat(False)
        self.request.close()

    def _beat(self, again: bool = True) -> None:
        """faulthandler needs no GIL, which a call that hangs on a device may hold."""
        if self._timeout > 0 and again:
            faulthandler.dump_traceback_later(self._timeout + _HEARTBEAT_GRACE, exit=True)
        elif self._timeout > 0:
            faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def without_heartbeat(self) -> Iterator[None]:
        self._beat(False)
        yield
        self._beat(not self.stopping)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.stop_if_asked()
        self.place = None
        yield
        self.place = IteratorPosition.of(self._trainer.epoch_iterator)

    def stop_if_asked(self) -> None:
        """Called before each update, and before each batch of a validation."""
        self._trainer.writer.check()
        self._beat()
        asked = self.request.signal
        if cause := self._agree(asked if asked and not self._is_ending() else None):
            self._stop(cause)

    def while_waiting(self, seconds: float) -> None:
        """Called again and again while the loader has no batch."""
        if self.request.signal and seconds > _SECONDS_FOR_DATA:
            self._stop(self._agree(self.request.signal) or self.request.signal)
        if 0 < self._timeout < seconds:
            raise UsageError(
                f"no batch has come in --heartbeat-timeout {self._timeout} s; check the data's "
                "disk, or raise the timeout"
            )

    def loader_failed(self) -> None:
        """The other hosts wait for this one's word before their next step, so all can save."""
        if self._hosts.count > 1 and not self.stopping:
            self._agree(_NO_DATA)
            self._save("an error")

    def rescue(self, error: Exception) -> None:
        sound = self.place is not None and not isinstance(
            error, SaveError | DivergedError | FailedCheck
        )
        if sound and self._alone and self._hosts.count == 1 and not self.stopping:
            try:
                self._save("an error")
            except Exception as failure:  # The first error is the one to end with.
                logger.warning("could not save after an error: %s", failure)

    def _is_ending(self) -> bool:
        """Then the run validates and ends by itself."""
        trainer, limits = self._trainer, self._trainer.cfg.optimization
        return (
            0 < limits.max_update <= trainer.get_num_updates()
            or 0 < limits.max_epoch < trainer.epoch_iterator.next_epoch_idx
        )

    def _agree(self, reason: str | None) -> str | None:
        """All hosts get the same answer, and host 0's clock for --stop-time-hours."""
        if self._hosts.count == 1:
            return reason
        views = self._hosts.gather([reason, self._trainer._local_cumulative_training_time()])
        self._trainer._cumulative_training_time = views[0][1]
        return next((cause for cause, _ in views if cause), None)

    def _stop(self, cause: str) -> None:
        self._save(cause)
        sys.exit(LOST_HOST if cause == _NO_DATA else STOPPED_EARLY)

    def _save(self, cause: str) -> None:
        trainer, self.stopping = self._trainer, True
        self._beat(False)
        trainer.flush()
        updates, cfg = trainer.get_num_updates(), copy.deepcopy(trainer.cfg.checkpoint)
        # Whatever the flags say of ordinary checkpoints, this is the one to go on from.
        cfg.no_last_checkpoints = False
        cfg.no_epoch_checkpoints = True
        cfg.save_interval_updates = 0
        trainer.cfg.checkpoint.no_save_optimizer_state = False
        if self.place is not None and trainer.writer.resumable_at != updates:
            checkpoint_utils.save_checkpoint(cfg, trainer, self.place, None)
        trainer.writer.wait()
        self._hosts.gather(None)  # A host that left with an error would end the one that writes.
        outlook = (
            "--no-save keeps nothing" if cfg.no_save else "the same command goes on from there"
        )
        logger.warning("stopped by %s after update %d; %s", cause, updates, outlook)
