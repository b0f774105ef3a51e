"""Audio clips from a manifest. Each problem names its file and its line."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from fairseq.data.audio.audio_utils import parse_path
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset, RawAudioDataset
from fairseq.data.text_compressor import TextCompressor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.text_files import read_lines

logger = logging.getLogger(__name__)

_CHECKED_AT_START = 2000
"""Opening all of a large corpus would take hours. The others are checked when read."""


class Clips(FileAudioDataset):
    def __init__(self, manifest: Path, compressor: TextCompressor, **options: Any) -> None:
        RawAudioDataset.__init__(self, **options)
        if not manifest.is_file():
            raise UsageError(
                f"there is no manifest {manifest}; `fairseq-tpu prepare audio` writes one"
            )
        self.manifest, self.text_compressor = manifest, compressor
        lines = read_lines(manifest)
        self.root_dir = next(lines, "").strip()
        self.fnames: list[Any] = []
        sizes, numbers = [], []
        self.listed = 0
        """How many clips the manifest lists, those below --min-sample-size included."""
        for number, line in enumerate(lines, 2):
            name, _, size = line.strip().rpartition("\t")
            if not name or not size.strip().isdecimal():
                raise UsageError(
                    f"{manifest}, line {number}: {line[:80]!r} is not a path, a tab and a "
                    "number of samples"
                )
            self.listed += 1
            if int(size) >= (self.min_sample_size or 0):
                self.fnames.append(compressor.compress(name))
                sizes.append(int(size))
                numbers.append(number)
        self.sizes, self.line_numbers = np.array(sizes, np.int64), np.array(numbers, np.int64)
        logger.info(
            "%s: %d clips, and %d below --min-sample-size",
            manifest,
            len(self),
            self.listed - len(self),
        )
        for index in range(0, len(self), 1 + len(self) // _CHECKED_AT_START):
            self._check(index)

    def _path(self, index: int) -> str:
        return os.path.join(self.root_dir, self.text_compressor.decompress(self.fnames[index]))

    def describe(self, index: int) -> str:
        return f"{self._path(index)} ({self.manifest}, line {self.line_numbers[index]})"

    def _check(self, index: int) -> None:
        path, clip = self._path(index), self.describe(index)
        if ".zip:" in path and len(parse_path(path)[1]) == 2:
            return
        if not os.path.isfile(path):
            raise UsageError(f"{clip} does not exist; correct the line, or the folder on line 1")
        try:
            info = soundfile.info(path)
        except soundfile.LibsndfileError as error:
            raise UsageError(f"{clip} cannot be read: {error.error_string}") from None
        if info.samplerate != self.sample_rate:
            raise UsageError(
                f"{clip} is sampled at {info.samplerate} Hz, and the task at {self.sample_rate}; "
                "resample it, or set --sample-rate"
            )
        self._check_length(index, info.frames)

    def _check_length(self, index: int, samples: int) -> None:
        if samples != self.sizes[index]:
            raise UsageError(
                f"{self.describe(index)} has {samples} samples, not {self.sizes[index]}; "
                "write the manifest again with `fairseq-tpu prepare audio`"
            )

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            item = super().__getitem__(index)
        except Exception as error:
            self._check(index)
            raise UsageError(f"{self.describe(index)} cannot be read: {error}") from None
        self._check_length(index, len(item["source"]))
        return item

    def labels(self, path: Path) -> list[Any]:
        if not path.is_file():
            raise UsageError(
                f"there are no labels {path}; see `fairseq-tpu prepare audio --transcripts`"
            )
        lines = list(read_lines(path))
        if len(lines) != self.listed:
            raise UsageError(
                f"{path} has {len(lines)} lines, but {self.manifest} lists {self.listed} clips, so "
                f"its line {min(len(lines), self.listed) + 2} has no partner. Line N of the labels "
                "belongs to line N + 1 of the manifest."
            )
        return [self.text_compressor.compress(lines[number - 2]) for number in self.line_numbers]
