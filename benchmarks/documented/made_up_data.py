"""Every data set that commands.tsv names. All is drawn at random: it has nothing to teach."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile
import torch
from fairseq.data import indexed_dataset

SPLITS = {"train": 200, "valid": 24, "test": 8}
WORDS, SPECIAL, EOS, MARKERS = 396, 4, 2, 8
LETTERS = "|ABCDEFGHIJKLMNOPQRSTUVWXYZ"
RATE = 16000

Lines = list[np.ndarray]


def _write(path: Path, lines: Iterable[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def _binarize(prefix: Path, lines: Iterable[np.ndarray]) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", WORDS + SPECIAL)
    for line in lines:
        builder.add_item(torch.as_tensor(line))
    builder.finalize(f"{prefix}.idx")


def _sentences(rng: np.random.Generator, lengths: np.ndarray) -> Lines:
    shares = 1 / np.arange(5, WORDS + 5)
    return [
        np.append(SPECIAL + rng.choice(WORDS, length, p=shares / shares.sum()), EOS)
        for length in lengths + rng.integers(0, 4, len(lengths))
    ]


def _pairs(prefix: Path, text: dict[str, Lines], source: str) -> None:
    for side in (source, "en"):
        _binarize(Path(f"{prefix}.{source}-en.{side}"), text[side])


def _text_split(folder: Path, split: str, rng: np.random.Generator) -> None:
    lengths = rng.integers(4, 18, SPLITS[split])
    text = {language: _sentences(rng, lengths) for language in ("de", "en", "fr")}
    for name in ("mt", "multi", "bt", "pg"):
        _pairs(folder / name / split, text, "de")
    _pairs(folder / "multi" / split, text, "fr")
    if split == "test":
        _pairs(folder / "bt/train1", text, "de")
    _binarize(folder / f"mt/{split}.align.de-en", (rng.integers(n, size=2 * n) for n in lengths))
    documents = (
        [line, np.array([EOS])][: 1 + (n % 4 == 3)] for n, line in enumerate(text["en"][:-1])
    )
    _binarize(folder / "lm" / split, (line for lines in documents for line in lines))
    for number, language in enumerate(("en", "de")):
        _binarize(folder / f"glue/input{number}" / split, text[language])
        _binarize(folder / "ml" / language / split, text[language])
        _binarize(folder / f"xlm/{split}.{language}", text[language])
    labels = rng.integers(2, size=len(lengths))
    _binarize(folder / "glue/label" / split, (np.array([SPECIAL + n, EOS]) for n in labels))
    _write(folder / f"glue/label/{split}.label", rng.uniform(0, 5, len(lengths)).round(2))
    for number in range(5):
        _binarize(folder / f"race/input{number}" / split, _sentences(rng, lengths))
    _write(folder / f"race/label/{split}.label", rng.integers(4, size=len(lengths)))


def write_text(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split in SPLITS:
        _text_split(folder, split, rng)
    words = [f"w{number} 1" for number in range(WORDS)]
    for language in ("de", "en", "fr"):
        for name in ("mt", "multi", "bt"):
            _write(folder / name / f"dict.{language}.txt", words)
        markers = [f"<unk-{number}> 0" for number in range(MARKERS)]
        _write(folder / f"pg/dict.{language}.txt", words + markers)
    for name in ("lm", "ml", "xlm", "glue/input0", "race/input0"):
        _write(folder / name / "dict.txt", words)
    _write(folder / "glue/label/dict.txt", ["no 1", "yes 1"])
    _write(folder / "langs.txt", ["de", "en", "fr"])


def write_speech(folder: Path) -> None:
    rng, audio = np.random.default_rng(0), folder.resolve() / "audio"
    audio.mkdir(parents=True)
    for split, clips in {"train": 24, "valid": 8, "dev_other": 8}.items():
        manifest, letters, units = [str(audio)], [], []
        table = ["id\taudio\tn_frames\ttgt_text\tspeaker"]
        for number, samples in enumerate(rng.integers(2 * RATE, 44000, clips)):
            clip, features = audio / f"{split}{number}.flac", audio / f"{split}{number}.npy"
            soundfile.write(clip, rng.normal(0, 0.1, samples), RATE)
            np.save(features, rng.standard_normal((samples // 160, 80), np.float32))
            said = " ".join(rng.choice(list(LETTERS), rng.integers(10, 30)))
            manifest.append(f"{clip.name}\t{samples}")
            letters.append(f"{said} |")
            units.append(" ".join(map(str, rng.integers(10, size=samples // 320))))
            table.append(f"{number}\t{features}\t{samples // 160}\t{said}\tx")
        for suffix, lines in {"tsv": manifest, "ltr": letters, "km": units}.items():
            _write(folder / f"sp/{split}.{suffix}", lines)
        _write(folder / f"s2t/{split}.tsv", table)
    for name in ("sp/dict.ltr.txt", "s2t/dict.txt"):
        _write(folder / name, (f"{letter} 1" for letter in LETTERS))
    _write(folder / "sp/dict.km.txt", (f"{unit} 1" for unit in range(10)))
    settings = ["input_channels: 1", "input_feat_per_channel: 80", "vocab_filename: dict.txt"]
    _write(folder / "s2t/config.yaml", settings)
