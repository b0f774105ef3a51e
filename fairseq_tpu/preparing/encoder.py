"""From texts, through a tokenizer that is learned or given, to fairseq's binary files."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq.data import Dictionary, indexed_dataset
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.pieces import learn_pieces

_LINES_AT_ONCE = 10_000
_CHARACTERS_AT_ONCE = 500_000
"""A tokenizer takes some hundred bytes for each."""
_MANY_UNKNOWN = 0.005
"""A vocabulary that was learned from the text leaves a hundredth of this."""

Split = Callable[[list[str]], list[np.ndarray]]
"""From lines to their tokens' places in a dictionary."""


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


def _pieces_splitter(folder: Path, dictionary: Dictionary) -> Split:
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / files.PIECES))
    places = np.array([dictionary.index(x) for x in model.id_to_piece(list(range(len(model))))])

    def placed(line: str, ids: list[int]) -> np.ndarray:
        if model.unk_id() not in ids:
            return places[ids]
        # SentencePiece spells out what it does not know, and a counted dictionary may have that.
        return np.array([dictionary.index(piece) for piece in model.encode(line, out_type=str)])

    return lambda lines: list(map(placed, lines, model.encode(lines)))


def _hub_splitter(folder: Path, dictionary: Dictionary) -> Split:
    """A text may spell out `<pad>`, or a symbol that only a task appends."""
    tokenizer = files.hub_tokenizer(folder, dictionary)
    ids = np.arange(max(tokenizer.get_vocab().values()) + 1)
    places = np.where((ids < len(dictionary)) & (ids != dictionary.pad()), ids, dictionary.unk())
    return lambda lines: [
        places[line.ids] for line in tokenizer.encode_batch_fast(lines, add_special_tokens=False)
    ]


def splitter(folder: Path, dictionary: Dictionary) -> Split:
    """The folder's tokenizer."""
    is_theirs = files.has_hub_tokenizer(folder)
    return (_hub_splitter if is_theirs else _pieces_splitter)(folder, dictionary)


def _joint_dictionary(folder: Path) -> Path:
    dictionaries = {path.read_bytes(): path for path in folder.glob("dict*.txt")}
    if len(dictionaries) > 1:
        raise UsageError(f"--vocab-from {folder} has different dictionaries; it needs a joint one")
    if not dictionaries or not (files.pieces_in(folder) or files.has_hub_tokenizer(folder)):
        raise UsageError(
            f"--vocab-from {folder} must hold {files.PIECES} and dict.txt, or come from "
            "`fairseq-tpu import`"
        )
    return dictionaries.popitem()[1]


class Encoder:
    def __init__(self, job: TextJob, training: Sequence[Text], folder: Path) -> None:
        self._given = None
        if job.vocab_from is None:
            lines = (line for text in training for line in text.lines())
            learned = learn_pieces(lines, job.vocab_size)
            (folder / files.PIECES).write_bytes(learned)
            model = sentencepiece.SentencePieceProcessor(model_proto=learned)
            self.dictionary = Dictionary()
            for piece in model.id_to_piece(list(range(len(model)))):
                self.dictionary.add_symbol(piece, n=0)
        else:
            self._given = _joint_dictionary(job.vocab_from)
            files.copy_tokenizer(job.vocab_from, folder)
            self.dictionary = Dictionary.load(str(self._given))
        self._split = splitter(folder, self.dictionary)
        self._counts = np.zeros(len(self.dictionary), np.int64)

    def binarize(self, text: Text, prefix: Path, training: bool) -> None:
        prefix.parent.mkdir(exist_ok=True)
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(self.dictionary))
        counts = np.zeros_like(self._counts)
        lines = tqdm(text.lines(), text.path.name, text.length, unit=" lines", disable=None)
        for chunk in chunks(lines):
            sentences = [np.append(ids, self.dictionary.eos()) for ids in self._split(chunk)]
            for sentence in sentences:
                builder.add_item(torch.from_numpy(sentence))
            counts += np.bincount(np.concatenate(sentences), minlength=len(counts))
        builder.finalize(f"{prefix}.idx")
        if training:
            self._counts += counts
        unknown = counts[self.dictionary.unk()] / counts.sum()
        print(f"{text.path}: {text.length} lines, {counts.sum()} tokens, {unknown:.2%} unknown")
        if unknown >= _MANY_UNKNOWN:
            print(
                f"warning: {unknown:.1%} of {text.path} becomes <unk>, which a model can neither "
                f"read nor write. {self._remedy(text)}",
                file=sys.stderr,
            )

    def _remedy(self, text: Text) -> str:
        if not self._given:
            return "Its characters are rare in --train, or absent; add text like it there."
        model = self._given.with_name(files.MODEL)
        words = [str(model) if model.exists() else "CHECKPOINT", "--extend-to", str(text.path)]
        return (
            f"Add the missing pieces to the model with `fairseq-tpu vocab {shlex.join(words)} "
            "--out NEW`, and prepare again with --vocab-from NEW."
        )

    def save_dictionary(self, path: Path) -> None:
        if self._given:
            shutil.copyfile(self._given, path)
        else:
            self.dictionary.count = self._counts.tolist()
            self.dictionary.save(str(path))
