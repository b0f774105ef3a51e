"""The header and rows of a table: CSV, TSV or JSON Lines."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.json_lines import is_json, records
from fairseq_tpu.files.text_files import LONGEST_LINE
from fairseq_tpu.preparing import glue
from fairseq_tpu.preparing.delimited import Row, quoted_rows, tabs_are_quoted
from fairseq_tpu.preparing.inputs import Input

_DELIMITERS = "\t;,|"
"""The first of those that fit alike is taken: in `good;0,5`, the comma is a decimal one."""
_FIRST_LINES = 30
_HINT = re.compile(r'"?sep=(.)"?[\t,;]*')


class NoText(str):
    """Stands for what JSON has and a spreadsheet has not: null, a missing key, or a list."""


def tidied(field: str) -> str:
    return " ".join(field.split())


def folded(name: str) -> str:
    """The same for `gold_label`, `Gold Label` and `goldLabel`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    """Empty strings, if it has no header."""
    rows: Callable[[], Iterator[Row]]
    delimiter: str = ""

    def column(self, wanted: str) -> int | None:
        for spelling in (str, folded):
            places = [n for n, name in enumerate(self.names) if spelling(name) == spelling(wanted)]
            if len(places) > 1:
                raise UsageError(f"{self.path} has {len(places)} columns {wanted!r}; rename one")
            if places:
                return places[0]
        return None

    def described(self, places: Sequence[int] = ()) -> str:
        return ", ".join(
            f"{n + 1} ({self.names[n][:30]})" if self.names[n] else str(n + 1)
            for n in places or range(len(self.names))
        )


def _cell(value: Any) -> str:
    if value is None or isinstance(value, list):
        return NoText("" if value is None else json.dumps(value))
    return value if isinstance(value, str) else json.dumps(value)


def _json_table(file: Input) -> Table:
    names = list({key: None for _, record in records(file.path, file.lines()) for key in record})

    def rows() -> Iterator[Row]:
        for number, record in records(file.path, file.lines()):
            yield number, [_cell(record.get(name)) for name in names]

    return Table(file.path, names, rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _by_names(head: list[str], delimiters: str, known: set[str]) -> tuple[int, str] | None:
    """The first line that has most of the names that we look for, and its delimiter."""
    counts = {
        (place, delimiter): len({folded(cell) for cell in _cells(line, delimiter)} & known)
        for place, line in enumerate(head)
        for delimiter in delimiters
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _by_shape(head: list[str], delimiters: str) -> tuple[int, str]:
    """The first line of several cells, and the delimiter under which most rows are as wide."""
    for place, line in enumerate(head):
        fitting = [x for x in delimiters if sum(map(bool, _cells(line, x))) > 1]
        if fitting:
            widths = {x: [len(_cells(row, x)) for row in head[place:]] for x in fitting}
            return place, max(fitting, key=lambda x: widths[x].count(widths[x][0]))
    return 0, delimiters[0]


def _start(file: Input, has_header: bool, known: set[str]) -> tuple[int, str, bool]:
    """The lines above the table, its delimiter, and whether it begins with a header."""
    numbered = ((n, line) for n, line in enumerate(file.lines()) if line.strip(_DELIMITERS + ' "'))
    head = dict(itertools.islice(numbered, _FIRST_LINES))
    delimiters = _DELIMITERS
    if hint := _HINT.fullmatch(next(iter(head.values()), "")):
        delimiters = hint[1]
        del head[min(head)]
    if not head:
        raise UsageError(f"{file.path} has no text")
    numbers, lines = list(head), list(head.values())
    if glue.is_cola(lines):
        return numbers[0], "\t", False
    if glue.is_cola_test(lines[0]):  # Even with --no-header, which its other splits may be given.
        return numbers[0], "\t", True
    if has_header and (found := _by_names(lines, delimiters, known)):
        place, delimiter = found
        # A single column shows no delimiter, but a CSV's is quoted all the same.
        is_csv = len(_cells(lines[place], delimiter)) == 1 and ".csv" in file.path.name.lower()
        return numbers[place], "," if is_csv else delimiter, True
    place, delimiter = _by_shape(lines, delimiters)
    return numbers[place if has_header else 0], delimiter, has_header


def open_table(file: Input, has_header: bool, known: set[str]) -> Table:
    """`known` are the folded names by which the header is told from a title above it."""
    if is_json(file.path, file.first_line()):
        return _json_table(file)
    csv.field_size_limit(LONGEST_LINE)  # It holds for every reader in the process.
    above, delimiter, has_header = _start(file, has_header, known)
    if above:
        print(f"{file.path}: the table starts on line {above + 1}")

    def lines() -> Iterator[str]:
        return itertools.islice(file.lines(), above, None)

    quoted = delimiter != "\t" or tabs_are_quoted(file.path, lines(), has_header)

    def all_rows() -> Iterator[Row]:
        if quoted:
            rows = quoted_rows(file.path, lines(), delimiter, above + 1)
        else:
            rows = enumerate((line.split("\t") for line in lines()), above + 1)
        for number, fields in rows:
            if any(field.strip() for field in fields):
                yield number, fields

    _, first = next(all_rows())
    if has_header:
        names = list(map(tidied, first))
    else:
        names = glue.COLA if glue.is_cola(["\t".join(first)]) else [""] * len(first)
    broken: set[int] = set()

    def rows() -> Iterator[Row]:
        known_broken = len(broken)
        for number, fields in all_rows():
            if has_header and fields == first:  # Also where files were joined.
                continue
            if (fitted := glue.fitted(names, fields)) is None:
                broken.add(number)
            elif len(fitted) < len(names) or any(map(tidied, fitted[len(names) :])):
                fix = "put a text that holds the separator in quotation marks"
                raise UsageError(
                    f"{file.path}, line {number} has {len(fields)} columns, and line {above + 1} "
                    f"has {len(names)}; mend or remove the line"
                    + (f", and {fix}" if quoted and len(fields) > len(names) else "")
                )
            else:
                # As in fairseq's script for GLUE, whose SST-2 ends each sentence with a space.
                yield number, [x.strip() for x in fitted] if delimiter == "\t" else fitted
        if len(broken) > known_broken:
            print(
                f"{file.path}: skipping {len(broken)} broken rows, as fairseq's script for QQP "
                f"does; the first is on line {min(broken)}"
            )

    return Table(file.path, names, rows, delimiter)
