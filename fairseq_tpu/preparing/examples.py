"""The rows of a table that are examples."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.columns import Places
from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.table import NoText, Table, folded, tidied

_SUMMARY = re.compile(
    r"\W*(?:(?:grand |sub-?)?totals?|sum|average|avg|mean|count|summe|gesamt|totale|totaal|somme"
    r"|suma|итого|всего|合计|总计|合計)[\W\d]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Examples:
    table: Table
    texts: list[Text]
    labels: list[tuple[int, list[str]]]
    """With their lines. A test split may have none."""


@dataclass
class _Sum:
    """Of the labels so far, to which a spreadsheet's row of totals is compared."""

    total: float = 0.0
    largest: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total += value
        self.largest = max(self.largest, abs(value))
        self.count += 1

    def equals(self, value: float) -> bool:
        """Only beyond every label, since 0 and 1 often are the sum of those above them."""
        return abs(value) > self.largest > 0 and math.isclose(value, self.total, rel_tol=1e-3)


def _number(label: str) -> float:
    try:
        return float(label.replace(",", "."))
    except ValueError:
        return math.nan


def _without_totals(table: Table, places: Places) -> Iterator[tuple[int, list[str]]]:
    """A row that says `Total` and is one is left out. A last row that may be one is an error."""
    whole, part, doubt = _Sum(), _Sum(), ""
    for number, fields in table.rows():
        text, label = tidied(fields[places.texts[0]][:99]), fields[places.labels[0]].strip()
        said, value = _SUMMARY.fullmatch(text or fields[0][:99]), _number(label)
        if (said or not text) and (whole.equals(value) or part.equals(value)):
            print(f"{table.path}: skipping line {number}, a total of the rows above it")
            part = _Sum()
            continue
        is_mean = not text and whole.count and math.isclose(value, whole.total / whole.count)
        in_doubt = said or (whole.count > 4 and (whole.equals(value) or (is_mean and value % 1)))
        doubt = (doubt or f"line {number}: {text!r} with {label[:30]!r}") if in_doubt else ""
        whole.add(value)
        part.add(value)
        yield number, fields
    if doubt:
        raise UsageError(
            f"{table.path}, {doubt} looks like a summary of the rows above it. Remove it, or move "
            "it up if it is an example."
        )


def _stored(copy: Path) -> Iterator[str]:
    with copy.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _unlabelled_mark(table: Table, places: Places) -> str | None:
    """SNLI and MNLI keep the pairs on which their annotators did not agree."""
    names = [folded(table.names[place]) for place in (*places.texts, *places.labels)]
    if not places.labels or (names[-1] != "goldlabel" and names[:2] != ["premise", "hypothesis"]):
        return None
    labels = {fields[places.labels[0]].strip() for _, fields in table.rows()}
    if "-" in labels and len(labels) > 1:
        return "-"
    return "-1" if "-1" in labels and "2" in labels and labels <= {"-1", "0", "1", "2"} else None


def read_examples(table: Table, places: Places, prefix: Path) -> Examples:
    """The texts go to files as JSON, since a byte-level tokenizer keeps line breaks and spaces."""
    copies = [Path(f"{prefix}{place}") for place in range(len(places.texts))]
    labels, empty, skipped = [], set(places.texts), 0
    mark = _unlabelled_mark(table, places)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(copy.open("w", encoding="utf-8")) for copy in copies]
        for number, fields in _without_totals(table, places) if places.labels else table.rows():
            values = [tidied(fields[place]) for place in places.labels]
            if values == [mark]:
                skipped += 1
                continue
            for file, place in zip(files, places.texts, strict=True):
                if isinstance(fields[place], NoText):
                    raise UsageError(
                        f"{table.path}, line {number}: {table.names[place]!r} is missing or not a "
                        "string; mend or remove the line"
                    )
                file.write(json.dumps(fields[place], ensure_ascii=False) + "\n")
            empty = {place for place in empty if not fields[place].strip()}
            labels.append((number, values))
    if not labels:
        raise UsageError(f"{table.path} has a header and no example; see --no-header")
    if empty:
        raise UsageError(f"column {min(empty) + 1} of {table.path} has no text; see --text")
    if skipped:
        print(f"{table.path}: skipping {skipped} pairs without an agreed label ({mark})")
    count = len(labels)
    texts = [Text(table.path, functools.partial(_stored, copy), count, count) for copy in copies]
    return Examples(table, texts, labels if places.labels else [])
