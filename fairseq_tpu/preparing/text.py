"""From raw text through SentencePiece to fairseq's binary files."""

import contextlib
import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq.data import Dictionary, indexed_dataset
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files
from fairseq_tpu.prepared_folder import new_folder
from fairseq_tpu.preparing.corpus import Text, aligned, survey
from fairseq_tpu.text_files import find

_SENTENCES_FOR_PIECES = 5_000_000
_LINES_AT_ONCE = 10_000
_LONGEST_SENTENCE = 4192
"""In bytes. SentencePiece learns nothing from a longer one, and does not say so."""
_PASSAGE = re.compile(r".{1,500}(?: |$)|.{500}")


@dataclass(frozen=True)
class TextJob:
    splits: dict[str, Path]
    out: Path
    vocab_size: int
    vocab_from: Path | None

    def file(self, split: str, language: str) -> Path:
        return find(Path(f"{self.splits[split]}.{language}"))


def _sentences(texts: Sequence[Text]) -> Iterator[str]:
    """No piece spans a space, so cutting a document at spaces changes no count.

    A higher limit would not do: the trainer aborts on a long run of text without spaces.
    """
    for text in texts:
        for line in filter(None, text.lines()):
            # It also skips a sentence with this character, its own mark for an unknown one.
            line = line.replace("\N{LOWER FIVE EIGHTHS BLOCK}", " ")
            yield from _PASSAGE.findall(line) if len(line.encode()) > _LONGEST_SENTENCE else [line]


def _learn_pieces(texts: Sequence[Text], size: int, model: Path) -> None:
    print(f"learning up to {size} pieces", file=sys.stderr)
    sentencepiece.set_random_generator_seed(1)
    try:
        with model.open("wb") as writer:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=_sentences(texts),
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
        raise UsageError(f"SentencePiece cannot learn from {texts[0].path}: {error}") from None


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
            _learn_pieces(training, job.vocab_size, folder / tokenizer_files.PIECES)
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
            line.ids for line in tokenizer.encode_batch(lines, add_special_tokens=False)
        ]

    def binarize(self, text: Text, prefix: Path, training: bool) -> None:
        prefix.parent.mkdir(exist_ok=True)
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(self.dictionary))
        counts = np.zeros_like(self._counts)
        lines = iter(tqdm(text.lines(), text.path.name, text.length, unit=" lines", disable=None))
        while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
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


def _prepare(
    job: TextJob,
    kind: str,
    files: Mapping[tuple[str, str], Path],
    dictionaries: Sequence[str],
    lists: Mapping[str, str] | None = None,
) -> None:
    """`files` maps a split and the name of its binary files to the text, a pair's sides in turn."""
    with (
        new_folder(job.out, kind) as (folder, _),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        texts = dict(zip(files, survey(list(files.values()), Path(scratch)), strict=True))
        sides = list(texts) if kind in ("translation", "pairs") else []
        for source, target in zip(sides[::2], sides[1::2], strict=True):
            texts[source], texts[target] = aligned(texts[source], texts[target])
        training = [text for (split, _), text in texts.items() if split == "train"]
        if kind == "pairs":  # Several may share a file.
            training = list({text.path: text for text in training}.values())
        encoder = Encoder(job, training, folder)
        for (split, name), text in texts.items():
            encoder.binarize(text, folder / name, split == "train")
        for name in dictionaries:
            encoder.save_dictionary(folder / name)
        for name, content in (lists or {}).items():
            (folder / name).write_text(content + "\n", encoding="utf-8")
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


def _files_of_pair(job: TextJob, split: str, source: str, target: str) -> list[Path]:
    """The pair's own files, in either direction, or else the languages' files."""
    for infix in (f"{source}-{target}.", f"{target}-{source}.", ""):
        found = []
        for side in (source, target):
            with contextlib.suppress(UsageError):
                found.append(job.file(split, infix + side))
        if found:
            return [job.file(split, infix + side) for side in (source, target)]
    prefix = job.splits[split]
    raise UsageError(f"there is no file {prefix}.{source}-{target}.{source}, nor {prefix}.{source}")


def prepare_pairs(job: TextJob, pairs: Sequence[str]) -> None:
    files: dict[tuple[str, str], Path] = {}
    for pair in pairs:
        if pair.count("-") != 1 or pairs.count(pair) > 1:
            raise UsageError(f"--lang-pairs must name {pair!r} once, as SOURCE-TARGET")
        _check_languages(sides := pair.split("-"))
        for split in job.splits:
            names = ((split, f"{split}.{pair}.{side}") for side in sides)
            files.update(zip(names, _files_of_pair(job, split, *sides), strict=True))
    languages = sorted({side for pair in pairs for side in pair.split("-")})
    lists = {"langs.txt": "\n".join(languages), "pairs.txt": ",".join(pairs)}
    _prepare(job, "pairs", files, [f"dict.{language}.txt" for language in languages], lists)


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
