"""From a folder of audio, and perhaps transcripts, to manifests and letter labels."""

import html
import os
import re
import shutil
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import soundfile
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import SUFFIXES, decoded_length
from fairseq_tpu.families.speech.transcripts import read_transcripts
from fairseq_tpu.prepared_folder import new_folder
from fairseq_tpu.text_files import find, read_lines

_TRANSCRIPT_FORM = "write a clip's path, a tab, and what is said"
_LETTERS = "dict.ltr.txt"
_FEWEST_SAMPLES = 1040
"""Three frames of the standard extractor."""
_STYLING = re.compile(r"\x1b\[[0-9;]*m|</?(?:[biu]|em|strong|font(?: [^<>]*)?)>")
"""A terminal's colours, and the tags of subtitles. Their letters are not spoken."""


def spell(text: str) -> str:
    """Upper-case words of letters, digits and apostrophes, as in LibriSpeech."""
    text = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), _STYLING.sub("", text))
    # Joiners, soft hyphens and direction marks stand within words. Only this one parts them.
    text = text.replace("\N{ZERO WIDTH SPACE}", " ")
    text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    text = (
        unicodedata.normalize("NFC", text).upper().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join("".join(kept).split())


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


def _in_alphabet(texts: dict[str, str], dictionary: Path) -> dict[str, str]:
    if not dictionary.exists():
        raise UsageError(f"--vocab-from {dictionary.parent} has no {dictionary.name}")
    letters = {line.rpartition(" ")[0] for line in read_lines(dictionary)}
    if not any(letter.isupper() for letter in letters if len(letter) == 1):
        texts = {name: text.lower() for name, text in texts.items()}
    if unknown := sorted(set("".join(texts.values())) - letters - {" "}):
        print(f"{dictionary} lacks {' '.join(unknown)}, which will train as <unk>")
    return texts


def prepare_audio(
    root: Path,
    out: Path,
    transcripts: Path | None,
    valid_percent: float,
    sample_rate: int,
    vocab_from: Path | None = None,
) -> None:
    if vocab_from and not transcripts:
        raise UsageError("--vocab-from gives the letters of --transcripts, and needs those")
    if not 0 < valid_percent < 100:
        raise UsageError(f"--valid-percent is {valid_percent}; it must lie between 0 and 100")
    root = root.resolve()
    with new_folder(out, "audio") as (folder, _):
        names = _audio_files(root)
        texts = None
        if transcripts:
            said = read_transcripts(find(transcripts), root, names)
            texts = {name: spelt for name, text in said.items() if (spelt := spell(text))}
            if not texts:
                raise UsageError(f"{transcripts} has no text for any clip; {_TRANSCRIPT_FORM}")
            names = _without(names, [n for n in names if n not in texts], "without a transcript")
            if vocab_from:
                texts = _in_alphabet(texts, vocab_from / _LETTERS)
                shutil.copyfile(vocab_from / _LETTERS, folder / _LETTERS)
        sizes = _measure(root, names, sample_rate)
        if texts and all(text == str(sizes[name]) for name, text in texts.items()):
            raise UsageError(
                f"{transcripts} has numbers of samples and no text; {_TRANSCRIPT_FORM}"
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
