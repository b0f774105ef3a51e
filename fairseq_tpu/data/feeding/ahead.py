"""Work for the next epoch, done while this one trains."""

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from fairseq_tpu.data.feeding import background

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_POLL_SECONDS = 0.1


class Ahead(Generic[Result]):
    def __init__(self, work: Callable[[], Result | None]) -> None:
        self._result: Result | None = None
        self._thread = background.start(lambda: self._run(work))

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
