"""From Criteo's tab-separated text to fixed-size records, a chunk at a time."""

import itertools
import re
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_tpu.dlrm.data import record_type
from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.folder import new_folder
from fairseq_tpu.text_files import find, read_lines

DENSE, TABLES = 13, 26
_LINES_AT_ONCE = 100_000
_DAYS = 7
_FORMS = [("[01]", "0 or 1")]
_FORMS += [("(?:-?[0-9]{1,18})?", "a whole number or empty")] * DENSE
_FORMS += [("[0-9a-fA-F]{0,8}", "up to 8 hex digits")] * TABLES
_LINE = re.compile("\t".join(pattern for pattern, _ in _FORMS))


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


def parse_line(path: Path, number: int, line: str) -> list[int]:
    fields = line.split("\t")
    if not _LINE.fullmatch(line):
        problem = f"it has {len(fields)} tab-separated fields, not {len(_FORMS)}"
        if len(fields) == len(_FORMS):
            place = next(
                n for n, (form, _) in enumerate(_FORMS) if not re.fullmatch(form, fields[n])
            )
            problem = f"field {place + 1} is {fields[place][:20]!r}, not {_FORMS[place][1]}"
        raise UsageError(
            f"{path}, line {number}: {problem}. Mend or remove the line; the format has no header."
        )
    return [int(x or 0) for x in fields[: 1 + DENSE]] + [
        int(x or "0", 16) for x in fields[1 + DENSE :]
    ]


def prepare_criteo(path: Path, out: Path, max_index: int | None) -> None:
    path, columns, total = find(path), [Numbering() for _ in range(TABLES)], 0
    with (
        new_folder(out, "criteo") as (folder, description),
        (folder / "rows.bin").open("wb") as file,
    ):
        lines = enumerate(tqdm(read_lines(path), path.name, unit=" lines", disable=None), 1)
        while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
            values = np.array([parse_line(path, *pair) for pair in chunk if pair[1]], np.int64)
            values = values.reshape(-1, len(_FORMS))
            records = np.zeros(len(values), record_type(DENSE, TABLES, 1))
            records["target"] = values[:, 0]
            records["dense"] = np.log1p(values[:, 1 : 1 + DENSE].clip(min=0))
            for table, (number, hashes) in enumerate(
                zip(columns, values[:, 1 + DENSE :].T, strict=True)
            ):
                records["indices"][:, table, 0] = number(
                    (hashes % (max_index or 2**32)).astype(np.uint32)
                )
            records.tofile(file)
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
        file.flush()
    print(f"wrote {out}: {total} rows, and tables of {sum(description['table_sizes'])} rows in all")
