"""Read JSON Lines: one object on each line, as Hugging Face's data sets are saved."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError

SUFFIXES = (".jsonl", ".ndjson", ".json")
_OBJECT = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:|\s*(?:\[\s*\{?|\{)\s*$')
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_json(path: Path, first_line: str) -> bool:
    """By its name or, since a pipe has none, by the first line that has text."""
    named = any(suffix.lower() in SUFFIXES for suffix in path.suffixes[-2:])
    return named or bool(_OBJECT.match(first_line))


def _flattened(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from _flattened(inner, f"{prefix}{key}.")
        else:
            yield prefix + key, inner


def records(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line's number. A nested key is spelled as in `translation.en`."""
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            value, reason = json.loads(line, strict=False), ""
        except (ValueError, RecursionError) as error:
            value, reason = None, f" ({str(error).replace('line 1 ', '')})"
        if not isinstance(value, dict):
            raise UsageError(
                f"{path}, line {number}: {line[:40]!r} is not a JSON object{reason}. JSON Lines "
                """has one on each line, such as {"text": "..."}; `jq -c '.[]'` makes that of an """
                "array."
            )
        record = dict(_flattened(value))
        for key, field in record.items():
            if isinstance(field, str) and not field.isascii() and _SURROGATE.search(field):
                raise UsageError(
                    f"{path}, line {number}: {key!r} has half of a surrogate pair, such as "
                    "\\ud83d from an emoji that was cut in two; remove it"
                )
        yield number, record
