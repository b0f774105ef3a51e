"""Turn SIGTERM, or a first Ctrl-C, into a request to save and stop."""

import os
import signal
import threading
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STOPPED_EARLY = 75
"""The exit status after such a stop: EX_TEMPFAIL, which asks to be run again."""


class StopRequest:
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
