"""Audio clips from a manifest. Each problem names its file and its line."""

import io
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from fairseq.data.audio.audio_utils import parse_path, read_from_stored_zip
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset, RawAudioDataset
from fairseq.data.text_compressor import TextCompressionLevel, TextCompressor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import UnreadableError, decoded_length
from fairseq_tpu.files.text_files import all_lines, split_fields, whole_number

logger = logging.getLogger(__name__)

_CHECKED_AT_START = 2000
"""Opening all of a large corpus would take hours. The others are checked when read."""
_UNCOMPRESSED = TextCompressor(TextCompressionLevel.none)


def _entry(manifest: Path, number: int, line: str) -> tuple[str, int]:
    fields = split_fields(line.strip())
    if any(fields[2:]):
        raise UsageError(
            f"{manifest}, line {number}: there are {len(fields)} columns, and fairseq takes two: a "
            "path and a number of samples. Remove the others, as `cut -f 1,2` does."
        )
    size = whole_number(fields[1]) if len(fields) > 1 else None
    if not fields[0] or size is None or not 0 <= size < 2**63:
        raise UsageError(
            f"{manifest}, line {number}: {line[:80]!r} is not a path, a tab and a "
            "number of samples. Only line 1 is different: it names the clips' folder."
        )
    return fields[0], size


def measured(
    stated: np.ndarray, measure: Callable[[int], int], describe: Callable[[int], str], unit: str
) -> np.ndarray:
    """fairseq trains on what a file holds, whatever the manifest says, so shapes need room."""
    sizes, step = stated.copy(), 1 + len(stated) // _CHECKED_AT_START
    sizes[::step] = [measure(index) for index in range(0, len(sizes), step)]
    if step > 1 and (longer := sizes > stated).any():
        logger.warning("%s is longer than stated; measuring all", describe(int(longer.argmax())))
        sizes[:] = [measure(index) for index in range(len(sizes))]
    if len(wrong := np.flatnonzero(sizes != stated)):
        logger.warning(
            "%d clips differ in length from the manifest, and are taken as they are: %s has "
            "%d %s, not %d",
            *(len(wrong), describe(wrong[0]), sizes[wrong[0]], unit, stated[wrong[0]]),
        )
    return sizes


class Clips(FileAudioDataset):
    def __init__(
        self,
        manifest: Path,
        compressor: TextCompressor = _UNCOMPRESSED,
        longest: int | None = None,
        **options: Any,
    ) -> None:
        """By default all that it lists, whole and unscaled. Clips over `longest` are left out."""
        RawAudioDataset.__init__(self, **options)
        if not manifest.is_file():
            raise UsageError(
                f"there is no manifest {manifest}; `fairseq-tpu prepare audio` writes one"
            )
        self.manifest, self.text_compressor = manifest, compressor
        lines = all_lines(manifest, lone_returns=True)
        self.root_dir = "\t".join(split_fields(next(lines, "").strip()))
        self.fnames: list[Any] = []
        sizes, numbers, places = [], [], []
        self.listed = 0
        """How many clips the manifest lists, those that are left out included."""
        for number, line in enumerate(lines, 2):
            if not line:
                continue
            name, size = _entry(manifest, number, line)
            if (self.min_sample_size or 0) <= size <= (size if longest is None else longest):
                self.fnames.append(compressor.compress(name))
                sizes.append(size)
                numbers.append(number)
                places.append(self.listed)
            self.listed += 1
        self.sizes, self.line_numbers = np.array(sizes, np.int64), np.array(numbers, np.int64)
        self.places = np.array(places, np.int64)
        """Each clip's place among those that are listed."""
        limits = "below --min-sample-size" + " or above --max-keep-size" * bool(longest)
        logger.info("%s: %d clips, and %d %s", manifest, len(self), self.listed - len(self), limits)
        self.measured = measured(self.sizes, self._measure, self.describe, "samples")
        """Shapes hold these. fairseq batches by `sizes`, which are the manifest's."""

    def path_of(self, index: int) -> str:
        return os.path.join(self.root_dir, self.text_compressor.decompress(self.fnames[index]))

    def describe(self, index: int) -> str:
        return f"{self.path_of(index)} ({self.manifest}, line {self.line_numbers[index]})"

    def _open(self, index: int) -> soundfile.SoundFile:
        path = self.path_of(index)
        if ".zip:" in path and len((stored := parse_path(path))[1]) == 2:
            return soundfile.SoundFile(io.BytesIO(read_from_stored_zip(stored[0], *stored[1])))
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        return soundfile.SoundFile(os.fsencode(path))

    def _measure(self, index: int) -> int:
        clip = self.describe(index)
        try:
            with self._open(index) as file:
                if file.samplerate != self.sample_rate:
                    raise UnreadableError(
                        f"{clip} is sampled at {file.samplerate} Hz, and the task at "
                        f"{self.sample_rate}; resample it, or set --sample-rate"
                    )
                # No more is decoded than the header says, and a shorter clip fits any shape.
                return file.frames if file.frames == self.sizes[index] else decoded_length(file)
        except FileNotFoundError:
            raise UnreadableError(
                f"{clip} does not exist; correct the line, or the folder on line 1"
            ) from None
        except soundfile.LibsndfileError as error:
            raise UnreadableError(f"{clip} cannot be read: {error.error_string}") from None

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            return super().__getitem__(index)
        except Exception as error:
            self._measure(index)
            raise UnreadableError(f"{self.describe(index)} cannot be read: {error}") from None

    def blocks(self, index: int) -> list[np.ndarray]:
        """Its samples, in the form that `read_blocks` gives a recording's."""
        return [self[index]["source"].numpy()]

    def labels(self, path: Path, convert: Callable[[str], Any] | None = None) -> list[Any]:
        """One for each clip. Unless `convert` says otherwise, it is the compressed line."""
        if not path.is_file():
            raise UsageError(
                f"there are no labels {path}; see `fairseq-tpu prepare audio --transcripts`"
            )
        lines, empty = [], []
        for number, line in enumerate(all_lines(path, lone_returns=True), 1):
            lines.append((convert or self.text_compressor.compress)(line))
            if not line:
                empty.append(number)
        # An empty line is the label of a clip in which nothing is said, if a clip is left for it.
        while len(lines) > self.listed and empty[-1:] == [len(lines)]:
            del lines[-1], empty[-1]
        if len(lines) != self.listed:
            unpaired = f"line {self.listed + 1} of the labels"
            if len(lines) < self.listed:
                unpaired = f"its line {len(lines) + 2}"
            raise UsageError(
                f"{path} has {len(lines)} lines, but {self.manifest} lists {self.listed} clips, so "
                f"{unpaired} has no partner. Line N of the labels belongs to line N + 1 of the "
                "manifest" + (f"; the empty line {empty[0]} counts too." if empty else ".")
            )
        if empty:
            logger.warning("%s: %d labels are empty, such as line %d", path, len(empty), empty[0])
        return [lines[place] for place in self.places]
