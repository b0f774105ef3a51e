"""Which text belongs to which clip."""

import functools
import itertools
import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import SUFFIXES
from fairseq_tpu.families.speech.spelling import spell
from fairseq_tpu.files.json_lines import is_json, records
from fairseq_tpu.files.text_files import find, read_lines, split_fields

_CLIP_COLUMNS = (
    *("path", "file", "filename", "file_name", "wav_filename", "audio_filepath", "audio.path"),
    *("audio", "clip", "id"),
)
_TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription")
_NUMBER = re.compile(r"\d[\d.,\s]*(?:[eE][-+]?\d+)?")


def _key(name: str) -> str:
    """The same for a name as Windows, macOS and Linux write it."""
    return os.path.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _index(spellings: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    clips = defaultdict(set)
    for spelling, name in spellings:
        for form in (spelling, os.path.splitext(spelling)[0]):
            clips[_key(form)].add(name)
    return clips


class _Folder:
    def __init__(self, root: Path, names: list[str], beside: Path, partial: bool) -> None:
        self._root, self._names, self._beside = root, set(names), beside
        self._above = root.parents if partial else ()
        """Where else paths may start, if these are only some of the transcripts' clips."""
        self._by_path = _index((name, name) for name in names)
        self._by_base_name = _index((os.path.basename(name), name) for name in names)

    @functools.cached_property
    def _by_place(self) -> dict[str, set[str]]:
        return _index(
            (place, name)
            for name in self._names
            for place in (str(self._root / name), os.path.realpath(self._root / name))
        )

    def clips(self, name: str) -> set[str]:
        """Those that `name` may mean. A path into another folder means none of ours."""
        name = name.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}").strip('"')
        found = self._matching(name)
        return set() if found and self._above and self._is_another(_key(name)) else found

    def _is_another(self, key: str) -> bool:
        """Whether, from the transcripts' folder or one above ours, it names another recording."""
        for start, suffix in itertools.product((self._beside, *self._above), ("", *SUFFIXES)):
            if (start / f"{key}{suffix}").is_file():
                return _key(os.path.realpath(start / f"{key}{suffix}")) not in self._by_place
        return False

    def _matching(self, name: str) -> set[str]:
        if os.path.normpath(name) in self._names:
            return {os.path.normpath(name)}
        key = _key(name)
        if "/" not in key or key in self._by_path or "\0" in key:
            return self._by_path.get(key) or self._by_base_name.get(key, set())
        places = (
            _key(settle(start / key))
            for start in (self._beside, self._root.parent, Path(), *self._above)
            for settle in (os.path.abspath, os.path.realpath)
        )
        return next((self._by_place[x] for x in places if x in self._by_place), set())


@dataclass(frozen=True)
class _Header:
    delimiter: str
    width: int
    clip: int
    text: int

    @classmethod
    def of(cls, line: str) -> "_Header | None":
        """Only if it says which columns to take."""
        delimiter = "\t" if "\t" in line else max(",;|", key=line.count)
        titles = [title.replace(" ", "_") for title in split_fields(line.lower(), delimiter)]
        clips = [titles.index(title) for title in _CLIP_COLUMNS if title in titles]
        texts = [titles.index(title) for title in _TEXT_COLUMNS if title in titles]
        return cls(delimiter, len(titles), clips[0], texts[0]) if clips and texts else None


