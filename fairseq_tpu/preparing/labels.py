"""From a table's labels to fairseq's files of classes or scores."""

import collections
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path

import torch
from fairseq.data import Dictionary, indexed_dataset

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.examples import Examples

_RESERVED = (*Dictionary().symbols, "<mask>")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d{1,3})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = re.compile(r"nan|n/?a|<na>|null|\?|#(?:n/a|div/0!|name\?|[a-z]+!)", re.IGNORECASE)
_AS_SPELLED = "or add --classes to take each label as it is spelled"


def _number(label: str) -> float | None:
    label = label.replace("\N{MINUS SIGN}", "-")
    value = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else math.nan
    return value if math.isfinite(value) else None


def _check_separators(split: Examples, all_labels: Collection[str]) -> None:
    """`1,234` is a fraction only if another label shows that the comma is a decimal one."""
    plain = "".join(label for label in all_labels if not _THOUSANDS.fullmatch(label))
    # Semicolons come from the countries in which a point may group thousands.
    is_decimal = {
        ",": "," in plain and "." not in plain,
        ".": "," not in plain and ("." in plain or split.table.delimiter != ";"),
    }
    for number, labels in split.labels:
        for label in labels:
            if _THOUSANDS.fullmatch(label) and not is_decimal[label[-4]]:
                whole, rest = label[:-4], label[-3:]
                raise UsageError(
                    f"{split.table.path}, line {number}: {label!r} could be a fraction or a "
                    f"thousand times as much; write {whole}.{rest}0 or {whole}{rest}"
                )


def write_scores(splits: Mapping[str, Examples], folder: Path) -> None:
    all_labels = {x for split in splits.values() for _, labels in split.labels for x in labels}
    for name, split in splits.items():
        for number, labels in split.labels:
            for label in (label for label in labels if _number(label) is None):
                raise UsageError(
                    f"{split.table.path}, line {number}: {label[:60]!r} is not a number such as "
                    "1234.5; mend or remove the line"
                )
        _check_separators(split, all_labels)
        if split.labels:
            lines = (" ".join(str(_number(x)) for x in xs) + "\n" for _, xs in split.labels)
            (folder / f"{name}.label").write_text("".join(lines))


def _class_of(split: Examples, number: int, label: str) -> str:
    if not label or label in _RESERVED:
        raise UsageError(
            f"{split.table.path}, line {number}: {label!r} cannot be a label; mend or remove "
            "the line"
        )
    # As pandas and spreadsheets write a column of integers.
    if re.fullmatch(r"-?\d+[.,]0+|-?\d(?:\.\d+)?[eE]\+\d\d?", label):
        value = Decimal(label.replace(",", "."))
        return str(int(value)) if value == int(value) else label
    return unicodedata.normalize("NFC", label)


def _check_classes(path: Path, counts: Mapping[str, int], lines: Mapping[str, int]) -> None:
    """Each of these would be a class that nobody meant."""
    numbers = {name: value for name in counts if (value := _number(name)) is not None}
    rows = sum(counts.values())
    if len(counts) > max(20, rows / 2):
        raise UsageError(
            f"{path} has {len(counts)} different labels in {rows} rows; see --label, add "
            f"--regression for scores, {_AS_SPELLED}"
        )
    among_numbers = len(numbers) > max(1, len(counts) / 2)
    firsts: dict[str | float, str] = {}
    for name in counts:
        plain = numbers.get(name, unicodedata.normalize("NFKC", name).casefold().rstrip("."))
        rare = counts[name] == 1 and len(counts) > 2
        if (first := firsts.setdefault(plain, name)) != name:
            problem = f"and {first!a} would be two classes; spell them alike,"
        elif among_numbers and numbers.get(name, 0) % 1:
            problem = "looks like a score; add --regression,"
        elif _MISSING.fullmatch(name) or (among_numbers and name.lower() in ("none", "-", "inf")):
            problem = "looks like a missing label; mend or remove the line,"
        elif among_numbers and rare and name not in numbers:
            problem = "stands alone among numbers; mend or remove the line,"
        elif rare and name.lower() in ("label", "labels", "class", "target", "category"):
            problem = "looks like a header; leave out --no-header,"
        elif name.startswith("[") and name.endswith("]"):
            problem = "is a list, and an example has one class; keep one,"
        else:
            continue
        raise UsageError(f"{path}, line {lines[name]}: {name[:60]!a} {problem} {_AS_SPELLED}")


def _in_order(classes: Collection[str], model: Path | None) -> list[str]:
    """A head that knows these classes keeps their numbers."""
    if model and (path := model / "label" / "dict.txt").exists():
        known = Dictionary.load(str(path)).symbols[len(Dictionary()) :]
        if set(known) == set(classes):
            return known
    return sorted(classes, key=lambda name: (_number(name) or 0, name))


def write_classes(
    splits: Mapping[str, Examples], folder: Path, model: Path | None, as_spelled: bool
) -> int:
    train, names = splits["train"], Dictionary()
    path, counts, lines = train.table.path, collections.Counter[str](), dict[str, int]()
    for number, (label,) in train.labels:
        counts[name := _class_of(train, number, label)] += 1
        lines.setdefault(name, number)
    if len(counts) == 1:
        raise UsageError(f"every example of {path} has the label {name[:60]!r}; see --label")
    if not as_spelled:
        _check_classes(path, counts, lines)
    for name in _in_order(counts, model):
        print(f"class {len(names) - names.nspecial}: {name} ({counts[name]} examples)")
        names.add_symbol(name, counts[name])
    names.save(str(folder / "dict.txt"))
    for name, split in ((name, split) for name, split in splits.items() if split.labels):
        builder = indexed_dataset.make_builder(f"{folder / name}.bin", "mmap", len(names))
        for number, (label,) in split.labels:
            if (found := _class_of(split, number, label)) not in counts:
                raise UsageError(
                    f"{split.table.path}, line {number}: {path} has no example of {label[:60]!r}"
                )
            builder.add_item(torch.tensor([names.index(found), names.eos()]))
        builder.finalize(f"{folder / name}.idx")
    return len(counts)
