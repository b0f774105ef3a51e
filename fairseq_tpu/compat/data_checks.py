"""Catch bad binarised data and dictionaries while they load. XLA would train on them in silence."""

import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import indexed_dataset

from fairseq_tpu.data.feeding.remembered import remembered
from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.text_files import read_lines

_AGAIN = "copy it again, or prepare the data again"
_TOKENS_AT_ONCE = 2**20


def _check_dictionary(path: Path, lines: list[str], reserved: dict[str, int]) -> None:
    seen = dict.fromkeys(reserved, 0)
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        entry = line.rstrip().removesuffix(" #fairseq:overwrite")
        word, space, count = entry.rpartition(" ")
        if not space or not count.lstrip("+-").isdecimal():
            raise UsageError(
                f"{path}, line {number}: {line[:60]!r} is not a token, one space and a count"
                + ("; replace the tab with a space" if "\t" in line else "")
            )
        if word in seen and entry == line.rstrip():
            where = f"on line {seen[word]}" if seen[word] else "among fairseq's special tokens"
            raise UsageError(
                f"{path}, line {number}: {word!r} is already {where}. Remove the line and binarise "
                "again, or end it with ' #fairseq:overwrite' to keep every token's number."
            )
        seen[word] = number


def checking_dictionary(add_from_file: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(add_from_file)
    def checked(self: Any, f: Any) -> None:
        # BERT's dictionary class and others begin their files with lines of their own.
        if isinstance(f, str) and os.path.isfile(f) and self._load_meta([]) == 0:
            lines = list(read_lines(Path(f), lone_returns=True))
            if not lines:
                raise UsageError(f"{f} is empty; {_AGAIN}")
            _check_dictionary(Path(f), lines, self.indices)
            f = io.StringIO("".join(line + "\n" for line in lines if line), newline="\n")
        add_from_file(self, f)

    return checked


def _check_sizes(path: str) -> None:
    index_file = indexed_dataset.index_file_path(path)
    data_file = indexed_dataset.data_file_path(path)
    with open(index_file, "rb") as file:
        header = file.read(26)
    if not header.startswith(indexed_dataset.MMapIndexedDataset.Index._HDR_MAGIC[: len(header)]):
        return  # Another format, which fairseq reports.
    count = int.from_bytes(header[18:], "little")
    if os.path.getsize(index_file) < 26 + 12 * count:
        raise UsageError(f"{index_file} is cut off; {_AGAIN}")
    if not count:
        raise UsageError(f"{data_file} is empty: this split has no examples")
    width = np.dtype(indexed_dataset._code_to_dtype[header[17]]).itemsize
    sizes = np.memmap(index_file, np.int32, "r", 26, count)
    starts = np.memmap(index_file, np.int64, "r", 26 + 4 * count, count)
    if (size := os.path.getsize(data_file)) < (end := starts[-1] + width * int(sizes[-1])):
        example = (starts + sizes * np.int64(width)).searchsorted(size, "right")
        raise UsageError(
            f"{data_file} is cut off in example {example} (counted from 0): it has {size} of "
            f"{end} bytes; {_AGAIN}"
        )


def _largest_token(file: Path, dtype: Any, count: int) -> list[int]:
    """And its place. Read in pieces, since a mapped file would count as the process's memory."""
    largest = [-1, 0]
    with file.open("rb") as stream:
        for start in range(0, count, _TOKENS_AT_ONCE):
            tokens = np.fromfile(stream, dtype, min(_TOKENS_AT_ONCE, count - start))
            if tokens.max() > largest[0]:
                largest = [int(tokens.max()), start + int(tokens.argmax())]
    return largest


def _check_tokens(path: str, dataset: Any, words: int) -> None:
    file, index = Path(indexed_dataset.data_file_path(path)), dataset._index
    count = int(index._pointers[-1]) // index._dtype_size + int(index.sizes[-1])
    scan = functools.partial(_largest_token, file, index.dtype, count)
    token, place = remembered([file], count, scan) if count > _TOKENS_AT_ONCE else scan()
    if token >= words:
        example = index._pointers.searchsorted(place * index._dtype_size, "right") - 1
        raise UsageError(
            f"{path}.bin, example {example} (line {example + 1} of its text): token {token} is "
            f"beyond the dictionary's {words} entries; use the dictionary that it was "
            "binarised with"
        )


def checking_tokens(make_dataset: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_dataset)
    def checked(
        path: str, impl: str, fix_lua_indexing: bool = False, dictionary: Any = None
    ) -> Any:
        mapped = indexed_dataset.MMapIndexedDataset.exists(path) and impl != "raw"
        if mapped:
            _check_sizes(path)
        dataset = make_dataset(path, impl, fix_lua_indexing, dictionary)
        if isinstance(dataset, indexed_dataset.MMapIndexedDataset) and dictionary is not None:
            _check_tokens(path, dataset, len(dictionary))
        return dataset

    return checked


def _file_of(dataset: Any) -> str:
    while not hasattr(dataset, "_path") and (
        hasattr(dataset, "dataset") or hasattr(dataset, "datasets")
    ):
        dataset = dataset.dataset if hasattr(dataset, "dataset") else dataset.datasets[0]
    return f"{dataset._path}.bin" if hasattr(dataset, "_path") else type(dataset).__name__


def checking_pairs(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(
        self: Any,
        src: Any,
        src_sizes: Any,
        src_dict: Any,
        tgt: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if tgt is not None and len(src) != len(tgt):
            raise UsageError(
                f"{_file_of(src)} has {len(src)} examples and {_file_of(tgt)} has "
                f"{len(tgt)}. Line N "
                "of one text must translate line N of the other; look for a lone carriage return."
            )
        init(self, src, src_sizes, src_dict, tgt, *args, **kwargs)

    return checked
