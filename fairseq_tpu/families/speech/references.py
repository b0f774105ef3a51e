"""The recordings that `transcribe` is given, what is said in them, and its errors against that."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import editdistance
import numpy as np
from fairseq.data.data_utils import post_process

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.alphabet import in_alphabet
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.families.speech.recordings import find_recordings, read_blocks
from fairseq_tpu.families.speech.transcripts import read_spoken_words
from fairseq_tpu.hub.loading import Loaded, post_process_of


@dataclass
class Recording:
    path: str
    blocks: Callable[[], Iterable[np.ndarray]]
    reference: str | None = None


@dataclass
class ErrorRates:
    """Edit distances, summed over recordings. A space between words is a character."""

    recordings: int = 0
    wrong_words: int = 0
    words: int = 0
    wrong_characters: int = 0
    characters: int = 0

    def add(self, heard: list[str], said: list[str]) -> None:
        self.recordings += 1
        self.wrong_words += editdistance.eval(heard, said)
        self.words += len(said)
        self.wrong_characters += editdistance.eval(" ".join(heard), " ".join(said))
        self.characters += len(" ".join(said))

    def __str__(self) -> str:
        return (
            f"WER {self.wrong_words / self.words:.2%} ({self.wrong_words} of {self.words} words), "
            f"CER {self.wrong_characters / self.characters:.2%} ({self.wrong_characters} of "
            f"{self.characters} characters), in {self.recordings} recordings"
        )


def _symbols(loaded: Loaded) -> list[str]:
    return loaded.task.target_dictionary.symbols[loaded.task.target_dictionary.nspecial :]


def _labels(clips: Clips, loaded: Loaded) -> Sequence[str | None]:
    """Those that validation would score against, or else the words that they were made from."""
    kinds: Any = loaded.task.cfg.labels
    kind = kinds if isinstance(kinds, str) or not kinds else kinds[0]
    if (path := clips.manifest.with_suffix(f".{kind}")).is_file():
        style = post_process_of(loaded.cfg)
        return clips.labels(path, functools.partial(post_process, symbol=style))
    if (path := clips.manifest.with_suffix(".wrd")).is_file():
        return in_alphabet(list(clips.labels(path, str)), _symbols(loaded))
    return [None] * len(clips)


def _recordings_of(path: Path, loaded: Loaded) -> Iterator[Recording]:
    rate = loaded.task.cfg.sample_rate
    if path.suffix == ".tsv":
        clips = Clips(path, sample_rate=rate)
        for index, reference in enumerate(_labels(clips, loaded)):
            yield Recording(clips.path_of(index), functools.partial(clips.blocks, index), reference)
        return
    for file in [path / name for name in find_recordings(path)] if path.is_dir() else [path]:
        yield Recording(str(file), functools.partial(read_blocks, file, rate))


def _attach(
    recordings: list[Recording], transcripts: Path, parentheses: str | None, symbols: list[str]
) -> None:
    places = [Path(os.path.abspath(recording.path)) for recording in recordings]
    root = Path(os.path.commonpath([place.parent for place in places]))
    names = [str(place.relative_to(root)) for place in places]
    texts = read_spoken_words(transcripts, root, names, parentheses, partial=True)
    if not any(texts.values()):
        raise UsageError(
            f"{transcripts} has no text for any of these recordings, such as {names[0]}; write a "
            "recording's path, a tab, and what is said"
        )
    texts = dict(zip(texts, in_alphabet(list(texts.values()), symbols), strict=True))
    for recording, name in zip(recordings, names, strict=True):
        recording.reference = texts.get(name)


def list_recordings(
    paths: Sequence[Path], loaded: Loaded, transcripts: Path | None, parentheses: str | None
) -> list[Recording]:
    """`paths` are files, folders and manifests. References come in the model's case."""
    recordings = [recording for path in paths for recording in _recordings_of(path, loaded)]
    if not recordings:
        raise UsageError(f"{paths[0]} lists no clips")
    symbols = _symbols(loaded)
    if transcripts:
        _attach(recordings, transcripts, parentheses, symbols)
    texts = [recording.reference for recording in recordings if recording.reference is not None]
    if texts and (others := [x.path for x in recordings if x.reference is None]):
        print(
            f"warning: {len(others)} recordings have no reference and are not scored, such as "
            f"{others[0]}",
            file=sys.stderr,
        )
    if strange := set("".join(texts)) - set(" ".join(symbols)):
        print(
            f"warning: the references have {' '.join(sorted(strange))}, which the model cannot "
            "write, so words with them count as wrong",
            file=sys.stderr,
        )
    return recordings
