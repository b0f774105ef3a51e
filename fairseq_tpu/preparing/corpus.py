"""The texts in a file of raw text or JSON Lines, and how many of them count."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.json_lines import is_json, records
from fairseq_tpu.preparing.inputs import Input, open_inputs

_LANGUAGE_KEYS = ("lang", "language")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_PART_OF_JSON = re.compile(rf"\s*(?:[\[{{]\s*)+{_JSON_STRING.pattern}\s*[:,\]]")


@dataclass(frozen=True)
class Wanted:
    """Which text to take from a file. Only JSON Lines can hold more than one."""

    path: Path
    key: str | None = None
    """From `--text`."""
    language: str | None = None
    shared: bool = False
    """Whether the other languages come from this file too."""
    by_row: bool = False
    """Whether each row may be in one language, which it names."""


@dataclass(frozen=True)
class Text:
    path: Path
    read: Callable[[], Iterator[str]]
    length: int
    """The lines that count: those up to the last with text."""
    total: int
    """With the empty lines at the end."""

    def lines(self) -> Iterator[str]:
        count = 0
        for line in itertools.islice(self.read(), self.length):
            count += 1
            yield line
        if count < self.length:
            raise UsageError(f"{self.path} changed while it was read; run the command again")


def _keys(wanted: Wanted, record: dict[str, Any]) -> tuple[str, str | None]:
    """The key of the text, and that of the language if rows of several are mixed."""
    language_key = next((key for key in _LANGUAGE_KEYS if wanted.by_row and key in record), None)
    if wanted.key and wanted.by_row and not language_key:
        raise UsageError(
            f"the rows of {wanted.path} have no key `lang`; give --text a key for each language"
        )
    if wanted.key:
        names = [wanted.key]
    elif wanted.shared and not language_key:
        names = [wanted.language or ""]
    else:
        only = [key for key in record if len(record) == 1 and isinstance(record[key], str)]
        names = ["text", wanted.language or "text", *only]
    for key in (key for name in names for key in (name, f"translation.{name}")):
        if key in record:
            return key, language_key
    raise UsageError(
        f"{wanted.path} is JSON Lines without the key {names[0]!r}; name the text with --text, "
        f"from {', '.join(record)}"
    )


def _json_texts(file: Input, wanted: Wanted) -> Iterator[str]:
    keys = None
    for number, record in records(file.path, file.lines()):
        key, language_key = keys = keys or _keys(wanted, record)
        for name in filter(None, keys):
            if not isinstance(record.get(name), str):
                raise UsageError(
                    f"{file.path}, line {number}: {name!r} is missing or not a string; mend or "
                    "remove the line"
                )
        if not language_key or record[language_key] == wanted.language:
            yield record[key] if record[key].strip() else ""


def _check_raw(file: Input, wanted: Wanted) -> None:
    if wanted.shared:
        raise UsageError(
            f"there is no file {file.path}.{wanted.language}, and {file.path} is not JSON Lines; "
            "give the files' name without the language"
        )
    lines = parts = strings = 0
    for line in filter(None, file.lines()):
        lines += 1
        parts += bool(_PART_OF_JSON.match(line))
        strings += bool(_JSON_STRING.fullmatch(line))
    if parts > lines / 2 or strings == lines > 1:
        raise UsageError(
            f"{file.path} looks like JSON, but does not begin with an object; write "
            '{"text": "..."} on every line, or plain text'
        )


def _text(file: Input, wanted: Wanted) -> Text:
    read: Callable[[], Iterator[str]] = file.lines
    if is_json(file.path, file.first_line()):
        read = functools.partial(_json_texts, file, wanted)
    else:
        _check_raw(file, wanted)
    length = total = 0
    for total, line in enumerate(read(), 1):
        length = total if line else length
    if not length:
        language = f" in the language {wanted.language!r}" if wanted.shared else ""
        raise UsageError(f"{file.path} has no text{language}")
    return Text(file.path, read, length, total)


def survey(wanted: Sequence[Wanted], scratch: Path) -> list[Text]:
    """Check and count each text."""
    files = open_inputs([text.path for text in wanted], scratch)
    return list(map(functools.cache(_text), files, wanted))


def aligned(source: Text, target: Text) -> tuple[Text, Text]:
    """An empty last line is a sentence where the other side has text for it."""
    if source.length == target.length:
        return source, target
    if source.total != target.total:
        raise UsageError(
            f"{source.path} has {source.total} lines and {target.path} has {target.total}; "
            "line N of one must translate line N of the other"
        )
    short, long = sorted((source, target), key=lambda text: text.length)
    print(f"{short.path} is empty from line {short.length + 1} on, where {long.path} has text")
    return replace(source, length=long.length), replace(target, length=long.length)
