"""Find recordings of any ordinary format, and read them as one channel at a model's rate."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import SUFFIXES, UnreadableError
from fairseq_tpu.files.prepared_folder import DESCRIPTION

_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,asf,aiff,au,caf,amr,nistsphere"
"""FFmpeg's names. It goes by a file's content, and would otherwise follow a playlist."""
_LEAST_SHARE = 0.9
"""Of the length that a header states or estimates."""


def find_recordings(root: Path) -> list[str]:
    """Their paths within `root`, without the copies in any folder that was prepared there."""
    if not root.is_dir():
        raise UsageError(f"{root} is no folder")
    names = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        subfolders[:] = [x for x in subfolders if not Path(folder, x, DESCRIPTION).exists()]
        for name in files:
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                names.append(os.path.relpath(os.path.join(folder, name), root))
    if not names:
        raise UsageError(f"{root} holds no {', '.join(SUFFIXES)} file")
    return sorted(names)


def _frames(path: Path, container: Any) -> Iterator[Any]:
    if not container.streams.audio:
        raise UnreadableError(f"{path} has no sound")
    stream, decoded, damaged_at = container.streams.audio[0], 0.0, []
    ends_early = False
    for packet in container.demux(stream):
        ends_early = packet.is_corrupt if packet.size else ends_early
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # Players skip these too: it may be a tag between two MP3s.
            damaged_at.append(decoded)
            continue
        decoded += sum(frame.samples / frame.sample_rate for frame in frames)
        yield from frames
    # Other formats may only estimate their length.
    stated = float((stream.duration or 0) * stream.time_base)
    if container.format.name == "flac" and decoded < stated - 1e-3:
        raise UnreadableError(
            f"{path} is damaged or cut off: it has {decoded:.1f} of {stated:.1f} s"
        )
    if not decoded:
        raise UnreadableError(f"{path} has no sound")
    if ends_early or decoded < _LEAST_SHARE * stated:
        print(f"warning: {path} may be cut off: it ends at {decoded:.1f} s", file=sys.stderr)
    if damaged_at:
        print(
            f"warning: {path} has {len(damaged_at)} damaged packets, which are left out; the "
            f"first is at {damaged_at[0]:.1f} s",
            file=sys.stderr,
        )


def _format_of(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def read_blocks(path: Path, sample_rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels, a fraction of a second at a time."""
    options = {"format_whitelist": _CONTAINERS}
    try:
        # With the prefix, a colon in a name is no protocol.
        with av.open(f"file:{path}", options=options, metadata_errors="ignore") as container:
            # Files that were joined may change their format midway.
            for _, frames in itertools.groupby(_frames(path, container), _format_of):
                resampler = av.AudioResampler("flt", rate=sample_rate)
                for frame in itertools.chain(frames, [None]):
                    for block in resampler.resample(frame):
                        samples = block.to_ndarray().reshape(block.samples, -1).mean(axis=1)
                        if not np.isfinite(samples).all():
                            raise UnreadableError(f"{path} has samples that are no numbers")
                        yield samples
    except av.FFmpegError as error:
        raise UnreadableError(f"{path} cannot be read as audio ({error.strerror})") from None
