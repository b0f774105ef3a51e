"""The columns of a CSV or TSV file, as spreadsheets, pandas and GLUE write it."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.text_files import all_lines, split_fields

Row = tuple[int, list[str]]
"""The number of its first line, and its fields."""

_LONGEST_FIELD = 2**30


def tidied(field: str) -> str:
    return " ".join(field.split())


def _tab_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Here a quotation mark often belongs to the text, and is never closed."""
    width = 0
    for number, line in enumerate(lines, 1):
        fields = split_fields(line)
        width = width or len(fields)
        yield number, line.split("\t") if len(fields) < width else fields


def _quoted_rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    ended = (line + "\n" for line in lines)
    reader, number = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True), 1
    try:
        for fields in reader:
            yield number, fields
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: {error}. Close each quoted field, and double the quotation "
            "marks within it."
        ) from None


def _rows(path: Path) -> Iterator[Row]:
    ahead, lines = itertools.tee(all_lines(path, lone_returns=True))
    first = next(filter(None, ahead), "")
    del ahead
    delimiter = max(",;", key=lambda mark: len(split_fields(first, mark)))
    for number, fields in (
        _tab_rows(lines) if "\t" in first else _quoted_rows(path, lines, delimiter)
    ):
        if any(field.strip() for field in fields):
            yield number, fields


@dataclass
class Table:
    path: Path
    names: list[str]
    """Empty strings, if it has no header."""
    _rest: Iterator[Row]

    @classmethod
    def open(cls, path: Path, has_header: bool) -> "Table":
        rows = _rows(path)
        if (first := next(rows, None)) is None:
            raise UsageError(f"{path} has no text")
        if has_header:
            return cls(path, list(map(tidied, first[1])), rows)
        return cls(path, [""] * len(first[1]), itertools.chain([first], rows))

    def column(self, wanted: str) -> int | None:
        """By its name, or by its number from 1."""
        for names, name in ((self.names, wanted), (map(str.lower, self.names), wanted.lower())):
            if name in (names := list(names)):
                return names.index(name)
        return (
            int(wanted) - 1 if wanted.isdecimal() and 0 < int(wanted) <= len(self.names) else None
        )

    def described(self) -> str:
        return ", ".join(f"{n} ({x[:30]})" if x else str(n) for n, x in enumerate(self.names, 1))

    def rows(self) -> Iterator[Row]:
        for number, fields in self._rest:
            if len(fields) < len(self.names) or any(map(tidied, fields[len(self.names) :])):
                raise UsageError(
                    f"{self.path}, line {number} has {len(fields)} columns, and the first row has "
                    f"{len(self.names)}; put a text that holds the separator in quotation marks"
                )
            yield number, fields
