"""Say that a flag means something else here. A run repeats these once it is about to begin."""

import logging

logger = logging.getLogger(__name__)

given: list[str] = []


def give(notice: str) -> None:
    if notice not in given:  # The flags are parsed more than once.
        given.append(notice)
        logger.warning(notice)
