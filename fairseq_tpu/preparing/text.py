"""From raw text through SentencePiece to fairseq's binary files."""

import itertools
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq.data import Dictionary, indexed_dataset
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.folder import new_folder
from fairseq_tpu.text_files import find, read_lines

MODEL = "sentencepiece.model"
_SENTENCES_FOR_PIECES = 5_000_000
_LINES_AT_ONCE = 10_000


@dataclass(frozen=True)
class TextJob:
    splits: dict[str, Path]
    out: Path
    vocab_size: int
    vocab_from: Path | None

    def file(self, split: str, language: str) -> Path:
        return find(Path(f"{self.splits[split]}.{language}"))


def _count_lines(path: Path) -> int:
    count = sum(1 for _ in read_lines(path))
    if not count:
        raise UsageError(f"{path} has no text")
    return count


def _learn_pieces(files: Sequence[Path], size: int, model: Path) -> None:
    print(f"learning up to {size} pieces", file=sys.stderr)
    sentencepiece.set_random_generator_seed(1)
    try:
        with model.open("wb") as writer:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(line for file in files for line in read_lines(file) if line),
                model_writer=writer,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=0.99995,
                input_sentence_size=_SENTENCES_FOR_PIECES,
                # fairseq's order, so that a piece has one number in both.
                bos_id=0,
                pad_id=1,
                eos_id=2,
                unk_id=3,
                minloglevel=2,
            )
    except RuntimeError as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise UsageError(
                f"--vocab-size {size} cannot hold the text's characters; use {needed[1]} or more"
            ) from None
        raise UsageError(f"SentencePiece cannot learn from {files[0]}: {error}") from None


class _Encoder:
    def __init__(self, job: TextJob, training_files: Sequence[Path], folder: Path) -> None:
        self._given = None
        if job.vocab_from is None:
            _learn_pieces(training_files, job.vocab_size, folder / MODEL)
        else:
            dictionaries = {path.read_bytes(): path for path in job.vocab_from.glob("dict*.txt")}
            if len(dictionaries) > 1:
                raise UsageError(
                    f"--vocab-from {job.vocab_from} has different dictionaries; it needs "
                    "a joint one"
                )
            self._given = next(iter(dictionaries.values()), None)
            models = [job.vocab_from / MODEL, *sorted(job.vocab_from.glob("*.model"))]
            model = next((path for path in models if path.exists()), None)
            if self._given is None or model is None:
                raise UsageError(f"--vocab-from {job.vocab_from} must hold {MODEL} and dict.txt")
            shutil.copyfile(model, folder / MODEL)
        self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / MODEL))
        pieces = self._pieces.id_to_piece(list(range(len(self._pieces))))
        self.dictionary = Dictionary.load(str(self._given)) if self._given else Dictionary()
        for piece in () if self._given else pieces:
            self.dictionary.add_symbol(piece, n=0)
        self._indices = np.array([self.dictionary.index(piece) for piece in pieces])
        self._counts = np.zeros(len(self.dictionary), np.int64)

    def binarize(self, file: Path, lines: int, prefix: Path, training: bool) -> None:
        prefix.parent.mkdir(exist_ok=True)
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(self.dictionary))
        counts = np.zeros_like(self._counts)
        text = iter(tqdm(read_lines(file), file.name, lines, unit=" lines", disable=None))
        while chunk := list(itertools.islice(text, _LINES_AT_ONCE)):
            sentences = [
                np.append(self._indices[ids], self.dictionary.eos())
                for ids in self._pieces.encode(chunk)
            ]
            for sentence in sentences:
                builder.add_item(torch.from_numpy(sentence))
            counts += np.bincount(np.concatenate(sentences), minlength=len(counts))
        builder.finalize(f"{prefix}.idx")
        if training:
            self._counts += counts
        unknown = counts[self.dictionary.unk()] / counts.sum()
        print(f"{file}: {lines} lines, {counts.sum()} tokens, {unknown:.2%} unknown")

    def save_dictionary(self, path: Path) -> None:
        if self._given:
            shutil.copyfile(self._given, path)
        else:
            self.dictionary.count = self._counts.tolist()
            self.dictionary.save(str(path))


def _prepare(
    job: TextJob, kind: str, files: Mapping[tuple[str, str], Path], dictionaries: Sequence[str]
) -> None:
    """`files` maps a split and the name of its binary files to the text."""
    with new_folder(job.out, kind) as (folder, _):
        lines = {file: _count_lines(file) for file in files.values()}
        for split in job.splits if kind == "translation" else ():
            source, target = (file for (own, _), file in files.items() if own == split)
            if lines[source] != lines[target]:
                raise UsageError(
                    f"{source} has {lines[source]} lines and {target} has {lines[target]}; "
                    "line N of one must translate line N of the other"
                )
        encoder = _Encoder(
            job, [file for (split, _), file in files.items() if split == "train"], folder
        )
        for (split, name), file in files.items():
            encoder.binarize(file, lines[file], folder / name, split == "train")
        for name in dictionaries:
            encoder.save_dictionary(folder / name)
    print(f"wrote {job.out}, with a dictionary of {len(encoder.dictionary)} entries")


def _check_languages(languages: Sequence[str]) -> None:
    for language in languages:
        if not re.fullmatch(r"\w+", language) or languages.count(language) > 1:
            raise UsageError(
                f"the language {language!r} must be named once, with letters, digits and _ alone"
            )


def prepare_translation(job: TextJob, source: str, target: str) -> None:
    _check_languages([source, target])
    files = {
        (split, f"{split}.{source}-{target}.{language}"): job.file(split, language)
        for split in job.splits
        for language in (source, target)
    }
    _prepare(job, "translation", files, [f"dict.{source}.txt", f"dict.{target}.txt"])


def prepare_multilingual(job: TextJob, languages: Sequence[str]) -> None:
    _check_languages(languages)
    files = {
        (split, f"{language}/{split}"): job.file(split, language)
        for split in job.splits
        for language in languages
    }
    _prepare(job, "multilingual", files, ["dict.txt"])


def prepare_monolingual(job: TextJob) -> None:
    files = {(split, split): find(path) for split, path in job.splits.items()}
    _prepare(job, "monolingual", files, ["dict.txt"])
