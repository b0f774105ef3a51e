"""Read text files as people save them."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fairseq_tpu.errors import UsageError


def find(path: Path) -> Path:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    raise UsageError(f"there is no file {path} (or {path.name}.gz)")


def open_text(path: Path, lone_returns: bool) -> IO[str]:
    raw: Any = open(path, "rb")  # noqa: SIM115 (closed with its wrapper)
    if raw.peek(2)[:2] == b"\x1f\x8b":
        raw.close()
        raw = gzip.open(path)  # noqa: SIM115
    utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if utf16 else "utf-8-sig"
    return io.TextIOWrapper(
        raw, encoding, errors="surrogateescape", newline=None if lone_returns else "\n"
    )


def read_lines(path: Path, lone_returns: bool = False) -> Iterator[str]:
    """Lines without their endings, and without the blank lines at the file's end.

    With `lone_returns`, a carriage return alone ends a line too; otherwise it is an error.
    """
    blank = 0
    try:
        with open_text(path, lone_returns) as file:
            for number, line in enumerate(file, 1):
                line = line.rstrip("\r\n")
                _check(path, number, line)
                if not line.strip():
                    blank += 1
                    continue
                yield from [""] * blank
                blank = 0
                yield line
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise UsageError(f"{path} is damaged or cut off ({error}); copy it again") from None


def _check(path: Path, number: int, line: str) -> None:
    if "\r" in line:
        raise UsageError(
            f"{path}, line {number}: a carriage return stands alone, and some tools would start a "
            "new line there. Replace it with a space, or with a newline if it ends a line."
        )
    if not line.isascii():
        try:
            line.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"{path}, line {number}: this is not UTF-8; save the file as UTF-8"
            ) from None
