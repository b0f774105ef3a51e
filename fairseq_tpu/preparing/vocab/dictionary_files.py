"""The files from which a task builds its dictionary, and the options that name them."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.loading import options_of


def inserted(
    symbols: list[str], pieces: Sequence[str], tags: Sequence[str], new_tags: Sequence[str]
) -> list[str]:
    """A dictionary's file may end with tags and `<mask>`, or leave those to the task."""
    end = len(symbols)
    while end and (symbols[end - 1] == "<mask>" or files.is_filler(symbols[end - 1])):
        end -= 1
    if not (places := [place for place, symbol in enumerate(symbols) if symbol in tags]):
        return [*symbols[:end], *pieces, *symbols[end:]]
    first, last = places[0], places[-1] + 1
    return [*symbols[:first], *pieces, *symbols[first:last], *new_tags, *symbols[last:]]


def read(folder: Path, dictionary: Dictionary) -> tuple[list[str], list[Path]]:
    """The symbols in the files that the task's dictionary begins with, and those files' names."""
    by_content: dict[bytes, list[Path]] = {}
    for path in (*folder.glob("*dict*.txt"), *folder.glob("input?/dict.txt")):
        by_content.setdefault(path.read_bytes(), []).append(path)
    for paths in by_content.values():
        if any(path.name.startswith("dict") for path in paths):
            symbols = Dictionary.load(str(paths[0])).symbols
            if symbols == dictionary.symbols[: len(symbols)]:
                return symbols, [path.relative_to(folder) for path in paths]
    raise UsageError(f"{folder} must have the model's dictionary as dict.txt or dict.LANG.txt")


def write(symbols: Sequence[str], old: Dictionary, names: set[Path], folder: Path) -> None:
    new = Dictionary()
    for symbol in symbols[new.nspecial :]:
        new.add_symbol(symbol, old.count[old.indices[symbol]] if symbol in old else 1)
    new.save(str(folder / "dict.txt"))
    for name in names - {Path("dict.txt")}:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / "dict.txt", folder / name)


def point_to(folder: Path, cfg: Any, languages: Sequence[str]) -> None:
    """A task without a dataclass has its options in the model's too."""
    dictionary = str(folder / "dict.txt")
    paths = dict.fromkeys(("fixed_dictionary", "source_dict", "target_dict"), dictionary)
    paths |= {"data": str(folder), "sentencepiece_model": str(folder / files.PIECES)}
    for options in (options_of(x) for x in (cfg.task, cfg.model, cfg.get("bpe")) if x):
        for name in (name for name in paths if options.get(name)):
            options[name] = paths[name]
        if languages and "lang_dict" in options:
            options["langs"], options["lang_dict"] = list(languages), None
        elif languages and "langs" in options:
            options["langs"] = ",".join(languages)
