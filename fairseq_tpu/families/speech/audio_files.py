"""What an audio file holds, and how to read many at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import soundfile

from fairseq_tpu.errors import UsageError

FAIRSEQ_SUFFIXES = (".flac", ".wav", ".ogg", ".opus", ".mp3")
"""Those that fairseq's datasets read as they are."""
SUFFIXES = (
    *FAIRSEQ_SUFFIXES,
    *(".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".aac", ".webm", ".mka", ".mkv", ".oga", ".wma"),
    *(".aif", ".aiff", ".au", ".caf", ".amr", ".sph", ".w64"),
)
_FILES_AT_ONCE = 256
"""A million waiting jobs would take gigabytes."""


class UnreadableError(UsageError):
    """Of one recording. The others of a list are still worth reading."""


def decoded_length(file: soundfile.SoundFile) -> int:
    """An MP3 need not state its length. It is then guessed from the file's size, tags included."""
    if file.format != "MP3":
        return file.frames
    file.seek(0)  # As `soundfile.read` does, which is how fairseq reads it.
    return len(file.read(dtype="float32"))


def in_threads(read: Callable[[Any], Any], files: Sequence[Any], **options: Any) -> Iterator[Any]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), **options) as threads:
        for start in range(0, len(files), _FILES_AT_ONCE):
            yield from threads.map(read, files[start : start + _FILES_AT_ONCE])
