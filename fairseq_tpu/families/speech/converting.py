"""From recordings as they come to clips that fairseq's datasets read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from tqdm import tqdm

from fairseq_tpu.families.speech import audio_files
from fairseq_tpu.families.speech.recordings import read_blocks
from fairseq_tpu.families.speech.windows import cut_at_pauses

_CUTS_PER_SECOND = 50


@dataclass(frozen=True)
class Clip:
    name: str
    """Its path within the folder of recordings, or within that of the copies."""
    recording: str
    samples: int
    is_copy: bool


@dataclass
class Converter:
    root: Path
    copies: Path
    sample_rate: int
    longest: int | None
    """In samples. A longer recording is cut."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each recording that gave no clip cannot be read."""

    def _length_as_it_is(self, name: str) -> int | None:
        """None if it needs a copy. fairseq takes the channels' mean itself."""
        if not name.lower().endswith(audio_files.FAIRSEQ_SUFFIXES):
            return None
        try:
            with soundfile.SoundFile(self.root / name) as file:
                is_long = self.longest is not None and file.frames > self.longest
                fits = file.samplerate == self.sample_rate and not is_long
                if fits and file.format == "FLAC":
                    file.seek(max(0, file.frames - 1))  # This fails if the file is cut off.
                return audio_files.decoded_length(file) if fits else None
        except soundfile.LibsndfileError:  # Such as AAC in a file that is called .mp3.
            return None

    def _write(self, name: str, recording: str, blocks: Iterable[np.ndarray]) -> Clip:
        (self.copies / name).parent.mkdir(parents=True, exist_ok=True)
        with soundfile.SoundFile(self.copies / name, "w", self.sample_rate, 1) as file:
            for block in blocks:
                file.write(block)
            return Clip(name, recording, file.frames, is_copy=True)

    def _clips_of(self, name: str) -> list[Clip]:
        if (samples := self._length_as_it_is(name)) is not None:
            return [Clip(name, name, samples, is_copy=False)]
        blocks = read_blocks(self.root / name, self.sample_rate)
        try:
            if self.longest is None:
                return [self._write(f"{name}.flac", name, blocks)]
            hop = max(1, self.sample_rate // _CUTS_PER_SECOND)
            pieces = cut_at_pauses(blocks, self.longest, hop, self.sample_rate)
            return [self._write(f"{name}.{n:04}.flac", name, [x]) for n, x in enumerate(pieces)]
        except audio_files.UnreadableError as error:
            self.failures[name] = str(error)
            return []
        except soundfile.LibsndfileError as error:
            raise OSError(f"cannot write the copy of {name}: {error.error_string}") from None

    def __call__(self, names: list[str]) -> list[Clip]:
        """A recording that needs no change stays where it is."""
        found = audio_files.in_threads(self._clips_of, names)
        progress = tqdm(found, desc="reading", total=len(names), unit=" recordings", disable=None)
        return [clip for clips in progress for clip in clips]
