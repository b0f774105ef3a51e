"""Lines that bypass logging, in a process whose other threads log to the same places."""

import logging
from typing import TextIO


def write_whole(text: str, stream: TextIO) -> None:
    """`print` writes the newline apart, so another thread's line could end up glued to `text`."""
    stream.write(f"{text}\n")
    stream.flush()


def copy_to_log_files(line: str) -> None:
    """`--log-file` hangs on the command's logger, and Hydra's file on the root."""
    command = logging.getLogger("fairseq_cli.train")
    record = command.makeRecord(command.name, logging.INFO, __file__, 0, line, (), None)
    for handler in (*command.handlers, *logging.getLogger().handlers):
        if isinstance(handler, logging.FileHandler):
            handler.handle(record)
