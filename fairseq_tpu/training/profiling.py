"""`--profile`: a trace of a few steady updates, for XProf."""

import logging

from fairseq_tpu.xla import diagnostics
from fairseq_tpu.xla.devices import Devices

logger = logging.getLogger(__name__)

_FIRST, _COUNT = 10, 5


class Profile:
    def __init__(self, folder: str | None, devices: Devices) -> None:
        self._folder, self._devices = folder, devices
        self._running = False

    def after_update(self, updates_so_far: int) -> None:
        if self._folder and updates_so_far == _FIRST:
            self._devices.wait()
            diagnostics.start_profile(self._folder)
            self._running = True
        if updates_so_far == _FIRST + _COUNT:
            self.finish()

    def finish(self) -> None:
        if self._running:
            self._devices.wait()
            diagnostics.stop_profile()
            logger.info("wrote a profile; open it with: xprof --logdir %s", self._folder)
        elif self._folder:
            logger.warning("no profile was written: it starts after %d updates", _FIRST)
        self._folder, self._running = None, False
