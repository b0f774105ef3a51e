"""From Criteo's text to fixed-size records, a chunk at a time."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.data import record_type
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.files.text_files import find, read_lines, split_fields, whole_number

DENSE, TABLES = 13, 26
_LINES_AT_ONCE = 100_000
_DAYS = 7
_FIELDS = 1 + DENSE + TABLES
_DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon"}
_HASH = re.compile("[0-9a-fA-F]{0,8}")
_PLAIN_ROW = re.compile(
    "\t".join(["[01]", *["(?:-?[0-9]{1,18})?"] * DENSE, *[_HASH.pattern] * TABLES])
)


class Numbering:
    """Numbers values by their first appearance, in 8 bytes for each distinct one."""

    def __init__(self) -> None:
        self.values, self._numbers = np.zeros(0, np.uint32), np.zeros(0, np.int32)

    def __call__(self, column: np.ndarray) -> np.ndarray:
        distinct, first, inverse = np.unique(column, return_index=True, return_inverse=True)
        places = self.values.searchsorted(distinct)
        new = places == self.values.searchsorted(distinct, "right")
        numbers = len(self.values) + first[new].argsort().argsort()
        self.values = np.insert(self.values, places[new], distinct[new])
        self._numbers = np.insert(self._numbers, places[new], numbers)
        return self._numbers[self.values.searchsorted(distinct)][inverse]


def _value(place: int, field: str) -> int | None:
    if place > DENSE:
        return int(field or "0", 16) if _HASH.fullmatch(field) else None
    value = whole_number(field) if field or not place else 0
    allowed = range(1 - 10**18, 10**18) if place else range(2)
    return value if value is not None and value in allowed else None


def parse_line(
    path: Path, number: int, line: str, delimiter: str = "\t", width: int = _FIELDS
) -> list[int]:
    """`width` counts the empty columns that a spreadsheet adds to every row."""
    if delimiter == "\t" and width == _FIELDS and _PLAIN_ROW.fullmatch(line):
        fields = line.split("\t")  # Criteo's own form, which has up to billions of rows.
        numbers, hashes = fields[: 1 + DENSE], fields[1 + DENSE :]
        return [int(x or 0) for x in numbers] + [int(x or "0", 16) for x in hashes]
    fields = split_fields(line, delimiter)
    values = [_value(place, field) for place, field in enumerate(fields[:_FIELDS])]
    if len(fields) != width or any(fields[_FIELDS:]):
        expected = _FIELDS if len(fields) == width else width
        problem = f"it has {len(fields)} {_DELIMITERS[delimiter]}-separated fields, not {expected}"
    elif None in values:
        place = values.index(None)
        form = "up to 8 hex digits" if place > DENSE else "a whole number or empty"
        problem = f"field {place + 1} is {fields[place][:20]!r}, not {form if place else '0 or 1'}"
    else:
        return [value or 0 for value in values]
    raise UsageError(
        f"{path}, line {number}: {problem}. Mend or remove the line; a row is a label, "
        f"{DENSE} integers and {TABLES} hashes."
    )


def _rows(path: Path) -> Iterator[list[int]]:
    """The first row sets the form for all, so that a stray delimiter cannot shift a row."""
    delimiter, width = "\t", 0
    lines = tqdm(read_lines(path, lone_returns=True), path.name, unit=" lines", disable=None)
    for number, line in enumerate(lines, 1):
        if not line.strip(',;" \t'):
            continue
        if not width:
            delimiter = max(_DELIMITERS, key=line.count)
            first = split_fields(line, delimiter)
            width = max(_FIELDS, len(first))
            if first[0].lower() in ("label", "click", "target"):
                continue
        yield parse_line(path, number, line, delimiter, width)


def prepare_criteo(path: Path, out: Path, max_index: int | None) -> None:
    path, columns, total = find(path), [Numbering() for _ in range(TABLES)], 0
    with (
        new_folder(out, "criteo") as (folder, description),
        (folder / "rows.bin").open("wb") as file,
    ):
        rows = _rows(path)
        while chunk := list(itertools.islice(rows, _LINES_AT_ONCE)):
            values = np.array(chunk, np.int64)
            records = np.zeros(len(values), record_type(DENSE, TABLES, 1))
            records["target"] = values[:, 0]
            records["dense"] = np.log1p(values[:, 1 : 1 + DENSE].clip(min=0))
            for table, numbering in enumerate(columns):
                hashes = values[:, 1 + DENSE + table] % (max_index or 2**32)
                records["indices"][:, table, 0] = numbering(hashes.astype(np.uint32))
            file.write(records.tobytes())
            total += len(records)
        last_day = total // _DAYS
        if last_day < 2:
            raise UsageError(f"{path} has {total} lines; it takes {2 * _DAYS} to hold some out")
        held_out, valid = total - last_day, total - last_day // 2
        description |= {
            "dense_width": DENSE,
            "bag": 1,
            "table_sizes": [len(column.values) for column in columns],
            "splits": {"train": [0, held_out], "test": [held_out, valid], "valid": [valid, total]},
        }
    print(f"wrote {out}: {total} rows, and tables of {sum(description['table_sizes'])} rows in all")
