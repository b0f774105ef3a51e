"""The rows of a CSV or TSV file, and whether its quotation marks are text."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from fairseq_tpu.errors import UsageError

Row = tuple[int, list[str]]
"""The number of its first line, and its fields."""


def quoted_rows(path: Path, lines: Iterable[str], delimiter: str, start: int) -> Iterator[Row]:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    number = start
    try:
        for fields in reader:
            yield number, fields
            number = start + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: {error}. Close each quoted field, and double the quotation "
            "marks within it."
        ) from None


def _as_written(lines: Iterable[str]) -> Iterator[tuple[list[str], list[tuple[str, bool]]]]:
    """Each row's lines, and its fields as a CSV reader gets them, with whether they were quoted."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line + "\n")
            yield taken[-1]

    for fields in csv.reader(noted(), delimiter="\t", strict=True):
        written, place, row = "".join(taken), 0, []
        for field in fields:
            row.append((field, quoted := written.startswith('"', place)))
            place += len(field) + 1 + quoted * (2 + field.count('"'))
        yield taken, row
        taken.clear()


def tabs_are_quoted(path: Path, lines: Iterable[str], has_header: bool) -> bool:
    """Whether a CSV writer made this TSV. If not, each quotation mark is text.

    Every writer quotes a field with a quotation mark, a tab or a line break in it. Excel also
    quotes those with a comma, and other writers all of a column. None quotes only some of its
    plain sentences.
    """
    habits: dict[tuple[int, bool], bool] = {}
    consistent, escapes, width = True, False, 0
    try:
        for number, (written, row) in enumerate(_as_written(lines)):
            is_header, width = has_header and not number, width or len(row)
            if is_header and any(quoted for _, quoted in row):
                return True
            # Two stray marks, as in `"Yes` and `no"`, would join whole rows into one.
            if len(written) > 1 and all(line.count("\t") == width - 1 > 0 for line in written):
                return False
            for place, (field, quoted) in enumerate(() if is_header else row):
                if any(mark in field for mark in '"\t\n'):
                    if not quoted:
                        return False
                    escapes = True
                elif field:
                    kind = (place, "," in field or ";" in field)
                    consistent &= habits.setdefault(kind, quoted) == quoted
    except csv.Error:
        return False
    always = [place for (place, has_comma), quoted in habits.items() if quoted and not has_comma]
    if has_header and always and consistent and not escapes:
        raise UsageError(
            f"{path}: every text of column {always[0] + 1} is in quotation marks and its header is "
            "not, so they may belong to the text. Quote the header too if they do not; if they do, "
            "save the table as CSV or JSON Lines."
        )
    return consistent or escapes
