"""Which columns of a table are the text, and which the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing import glue
from fairseq_tpu.preparing.table import NoText, Table, folded

_TEXTS = ("text", "sentence")
_PAIRS = (*glue.PAIRS, ("premise", "hypothesis"), ("text1", "text2"), ("texta", "textb"))
_HALVES = {name for pair in _PAIRS for name in pair} - {"question", "sentence"}
"""Alone, these show that the other text is missing."""
_LABELS = ("label", "labels", "goldlabel")
_ID = re.compile(r"(?:^|[\W_])(?i:id|idx|index|uid|guid|uuid|url)$|[a-z]I[Dd]$")
_ABOUT_LABELS = re.compile(r"label|annotat")
_CODE = re.compile(r"\S*\d\S*|[\d\W]+(?:[TZ][\d\W]*)*|(?i:nan|n/a|null)")
"""A number, a date or an id."""
_MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Columns:
    """As the flags name them."""

    texts: Sequence[str]
    labels: Sequence[str]
    has_header: bool
    regression: bool
    classes: bool

    def known_names(self) -> set[str]:
        """None if the label goes by number: a row with the label `text` would pass for a header."""
        if any(map(str.isdecimal, self.labels)):
            return set()
        given = (name for name in (*self.texts, *self.labels) if not name.isdecimal())
        usual = (*_TEXTS, *(name for pair in _PAIRS for name in pair), *_LABELS, *glue.LABELS)
        return {*map(folded, given), *usual, "score"}


@dataclass(frozen=True)
class Places:
    texts: list[int]
    labels: list[int]
    """A test split may have none."""


@dataclass
class _Profile:
    """What a column holds."""

    rows: int = 0
    has_words: bool = False
    labels_of: dict[int, set[str]] = field(default_factory=dict)
    """For the hash of each value, up to `_MOST_CATEGORIES` of them, two of its labels."""

    def add(self, value: str, label: str) -> None:
        value = value.strip()
        self.rows += 1
        self.has_words = self.has_words or bool(value and not _is_code(value))
        if len(self.labels_of) < _MOST_CATEGORIES:
            labels = self.labels_of.setdefault(hash(value), set())
            labels.update([label][: 2 - len(labels)])

    def repeats(self) -> bool:
        return len(self.labels_of) <= self.rows / 2 and len(self.labels_of) < _MOST_CATEGORIES

    def could_be_text(self) -> bool:
        """Not if it is constant, or just another spelling of the label."""
        labels = list(self.labels_of.values())
        one_to_one = len(set().union(*labels)) == len(labels) == sum(map(len, labels))
        return self.has_words and len(labels) > 1 and not (one_to_one and self.repeats())


def _is_code(value: str) -> bool:
    # Chinese has no spaces, so a sentence of it with a digit would pass for an id.
    return len(value) < 100 and value.isascii() and bool(_CODE.fullmatch(value))


def _named(table: Table, names: Sequence[str], flag: str) -> list[int]:
    """Each by its name, or by its number from 1."""
    places = []
    for name in names:
        place = table.column(name)
        if place is None and name.isdecimal() and 0 < int(name) <= len(table.names):
            place = int(name) - 1
        if place is None:
            raise UsageError(
                f"{table.path} has no column {name!r}. Give {flag} one of {table.described()}"
                + "; for a table that starts with an example, add --no-header" * any(table.names)
            )
        places.append(place)
    return places


def _plain_label(table: Table, regression: bool) -> list[int]:
    names = [folded(name) for name in table.names]
    in_glue = any(set(pair) <= set(names) for pair in _PAIRS)
    usual = [*_LABELS, *(glue.LABELS if in_glue else ())]
    places = [place for place, name in enumerate(names) if name in usual]
    if not places and "score" in names and in_glue:
        if not regression:
            raise UsageError(f"{table.path} has scores; add --regression, or name the --label")
        return [names.index("score")]
    if len(places) > 1 and "label" in names and "goldlabel" not in names:
        return _named(table, ["label"], "--label")
    if len(places) > 1:
        raise UsageError(
            f"{table.path}: the label could be {table.described(places)}; name it with --label"
        )
    return places or _named(table, ["label"], "--label")


def _plain_texts(table: Table, labels: list[int]) -> list[int]:
    """Only where no other column could be meant: one too many leaks the label, and one too few
    hides half of the example."""
    names = [folded(name) for name in table.names]
    others = [place for place in range(len(names)) if place not in labels]
    sets = (*_PAIRS, *((name,) for name in _TEXTS))
    usual = next((x for x in sets if set(x) <= {names[place] for place in others}), ())
    known = _named(table, usual, "--text")
    in_glue = usual in glue.PAIRS or table.names == glue.COLA
    profiles = {
        place: _Profile()
        for place in others
        if place not in known
        and not _ID.search(table.names[place])
        and not _ABOUT_LABELS.search(names[place])
        and not (in_glue and glue.METADATA.fullmatch(names[place]))
    }
    for _, fields in table.rows() if profiles else ():
        for place, profile in profiles.items():
            value = fields[place]
            # The numbers of a list, such as an embedding's, are no words.
            value = re.sub(r"[\d\W]+", "", value)[:99] if isinstance(value, NoText) else value
            profile.add(value, fields[labels[0]].strip())
    possible = [place for place, profile in profiles.items() if profile.could_be_text()]
    if known and not possible:
        return known
    if not known and len(possible) == 1:
        is_category = len(others) > 1 and profiles[possible[0]].repeats()
        if not is_category and names[possible[0]] not in _HALVES:
            return possible
    raise UsageError(
        f"{table.path}: it is not plain which of the columns "
        f"{table.described(sorted(known + possible))} the model should read; name one or two "
        "with --text"
    )


def choose(table: Table, columns: Columns) -> Places:
    """In the training split."""
    if next(table.rows(), None) is None:
        raise UsageError(f"{table.path} has no example" + "; see --no-header" * any(table.names))
    labels = _named(table, columns.labels, "--label") or _plain_label(table, columns.regression)
    texts = _named(table, columns.texts, "--text") or _plain_texts(table, labels)
    if len(texts) not in (1, 2) or set(texts) & set(labels):
        raise UsageError(
            f"give --text one or two columns of {table.path}, other than the label's; it has "
            f"{table.described()}"
        )
    return Places(texts, labels)


def follow(table: Table, train: Table, chosen: Places, columns: Columns, is_test: bool) -> Places:
    """The training split's columns in another. They go by name, since GLUE's change places."""
    width, as_wide = len(train.names), len(table.names) == len(train.names)
    if not any(table.names) or not all(train.names[place] for place in chosen.texts):
        if as_wide:
            return chosen
        left = [place for place in range(width) if place not in chosen.labels]
        if is_test and len(table.names) == len(left):
            return Places([left.index(place) for place in chosen.texts], [])
        raise UsageError(
            f"{table.path} has {len(table.names)} columns and {train.path} has {width}; give them "
            "the same columns, or headers"
        )

    def find(places: list[int], given: Sequence[str]) -> list[int | None]:
        found = [table.column(train.names[n]) if train.names[n] else None for n in places]
        by_number = as_wide and given and all(map(str.isdecimal, given))
        return [*places] if by_number and not set(train.names) & set(table.names) else found

    texts, labels = find(chosen.texts, columns.texts), find(chosen.labels, columns.labels)
    if is_test and set(labels) == {None}:
        print(f"{table.path} has no column {train.names[chosen.labels[0]]!r}, and so no labels")
        labels = []
    for place, found in zip([*chosen.texts, *chosen.labels], texts + labels, strict=False):
        if found is None:
            raise UsageError(
                f"{table.path} has no column {train.names[place]!r}, which {train.path} has; it "
                f"has {table.described()}. Give both the same header."
            )
    return Places([n for n in texts if n is not None], [n for n in labels if n is not None])
