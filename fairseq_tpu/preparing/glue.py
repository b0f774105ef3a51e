"""What is peculiar to GLUE's files. Names are folded, as by `table.folded`."""

import re
from collections.abc import Sequence

COLA = ["source", "label", "judgement", "sentence"]
"""Our names for the columns of its files without a header."""
LABELS = ("goldlabel", "isduplicate", "quality")
PAIRS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1string", "#2string"),
)
METADATA = re.compile(r"source[12]?|genre|filename|year|judgement|sentence[12](?:binary)?parse")
_QQP = ["id", "qid1", "qid2", "question1", "question2", "is_duplicate"]
_COLA_ROW = re.compile(r"[\w-]+\t[01]\t[*?]*\t[^\t]+")


def is_cola(lines: Sequence[str]) -> bool:
    return all(map(_COLA_ROW.fullmatch, lines))


def is_cola_test(first_line: str) -> bool:
    return first_line.split() == ["index", "sentence"]


def fitted(names: list[str], fields: list[str]) -> list[str] | None:
    """A row in the header's width, or None for one that fairseq's script skips."""
    if names == _QQP and (len(fields) != len(names) or any("\n" in field for field in fields)):
        return None
    # In SNLI, from one to five annotators' labels stand before the gold one.
    if names[-1] == "gold_label" and "label1" in names and len(fields) > names.index("label1") + 1:
        *before, gold = fields
        return [*(before + [""] * len(names))[: len(names) - 1], gold] if gold else fields
    return fields
