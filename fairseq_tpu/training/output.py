"""Print from a process whose other threads log to the same stream."""

from typing import TextIO


def write_whole(text: str, stream: TextIO) -> None:
    """`print` writes the newline apart, so another thread's line could end up glued to `text`."""
    stream.write(f"{text}\n")
    stream.flush()
