"""From texts, through a tokenizer that is learned or given, to fairseq's binary files."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq.data import Dictionary, indexed_dataset
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files
from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.pieces import learn_pieces

_LINES_AT_ONCE = 10_000
_CHARACTERS_AT_ONCE = 500_000
"""A tokenizer takes some hundred bytes for each."""


@dataclass(frozen=True)
class TextJob:
    splits: dict[str, Path]
    out: Path
    vocab_size: int
    vocab_from: Path | None


def chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for line in lines:
        if chunk and (len(chunk) == _LINES_AT_ONCE or size + len(line) > _CHARACTERS_AT_ONCE):
            yield chunk
            chunk, size = [], 0
        chunk.append(line)
        size += len(line)
    if chunk:
        yield chunk


def _joint_dictionary(folder: Path) -> Path:
    dictionaries = {path.read_bytes(): path for path in folder.glob("dict*.txt")}
    if len(dictionaries) > 1:
        raise UsageError(f"--vocab-from {folder} has different dictionaries; it needs a joint one")
    if not dictionaries or not (
        tokenizer_files.pieces_in(folder) or tokenizer_files.has_hub_tokenizer(folder)
    ):
        raise UsageError(
            f"--vocab-from {folder} must hold {tokenizer_files.PIECES} and dict.txt, or come from "
            "`fairseq-tpu import`"
        )
    return dictionaries.popitem()[1]


class Encoder:
    def __init__(self, job: TextJob, training: Sequence[Text], folder: Path) -> None:
        self._given = None
        if job.vocab_from is None:
            lines = (line for text in training for line in text.lines())
            (folder / tokenizer_files.PIECES).write_bytes(learn_pieces(lines, job.vocab_size))
        else:
            self._given = _joint_dictionary(job.vocab_from)
            tokenizer_files.copy_tokenizer(job.vocab_from, folder)
        self.dictionary = Dictionary.load(str(self._given)) if self._given else Dictionary()
        if tokenizer_files.has_hub_tokenizer(folder):
            self._use_hub_tokenizer(folder)
        else:
            self._use_pieces(folder)
        self._counts = np.zeros(len(self.dictionary), np.int64)

    def _use_pieces(self, folder: Path) -> None:
        model = sentencepiece.SentencePieceProcessor(
            model_file=str(folder / tokenizer_files.PIECES)
        )
        pieces = model.id_to_piece(list(range(len(model))))
        for piece in () if self._given else pieces:
            self.dictionary.add_symbol(piece, n=0)
        self._indices = np.array([self.dictionary.index(piece) for piece in pieces])
        self._split: Callable[[list[str]], list[list[int]]] = model.encode

    def _use_hub_tokenizer(self, folder: Path) -> None:
        """A text may spell out `<pad>`, or a symbol that only a task appends."""
        dictionary = self.dictionary
        tokenizer = tokenizer_files.hub_tokenizer(folder, dictionary)
        ids = np.arange(max(tokenizer.get_vocab().values()) + 1)
        usable = (ids < len(dictionary)) & (ids != dictionary.pad())
        self._indices = np.where(usable, ids, dictionary.unk())
        self._split = lambda lines: [
            line.ids for line in tokenizer.encode_batch_fast(lines, add_special_tokens=False)
        ]

    def binarize(self, text: Text, prefix: Path, training: bool) -> None:
        prefix.parent.mkdir(exist_ok=True)
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(self.dictionary))
        counts = np.zeros_like(self._counts)
        lines = tqdm(text.lines(), text.path.name, text.length, unit=" lines", disable=None)
        for chunk in chunks(lines):
            sentences = [
                np.append(self._indices[ids], self.dictionary.eos()) for ids in self._split(chunk)
            ]
            for sentence in sentences:
                builder.add_item(torch.from_numpy(sentence))
            counts += np.bincount(np.concatenate(sentences), minlength=len(counts))
        builder.finalize(f"{prefix}.idx")
        if training:
            self._counts += counts
        unknown = counts[self.dictionary.unk()] / counts.sum()
        print(f"{text.path}: {text.length} lines, {counts.sum()} tokens, {unknown:.2%} unknown")

    def save_dictionary(self, path: Path) -> None:
        if self._given:
            shutil.copyfile(self._given, path)
        else:
            self.dictionary.count = self._counts.tolist()
            self.dictionary.save(str(path))
