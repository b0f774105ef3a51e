"""From a folder of audio, and perhaps transcripts, to manifests and letter labels."""

import re
import shutil
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.alphabet import LETTERS, in_alphabet, in_one_case, read_letters
from fairseq_tpu.families.speech.converting import Clip, Converter
from fairseq_tpu.families.speech.recordings import find_recordings
from fairseq_tpu.families.speech.transcripts import read_spoken_words
from fairseq_tpu.files.prepared_folder import new_folder

_TRANSCRIPT_FORM = "write a clip's path, a tab, and what is said"
_COPIES = "audio"
MAX_SECONDS = 30
_FEWEST_SAMPLES = 1040
"""Three frames of the standard extractor."""


@dataclass(frozen=True)
class Spelling:
    """The flags that decide what a transcript's letters are."""

    vocab_from: Path | None = None
    parentheses: str | None = None
    keep_case: bool = False
    allow_unknown: bool = False


def _require_listable(*names: str) -> None:
    for name in names:
        # Python gives the bytes of a name that are no UTF-8 as surrogates.
        if name != name.strip() or re.search("[\t\r\n\ud800-\udfff]", name):
            raise UsageError(f"a manifest cannot hold the name {name!r}; rename it")


def _report_skipped(names: list[str], reason: str) -> None:
    if names:
        print(f"skipping {len(names)} clips {reason}, such as {names[0]}")


def _write(path: Path, lines: list[str]) -> None:
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def _check_letters(texts: dict[str, str], letters: set[str], path: Path, allowed: bool) -> None:
    unknown = {name: set(text) - letters - {" "} for name, text in texts.items()}
    if names := [name for name in texts if unknown[name]]:
        problem = (
            f"{path} lacks {' '.join(sorted(set().union(*unknown.values())))}, which the "
            f"transcripts of {len(names)} clips have, such as {names[0]}"
        )
        if not allowed:
            raise UsageError(
                f"{problem}. Spell them in the model's letters, leave out --vocab-from to learn a "
                "new alphabet, or add --allow-unknown to train them as <unk>."
            )
        print(f"{problem}; they will train as <unk>")


def _words(path: Path, root: Path, names: list[str], spelling: Spelling) -> dict[str, str]:
    """Of the clips in which something is said."""
    texts = read_spoken_words(path, root, names, spelling.parentheses)
    texts = {name: text for name, text in texts.items() if text}
    if not texts:
        raise UsageError(f"{path} has no text for any clip; {_TRANSCRIPT_FORM}")
    if not spelling.vocab_from:
        cased = texts.values() if spelling.keep_case else in_one_case(list(texts.values()))
        return dict(zip(texts, cased, strict=True))
    letters = read_letters(spelling.vocab_from)
    if not spelling.keep_case:
        texts = dict(zip(texts, in_alphabet(list(texts.values()), letters), strict=True))
    _check_letters(texts, letters, spelling.vocab_from / LETTERS, spelling.allow_unknown)
    return texts


def _is_length(word: str, samples: int, sample_rate: int) -> bool:
    """In samples, or in seconds with a fraction."""
    if re.fullmatch(r"\d+\.\d+", word):
        return float(word) == samples or abs(float(word) - samples / sample_rate) < 0.06
    return word == str(samples)


def _usable_clips(converter: Converter, names: list[str]) -> list[Clip]:
    clips = converter(names)
    for _, failure in sorted(converter.failures.items()):
        print(f"skipping: {failure}")
    copies = Counter(clip.recording for clip in clips if clip.is_copy)
    if copies:
        print(f"copied {len(copies)} recordings to mono FLAC at {converter.sample_rate} Hz")
    if pieces := [count for count in copies.values() if count > 1]:
        print(f"cut {len(pieces)} long recordings at pauses, into {sum(pieces)} clips")
    too_short = [clip.recording for clip in clips if clip.samples < _FEWEST_SAMPLES]
    _report_skipped(too_short, "that are too short")
    return [clip for clip in clips if clip.samples >= _FEWEST_SAMPLES]


