"""From a folder of audio, and perhaps transcripts, to manifests and letter labels."""

import os
import re
import shutil
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import soundfile
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.alphabet import in_alphabet, in_one_case
from fairseq_tpu.families.speech.audio_files import SUFFIXES, decoded_length
from fairseq_tpu.families.speech.spelling import spell
from fairseq_tpu.families.speech.transcripts import read_transcripts
from fairseq_tpu.prepared_folder import new_folder
from fairseq_tpu.text_files import find, read_lines

_TRANSCRIPT_FORM = "write a clip's path, a tab, and what is said"
_LETTERS = "dict.ltr.txt"
_FEWEST_SAMPLES = 1040
"""Three frames of the standard extractor."""


@dataclass(frozen=True)
class Spelling:
    """The flags that decide what a transcript's letters are."""

    vocab_from: Path | None = None
    parentheses: str | None = None
    keep_case: bool = False
    allow_unknown: bool = False


def _audio_files(root: Path) -> list[str]:
    if not root.is_dir():
        raise UsageError(f"{root} is no folder")
    names = sorted(
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, files in os.walk(root, followlinks=True)
        for name in files
        if name.lower().endswith(SUFFIXES) and not name.startswith(".")
    )
    for name in (str(root), *names):
        if name != name.strip() or any(character in name for character in "\t\r\n"):
            raise UsageError(f"a manifest cannot hold the name {name!r}; rename it")
    if not names:
        raise UsageError(f"{root} holds no {', '.join(SUFFIXES)} file")
    return names


def _measure(root: Path, names: list[str], sample_rate: int) -> dict[str, int]:
    sizes = {}
    for name in tqdm(names, "measuring", unit=" clips", disable=None):
        try:
            with soundfile.SoundFile(root / name) as file:
                rate, sizes[name] = file.samplerate, decoded_length(file)
        except soundfile.LibsndfileError as error:
            raise UsageError(
                f"{root / name} cannot be read ({error.error_string}); remove it"
            ) from None
        if rate != sample_rate:
            raise UsageError(
                f"{root / name} is sampled at {rate} Hz, not {sample_rate}; "
                "resample it, or set --sample-rate"
            )
    return sizes


def _without(names: list[str], skipped: list[str], reason: str) -> list[str]:
    if skipped:
        print(f"skipping {len(skipped)} clips {reason}, such as {skipped[0]}")
    return sorted(set(names) - set(skipped))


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
    texts = {}
    for name, text in read_transcripts(find(path), root, names).items():
        try:
            texts[name] = spell(text, spelling.parentheses)
        except UsageError as error:
            raise UsageError(f"{path}, at {name}: {error}") from None
    texts = {name: text for name, text in texts.items() if text}
    if not texts:
        raise UsageError(f"{path} has no text for any clip; {_TRANSCRIPT_FORM}")
    if not spelling.vocab_from:
        cased = texts.values() if spelling.keep_case else in_one_case(list(texts.values()))
        return dict(zip(texts, cased, strict=True))
    if not (dictionary := spelling.vocab_from / _LETTERS).exists():
        raise UsageError(f"--vocab-from {spelling.vocab_from} has no {_LETTERS}")
    letters = {line.rpartition(" ")[0] for line in read_lines(dictionary)}
    if not spelling.keep_case:
        texts = dict(zip(texts, in_alphabet(list(texts.values()), letters), strict=True))
    _check_letters(texts, letters, dictionary, spelling.allow_unknown)
    return texts


def _is_length(word: str, samples: int, sample_rate: int) -> bool:
    """In samples, or in seconds with a fraction."""
    if re.fullmatch(r"\d+\.\d+", word):
        return float(word) == samples or abs(float(word) - samples / sample_rate) < 0.06
    return word == str(samples)


def prepare_audio(
    root: Path,
    out: Path,
    transcripts: Path | None,
    valid_percent: float,
    sample_rate: int,
    spelling: Spelling | None = None,
) -> None:
    spelling = spelling or Spelling()
    vocab_from = spelling.vocab_from
    if vocab_from and not transcripts:
        raise UsageError("--vocab-from gives the letters of --transcripts, and needs those")
    if not 0 < valid_percent < 100:
        raise UsageError(f"--valid-percent is {valid_percent}; it must lie between 0 and 100")
    root = root.resolve()
    with new_folder(out, "audio") as (folder, _):
        names = _audio_files(root)
        texts = None
        if transcripts:
            texts = _words(transcripts, root, names, spelling)
            names = _without(
                names, [n for n in names if n not in texts], "without a transcript or a word in it"
            )
            if vocab_from:
                shutil.copyfile(vocab_from / _LETTERS, folder / _LETTERS)
        sizes = _measure(root, names, sample_rate)
        if texts and all(_is_length(x.split()[0], sizes[n], sample_rate) for n, x in texts.items()):
            raise UsageError(
                f"{transcripts} has each clip's length, and no text in its place; "
                f"{_TRANSCRIPT_FORM}"
            )
        names = _without(
            names, [n for n in names if sizes[n] < _FEWEST_SAMPLES], "that are too short"
        )
        if len(names) < 2:
            raise UsageError(
                f"{root} has {len(names)} usable clips; training and validation need one each"
            )
        # By a hash of the name, so that the split hardly changes when clips are added.
        names.sort(key=lambda name: zlib.crc32(name.encode()))
        held_out = min(max(1, round(len(names) * valid_percent / 100)), len(names) - 1)
        for split, own in (
            ("train", sorted(names[held_out:])),
            ("valid", sorted(names[:held_out])),
        ):
            _write(
                folder / f"{split}.tsv", [str(root), *(f"{name}\t{sizes[name]}" for name in own)]
            )
            hours = sum(sizes[name] for name in own) / sample_rate / 3600
            print(f"{split}: {len(own)} clips, {hours:.2f} hours")
            if texts is not None:
                _write(folder / f"{split}.wrd", [texts[name] for name in own])
                _write(
                    folder / f"{split}.ltr",
                    [" ".join(texts[n].replace(" ", "|") + "|") for n in own],
                )
        if texts is not None and not vocab_from:
            letters = Counter(c for name in names for c in texts[name].replace(" ", "|") + "|")
            _write(folder / _LETTERS, [f"{letter} {n}" for letter, n in letters.most_common()])
    print(f"wrote {out}")
