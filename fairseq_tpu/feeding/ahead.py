"""Work for the next epoch, done while this one trains."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_POLL_SECONDS = 0.1


class Ahead(Generic[Result]):
    """No exit waits for it, as it would for an executor's thread."""

    def __init__(self, work: Callable[[], Result | None]) -> None:
        self._result: Result | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], Result | None]) -> None:
        try:
            self._result = work()
        except Exception as error:  # The caller does the work again, and meets it in its place.
            logger.info("could not prepare the next epoch ahead of time: %s", error)

    def result(self, while_waiting: Callable[[float], None]) -> Result | None:
        """None if the work failed."""
        began = time.perf_counter()
        while True:
            self._thread.join(_POLL_SECONDS)
            if not self._thread.is_alive():
                return self._result
            while_waiting(time.perf_counter() - began)
