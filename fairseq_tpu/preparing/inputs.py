"""Files that can be read several times, even if they came through a pipe."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from fairseq_tpu.files.text_files import all_lines


@dataclass(frozen=True)
class Input:
    path: Path
    stored: Path
    """The file itself, or the copy of a pipe."""
    lone_returns: bool = False

    def lines(self) -> Iterator[str]:
        return all_lines(self.stored, self.lone_returns)

    def first_line(self) -> str:
        return next(filter(None, self.lines()), "")


def open_inputs(paths: Sequence[Path], scratch: Path, lone_returns: bool = False) -> list[Input]:
    """A pipe can be read only once, so it is copied to `scratch`."""
    keys = [(status.st_dev, status.st_ino) for status in map(Path.stat, paths)]
    pipes = {key: path for key, path in zip(keys, paths, strict=True) if not path.is_file()}
    copies = {key: scratch / f"pipe{number}" for number, key in enumerate(pipes)}

    def drain(key: tuple[int, int]) -> None:
        # With a byte-order mark, the copy reads the same however its text begins.
        with copies[key].open("w", encoding="utf-8-sig") as file:
            file.writelines(line + "\n" for line in all_lines(pipes[key], lone_returns))

    # All at once, since one program may be writing to several of them in turn.
    if pipes:
        with ThreadPool(len(pipes)) as pool:
            list(pool.imap_unordered(drain, pipes))
    return [
        Input(path, copies.get(key, path), lone_returns)
        for key, path in zip(keys, paths, strict=True)
    ]