def _splits(clips: list[Clip], percents: dict[str, float], root: Path) -> dict[str, list[Clip]]:
    if len(clips) < 2 + bool(percents["test"]):
        raise UsageError(f"{root} has {len(clips)} usable clips; each split needs one")
    valid, test = (max(bool(x), round(len(clips) * x / 100)) for x in percents.values())
    # The two come from opposite ends, so that neither percentage changes the other's clips.
    test_start = max(2, len(clips) - test)
    valid = min(valid, test_start - 1)
    splits = {"train": clips[valid:test_start], "valid": clips[:valid], "test": clips[test_start:]}
    return {split: sorted(x, key=lambda clip: clip.name) for split, x in splits.items() if x}


def _manifest(clips: list[Clip], root: Path, copies: Path) -> list[str]:
    """Among copies, a recording that stays in its place is named by its whole path."""
    if not any(clip.is_copy for clip in clips):
        return [str(root), *(f"{clip.name}\t{clip.samples}" for clip in clips)]
    return [str(copies), *(f"{x.name if x.is_copy else root / x.name}\t{x.samples}" for x in clips)]


def _as_letters(text: str) -> str:
    return text.replace(" ", "|") + "|"


def prepare_audio(
    root: Path,
    out: Path,
    transcripts: Path | None,
    valid_percent: float,
    sample_rate: int,
    spelling: Spelling | None = None,
    test_percent: float = 0,
    max_seconds: float | None = None,
) -> None:
    """A recording over `max_seconds` is cut. One with a transcript cannot be, and is skipped."""
    spelling = spelling or Spelling()
    if spelling.vocab_from and not transcripts:
        raise UsageError("--vocab-from gives the letters of --transcripts, and needs those")
    if not 0 < valid_percent < 100:
        raise UsageError(f"--valid-percent is {valid_percent}; it must lie between 0 and 100")
    if not 0 <= test_percent < 100 - valid_percent:
        raise UsageError(
            f"--test-percent is {test_percent}; it must be at least 0, and with --valid-percent "
            "stay below 100"
        )
    root, copies = root.resolve(), out.resolve() / _COPIES
    longest = round((max_seconds or MAX_SECONDS) * sample_rate)
    with new_folder(out, "audio") as (folder, _):
        names = find_recordings(root)
        _require_listable(str(root), str(copies), *names)
        texts = _words(transcripts, root, names, spelling) if transcripts else {}
        if texts:
            unlabelled = [name for name in names if name not in texts]
            _report_skipped(unlabelled, "without a transcript or a word in it")
            names = sorted(texts)
        converter = Converter(root, folder / _COPIES, sample_rate, None if texts else longest)
        clips = _usable_clips(converter, names)
        numbers = (_is_length(texts[x.recording].split()[0], x.samples, sample_rate) for x in clips)
        if texts and clips and all(numbers):
            raise UsageError(
                f"{transcripts} has each clip's length, and no text in its place; "
                f"{_TRANSCRIPT_FORM}"
            )
        too_long = [clip.recording for clip in clips if clip.samples > longest]
        if max_seconds:
            _report_skipped(too_long, f"with a transcript that are over {max_seconds:g} seconds")
            clips = [clip for clip in clips if clip.samples <= longest]
        elif too_long:
            print(
                f"{len(too_long)} clips are over {MAX_SECONDS} seconds, such as {too_long[0]}. A "
                "clip with a transcript is not cut; --max-seconds leaves such clips out."
            )
        # By a hash of the recording's name, so that its pieces stay together, and the splits
        # hardly change when recordings are added.
        clips.sort(key=lambda clip: zlib.crc32(clip.recording.encode()))
        percents = {"valid": valid_percent, "test": test_percent}
        for split, chosen in _splits(clips, percents, root).items():
            _write(folder / f"{split}.tsv", _manifest(chosen, root, copies))
            hours = sum(clip.samples for clip in chosen) / sample_rate / 3600
            print(f"{split}: {len(chosen)} clips, {hours:.2f} hours")
            if texts:
                said = [texts[clip.recording] for clip in chosen]
                _write(folder / f"{split}.wrd", said)
                _write(folder / f"{split}.ltr", [" ".join(_as_letters(text)) for text in said])
        if spelling.vocab_from:
            shutil.copyfile(spelling.vocab_from / LETTERS, folder / LETTERS)
        elif texts:
            letters = Counter(x for clip in clips for x in _as_letters(texts[clip.recording]))
            _write(folder / LETTERS, [f"{letter} {n}" for letter, n in letters.most_common()])
    print(f"wrote {out}")