def _row(line: str, header: _Header | None, folder: _Folder) -> tuple[str, list[str]]:
    """A clip's name, and the fields that could be its text."""
    if header and len(fields := split_fields(line, header.delimiter)) == header.width:
        for name in (fields[header.clip], fields[0]):
            if folder.clips(name):
                return name, [fields[header.text]]
        if header.delimiter == "\t":
            return fields[header.clip], [fields[header.text]]
    if "\t" in line:
        name, *rest = split_fields(line)
    else:
        rows = (line.split(maxsplit=1), *(split_fields(line, mark) for mark in ",;|"))
        name, *rest = next((row for row in rows if folder.clips(row[0])), rows[0])
    # A count of samples, a duration and a spreadsheet's empty columns are no text. But in
    # `a.wav,1,000 people` and `a.wav,1984, he said`, the comma is the text's own.
    in_text = "\t" not in line and re.match(r"[^,]*,\d+,(?:\d{3}\b| )", line)
    texts = [x for x in rest[:-1] if x and (in_text or not _NUMBER.fullmatch(x))] + rest[-1:]
    return name, list(filter(None, texts)) or texts


_Row = tuple[int, str, list[str]]
"""A line's number, a clip's name, and the fields that could be its text."""


def _table_rows(path: Path, lines: Iterable[str], folder: _Folder) -> Iterator[_Row]:
    header, first, begun = None, True, False
    for number, line in enumerate(lines, 1):
        if not line.strip(',;" \t'):
            continue
        name, said = _row(line, header, folder)
        heading = first and not any(suffix in name.lower() for suffix in SUFFIXES)
        if not begun and not folder.clips(name) and (heading or line[0] == "#" or _Header.of(line)):
            print(f"{path}: taking line {number} for a header", file=sys.stderr)
            header = _Header.of(line)
        else:
            begun = True
            yield number, name, said
        first = False


def _json_rows(path: Path, lines: Iterable[str]) -> Iterator[_Row]:
    for number, record in records(path, lines):
        name, text = (
            next((record[key] for key in keys if isinstance(record.get(key), str)), None)
            for keys in (_CLIP_COLUMNS, _TEXT_COLUMNS)
        )
        if name is None or text is None:
            raise UsageError(
                f"{path}, line {number} needs a string under each of `path` and `text`; it has "
                f"{', '.join(record)}"
            )
        if record.get("offset"):
            raise UsageError(
                f"{path}, line {number} has an offset, but a transcript is for a whole file; cut "
                "the audio into clips"
            )
        yield number, name, [text]


def read_transcripts(
    path: Path, root: Path, names: list[str], partial: bool = False
) -> dict[str, str]:
    """The text of each of `names`, the clips in `root`, that has a line.

    With `partial`, the file may also have lines for other clips.
    """
    folder = _Folder(root, names, path.parent, partial)
    ahead, lines = itertools.tee(read_lines(path, lone_returns=True))
    as_json = is_json(path, next(filter(None, ahead), ""))
    del ahead
    rows = _json_rows(path, lines) if as_json else _table_rows(path, lines, folder)
    texts: dict[str, str] = {}
    for number, name, said in rows:
        clips, where = sorted(folder.clips(name)), f"{path}, line {number}"
        if partial and not clips:
            continue
        if not clips or not said:
            raise UsageError(
                f"{where}: {name[:200]!r} is no clip of the folder, or has no text. Write a clip's "
                "path within the folder, a tab, and what is said, all on one line."
            )
        if len(clips) > 1:
            raise UsageError(
                f"{where}: {name!r} could be {clips[0]} or {clips[1]}; write its whole path"
            )
        if len(said) > 1:
            raise UsageError(
                f"{where}: there are {len(said)} columns that could be the text; keep only a "
                "clip's path, a tab, and what is said, or head two columns `path` and `text`"
            )
        if clips[0] in texts:
            raise UsageError(f"{where}: {name!r} has a transcript already; keep one")
        texts[clips[0]] = said[0]
    return texts


def read_spoken_words(
    path: Path, root: Path, names: list[str], parentheses: str | None, partial: bool = False
) -> dict[str, str]:
    """`read_transcripts`, with each text as the words that are said."""
    texts = {}
    for name, text in read_transcripts(find(path), root, names, partial).items():
        try:
            texts[name] = spell(text, parentheses)
        except UsageError as error:
            raise UsageError(f"{path}, at {name}: {error}") from None
    return texts
