"""From tables of texts and labels to the folder that `--task sentence_prediction` reads."""

import collections
import contextlib
import json
import math
import re
import tempfile
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from fairseq.data import Dictionary, indexed_dataset

from fairseq_tpu.errors import UsageError
from fairseq_tpu.prepared_folder import new_folder
from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.table import Table, tidied
from fairseq_tpu.preparing.text import Encoder, TextJob
from fairseq_tpu.text_files import find, whole_number

_NO_TEXT = ("", "id", "idx", "index")
_RESERVED = (*Dictionary().symbols, "<mask>")


@dataclass(frozen=True)
class Columns:
    texts: Sequence[str]
    """Without any, those that are left."""
    labels: Sequence[str]
    has_header: bool
    regression: bool


class _Fields(Text):
    """Stored as JSON, since a byte-level tokenizer keeps line breaks and every space."""

    def lines(self) -> Iterator[str]:
        return map(json.loads, super().lines())


@dataclass
class _Split:
    path: Path
    names: list[str]
    """Of the texts' columns."""
    texts: list[Text]
    labels: list[tuple[int, list[str]]]
    """With their lines. A test split may have none."""


def _places(table: Table, names: Sequence[str], flag: str) -> list[int]:
    places = []
    for name in names:
        if (place := table.column(name)) is None:
            raise UsageError(
                f"{table.path} has no column {name!r}. Give {flag} one of {table.described()}; "
                "for a table that starts with an example, add --no-header."
            )
        places.append(place)
    return places


def _text_places(table: Table, columns: Columns, labels: list[int]) -> list[int]:
    places = _places(table, columns.texts, "--text") or [
        place
        for place, name in enumerate(table.names)
        if place not in labels and not (columns.has_header and name.lower() in _NO_TEXT)
    ]
    if len(places) not in (1, 2) or set(places) & set(labels):
        raise UsageError(
            f"give --text one or two columns of {table.path}, other than the label's; it has "
            f"{table.described()}"
        )
    return places


def _read(split: str, path: Path, columns: Columns, scratch: Path) -> _Split:
    table = Table.open(find(path), columns.has_header)
    unlabelled = split == "test" and table.column(columns.labels[0]) is None
    of_labels = [] if unlabelled else _places(table, columns.labels, "--label")
    of_texts = _text_places(table, columns, of_labels)
    if split == "train" and columns.has_header:
        print(f"the text is in {' and '.join(repr(table.names[n]) for n in of_texts)}")
    copies = [scratch / f"{split}{place}" for place in range(len(of_texts))]
    labels, empty = [], set(of_texts)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(copy.open("w")) for copy in copies]
        for number, fields in table.rows():
            for file, place in zip(files, of_texts, strict=True):
                file.write(json.dumps(fields[place]) + "\n")
            empty = {place for place in empty if not fields[place].strip()}
            labels.append((number, [tidied(fields[place]) for place in of_labels]))
    if not labels:
        raise UsageError(f"{table.path} has a header and no example; see --no-header")
    if empty:
        raise UsageError(f"column {min(empty) + 1} of {table.path} has no text; see --text")
    texts: list[Text] = [_Fields(table.path, copy, len(labels), len(labels)) for copy in copies]
    # Public test sets keep their labels to themselves, and leave the column empty or at -1.
    hidden = split == "test" and {"".join(own) for _, own in labels} in ({""}, {"-1"})
    return _Split(table.path, [table.names[n] for n in of_texts], texts, [] if hidden else labels)


def _is_finite(field: str) -> bool:
    try:
        return math.isfinite(float(field))
    except ValueError:
        return False


def _write_values(splits: dict[str, _Split], folder: Path) -> None:
    for name, split in splits.items():
        for number, values in split.labels:
            for value in (value for value in values if not _is_finite(value)):
                raise UsageError(f"{split.path}, line {number}: {value[:60]!r} is not a number")
        if split.labels:
            lines = (" ".join(str(float(x)) for x in values) + "\n" for _, values in split.labels)
            (folder / f"{name}.label").write_text("".join(lines))


