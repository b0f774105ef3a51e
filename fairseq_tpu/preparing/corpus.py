"""Raw text that can be read several times, and how many of its lines count."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.text_files import all_lines


@dataclass(frozen=True)
class Text:
    path: Path
    stored: Path
    """The file itself, or the copy of a pipe."""
    length: int
    """The lines that count: those up to the last with text."""
    total: int
    """With the empty lines at the end."""

    def lines(self) -> Iterator[str]:
        count = 0
        for line in itertools.islice(all_lines(self.stored), self.length):
            count += 1
            yield line
        if count < self.length:
            raise UsageError(f"{self.path} changed while it was read; run the command again")


def _read(path: Path, copy: Path | None) -> Text:
    length = total = 0
    # With a byte-order mark, the copy reads the same however its text begins.
    with copy.open("w", encoding="utf-8-sig") if copy else contextlib.nullcontext() as file:
        for total, line in enumerate(all_lines(path), 1):
            length = total if line else length
            if file:
                file.write(line + "\n")
    if not length:
        raise UsageError(f"{path} has no text")
    return Text(path, copy or path, length, total)


def survey(paths: Sequence[Path], scratch: Path) -> list[Text]:
    """Check and count each file. A pipe can be read only once, so it is copied to `scratch`."""
    keys = [(status.st_dev, status.st_ino) for status in map(Path.stat, paths)]
    distinct = dict(zip(keys, paths, strict=True))
    texts = {key: _read(path, None) for key, path in distinct.items() if path.is_file()}
    pipes = [key for key in distinct if key not in texts]

    def drain(number: int) -> None:
        texts[pipes[number]] = _read(distinct[pipes[number]], scratch / str(number))

    # All at once, since one program may be writing to several of them in turn.
    if pipes:
        with ThreadPool(len(pipes)) as pool:
            list(pool.imap_unordered(drain, range(len(pipes))))
    return [replace(texts[key], path=path) for key, path in zip(keys, paths, strict=True)]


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
