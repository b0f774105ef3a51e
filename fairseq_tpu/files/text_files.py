"""Read text files as people save them."""

import contextlib
import csv
import re
from collections.abc import Generator, Iterable, Iterator
from decimal import Decimal
from pathlib import Path

import webencodings
from xopen import xopen

from fairseq_tpu.errors import UsageError

LONGEST_LINE = 5_000_000
"""In bytes of UTF-8. A tokenizer takes a line whole, with 100 to 200 times its size in memory."""
_COMPRESSED = (".gz", ".xz", ".bz2", ".zst")
_BYTES_AT_ONCE = 1 << 16
_UNDECODED = re.compile(r"[\ud800-\udfff]")
# Two programs that each turn LF into CRLF leave two returns, and mean one line.
_LINE_END = re.compile(r"(?<=\n)|(?<=\r)(?!\r*(?:\n|\Z))")
# 17.000 is left out, since much of the world means seventeen thousand.
_WHOLE = re.compile(r"[-+]?\d+(?:\.00?|(?:\.\d+)?[eE]\+?\d\d?)?")


def look_for(path: Path) -> Path | None:
    candidates = (Path(f"{path}{suffix}") for suffix in ("", *_COMPRESSED))
    return next((file for file in candidates if file.exists() and not file.is_dir()), None)


def find(path: Path) -> Path:
    if found := look_for(path):
        return found
    raise UsageError(f"there is no file {path} (nor with {', '.join(_COMPRESSED)})")


def _decoded(path: Path) -> Generator[str, None, None]:
    # Given a file without a name, xopen goes by the content: browsers unzip and keep the ".gz".
    with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
        try:
            with xopen(nameless, "rb", threads=0) as file:
                chunks = iter(lambda: file.read(_BYTES_AT_ONCE), b"")
                yield from webencodings.iter_decode(chunks, "utf-8", "surrogateescape")[0]
        except Exception as error:  # Each decompressor has error classes of its own.
            raise UsageError(f"{path} is damaged or cut off ({error}); copy it again") from None


def _parts(chunk: str, lone_returns: bool) -> list[str]:
    """Whole lines, and then what is begun. `str.splitlines` would also split at U+2028."""
    if lone_returns and "\r" in chunk:
        return _LINE_END.split(chunk)
    *ended, rest = chunk.split("\n")
    return [*(line + "\n" for line in ended), rest]


def _split(path: Path, chunks: Iterable[str], lone_returns: bool) -> Iterator[str]:
    begun: list[str] = []
    size, number, returns = 0, 1, ""
    for chunk in chunks:
        *ended, rest = _parts(returns + chunk, lone_returns)
        # Only a line that spans chunks can be too long.
        size += len((ended[0] if ended else rest).rstrip("\r\n").encode(errors="replace"))
        if max(size, len(returns)) > LONGEST_LINE:
            raise UsageError(
                f"{path}, line {number} is longer than {LONGEST_LINE // 10**6} MB, the limit for "
                "a line; put each document or example on a line of its own, and split a longer one"
            )
        if ended:
            ended[0] = "".join([*begun, ended[0]])
            begun, number = [], number + len(ended)
            size = len(rest.rstrip("\r").encode(errors="replace"))
            yield from ended
        # What these returns mean shows in the next chunk.
        begun.append(rest.rstrip("\r"))
        returns = rest[len(begun[-1]) :]
    if last := "".join([*begun, returns]):
        yield from re.split(r"(?<=\r)(?=\r)", last) if lone_returns else [last]


@contextlib.contextmanager
def open_text(path: Path, lone_returns: bool) -> Iterator[Iterator[str]]:
    """Lines with their endings, unchecked. The file is opened once, so it may be a pipe."""
    with contextlib.closing(_decoded(path)) as chunks:
        yield _split(path, chunks, lone_returns)


def all_lines(path: Path, lone_returns: bool = False) -> Iterator[str]:
    """Every line, without its ending. A line of spaces is empty.

    With `lone_returns`, a carriage return alone ends a line too; otherwise it is an error.
    """
    with open_text(path, lone_returns) as lines:
        for number, line in enumerate(lines, 1):
            line = line.rstrip("\r\n")
            _check(path, number, line)
            yield line if line.strip() else ""


def read_lines(path: Path, lone_returns: bool = False) -> Iterator[str]:
    """`all_lines`, without the empty ones at the file's end."""
    empty = 0
    for line in all_lines(path, lone_returns):
        if not line:
            empty += 1
            continue
        yield from [""] * empty
        empty = 0
        yield line


def split_fields(line: str, delimiter: str = "\t") -> list[str]:
    """One row of a table. It never spans lines: an open quote would swallow the rows below."""
    try:
        fields = next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:  # Quotation marks that belong to the text.
        fields = line.split(delimiter)
    return [field.strip() for field in fields]


def whole_number(field: str) -> int | None:
    """Also 12.0 and 1.2e1, as pandas and spreadsheets write 12."""
    if not _WHOLE.fullmatch(field):
        return None
    value = Decimal(field)
    return int(value) if value == int(value) else None


def _check(path: Path, number: int, line: str) -> None:
    # UTF-16 without a byte-order mark, and UTF-32, can be valid UTF-8 that is full of NULs.
    wide = number == 1 and line.count("\0") > max(1, len(line) / 3)
    if wide or (not line.isascii() and _UNDECODED.search(line)):
        raise UsageError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8")
    if "\r" in line:
        raise UsageError(
            f"{path}, line {number}: a carriage return stands alone, and some tools would start a "
            "new line there. Replace it with a space, or with a newline if it ends a line."
        )
