"""From a folder of audio, and perhaps transcripts, to manifests and letter labels."""

import os
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import soundfile
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.folder import new_folder
from fairseq_tpu.text_files import find, read_lines

_SUFFIXES = (".flac", ".wav", ".ogg", ".opus", ".mp3")
_FEWEST_SAMPLES = 1040
"""Three frames of the standard extractor."""


def spell(text: str) -> str:
    """Upper-case words of letters, digits and apostrophes, as in LibriSpeech."""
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
        if name.lower().endswith(_SUFFIXES) and not name.startswith(".")
    )
    for name in (str(root), *names):
        if name != name.strip() or any(character in name for character in "\t\r\n"):
            raise UsageError(f"a manifest cannot hold the name {name!r}; rename it")
    if not names:
        raise UsageError(f"{root} holds no {', '.join(_SUFFIXES)} file")
    return names


def _transcripts(path: Path, names: list[str]) -> dict[str, str]:
    """A line names a clip by its path, or by its name without the suffix; the text comes last."""
    stems = Counter(Path(name).stem for name in names)
    clips = {Path(name).stem: name for name in names if stems[Path(name).stem] == 1}
    clips.update({name: name for name in names})
    texts: dict[str, str] = {}
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        name, *rest = line.split("\t") if "\t" in line else line.split(" ", 1)
        # A manifest's count of samples, and a spreadsheet's empty columns, are no text.
        fields = [
            name,
            *(x for x in rest[:-1] if x.strip() and not x.strip().isdecimal()),
            *rest[-1:],
        ]
        fields = fields[:-1] if len(fields) > 2 and not fields[-1].strip() else fields
        key = os.path.normpath(name.strip().strip('"'))
        if len(fields) > 2:
            raise UsageError(
                f"{path}, line {number}: there are {len(fields) - 1} columns that could "
                "be the text; "
                "keep only a clip's path, a tab, and what is said"
            )
        if key not in clips and number == 1 and not any(x in key.lower() for x in _SUFFIXES):
            print(f"{path}: taking line 1 for a header")
        elif key not in clips or len(fields) < 2:
            raise UsageError(
                f"{path}, line {number}: {key!r} is no clip of the folder, or has no text. "
                "Write a clip's path within the folder, a tab, and what is said."
            )
        elif clips[key] in texts:
            raise UsageError(f"{path}, line {number}: {key!r} has a transcript already; keep one")
        else:
            texts[clips[key]] = spell(fields[-1])
    return {name: text for name, text in texts.items() if text}


def _measure(root: Path, names: list[str], sample_rate: int) -> dict[str, int]:
    sizes = {}
    for name in tqdm(names, "measuring", unit=" clips", disable=None):
        try:
            info = soundfile.info(root / name)
        except soundfile.LibsndfileError as error:
            raise UsageError(
                f"{root / name} cannot be read ({error.error_string}); remove it"
            ) from None
        if info.samplerate != sample_rate:
            raise UsageError(
                f"{root / name} is sampled at {info.samplerate} Hz, not {sample_rate}; "
                "resample it, or set --sample-rate"
            )
        sizes[name] = info.frames
    return sizes


def _without(names: list[str], skipped: list[str], reason: str) -> list[str]:
    if skipped:
        print(f"skipping {len(skipped)} clips {reason}, such as {skipped[0]}")
    return sorted(set(names) - set(skipped))


def _write(path: Path, lines: list[str]) -> None:
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def prepare_audio(
    root: Path, out: Path, transcripts: Path | None, valid_percent: float, sample_rate: int
) -> None:
    if not 0 < valid_percent < 100:
        raise UsageError(f"--valid-percent is {valid_percent}; it must lie between 0 and 100")
    root = root.resolve()
    with new_folder(out, "audio") as (folder, _):
        names = _audio_files(root)
        texts = _transcripts(find(transcripts), names) if transcripts else None
        if texts is not None:
            names = _without(names, [n for n in names if n not in texts], "without a transcript")
        sizes = _measure(root, names, sample_rate)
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
        if texts is not None:
            letters = Counter(c for name in names for c in texts[name].replace(" ", "|") + "|")
            _write(
                folder / "dict.ltr.txt", [f"{letter} {n}" for letter, n in letters.most_common()]
            )
    print(f"wrote {out}")