def _class_of(split: _Split, number: int, label: str) -> str:
    if not label or label in _RESERVED:
        raise UsageError(f"{split.path}, line {number}: {label!r} cannot be a label")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # As pandas writes a column of integers.


def _warn_of_twins(train: _Split) -> None:
    """They stay apart, since `A` and `a` may really be two classes."""
    lines = {_class_of(train, n, label): n for n, (label,) in reversed(train.labels)}
    firsts: dict[str, str] = {}
    for name in sorted(lines, key=lines.__getitem__):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := firsts.setdefault(plain, name)) != name:
            print(
                f"warning: {train.path}, line {lines[name]}: {name!a} and {first!a} become two "
                "classes; if they are one, spell them alike"
            )


def _in_order(classes: Collection[str], model: Path | None) -> list[str]:
    """A head that knows these classes keeps their numbers."""
    if model and (path := model / "label" / "dict.txt").exists():
        known = Dictionary.load(str(path)).symbols[len(Dictionary()) :]
        if set(known) == set(classes):
            return known
    return sorted(classes, key=lambda name: (whole_number(name) or 0, name))


def _write_classes(splits: dict[str, _Split], folder: Path, model: Path | None) -> int:
    train, names = splits["train"], Dictionary()
    counts = collections.Counter(_class_of(train, n, label) for n, (label,) in train.labels)
    if len(counts) == 1 or len(counts) > max(20, len(train.labels) / 2):
        raise UsageError(
            f"{train.path} has {len(counts)} different labels in {len(train.labels)} rows; see "
            "--label, or add --regression for scores"
        )
    _warn_of_twins(train)
    for name in _in_order(counts, model):
        print(f"class {len(names) - names.nspecial}: {name} ({counts[name]} examples)")
        names.add_symbol(name, counts[name])
    names.save(str(folder / "dict.txt"))
    for name, split in ((name, split) for name, split in splits.items() if split.labels):
        builder = indexed_dataset.make_builder(f"{folder / name}.bin", "mmap", len(names))
        for number, (label,) in split.labels:
            if (own := _class_of(split, number, label)) not in counts:
                raise UsageError(
                    f"{split.path}, line {number}: {train.path} has no example of {label[:60]!r}"
                )
            builder.add_item(torch.tensor([names.index(own), names.eos()]))
        builder.finalize(f"{folder / name}.idx")
    return len(counts)


def prepare_classification(job: TextJob, columns: Columns) -> None:
    if len(columns.labels) > 1 and not columns.regression:
        raise UsageError("--label names several columns, which only --regression can have")
    with (
        new_folder(job.out, "classification") as (folder, _),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        train = _read("train", job.splits["train"], columns, Path(scratch))
        if not columns.texts and all(train.names) and len(set(train.names)) == len(train.names):
            columns = replace(columns, texts=train.names)  # Another file may have another order.
        splits = {
            name: train if name == "train" else _read(name, path, columns, Path(scratch))
            for name, path in job.splits.items()
        }
        for split in (split for split in splits.values() if len(split.texts) != len(train.texts)):
            raise UsageError(f"{split.path} and {train.path} have other columns; name the --text")
        (folder / "label").mkdir()
        if columns.regression:
            _write_values(splits, folder / "label")
            flags = f"--regression-target --num-classes {len(columns.labels)}"
        else:
            flags = f"--num-classes {_write_classes(splits, folder / 'label', job.vocab_from)}"
        encoder = Encoder(job, train.texts, folder)
        for name, split in splits.items():
            for place, text in enumerate(split.texts):
                encoder.binarize(text, folder / f"input{place}" / name, name == "train")
        for home in (folder, *folder.glob("input?")):
            encoder.save_dictionary(home / "dict.txt")
    print(f"wrote {job.out}, with a dictionary of {len(encoder.dictionary)} entries; use {flags}")
