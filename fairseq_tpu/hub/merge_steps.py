"""BPE as text replacements, for a dictionary that lacks some of its tokens.

fairseq splits a text first, and then reads a token that the dictionary lacks as `<unk>`. The BPE of
`tokenizers` cannot: it needs an id for every token, also for one that is only a step towards
another. So the merges run in the normalizer, as deletions of the spaces between tokens, and the
model only looks the result up.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

Merge = tuple[str, str]


def halves(piece: str, pieces: Collection[str]) -> Iterator[Merge]:
    """SentencePiece's BPE merges any two pieces that spell a third."""
    cuts = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
    return ((left, right) for left, right in cuts if left in pieces and right in pieces)


def _rounds(merges: Iterable[Merge]) -> list[list[Merge]]:
    """A merge waits for those that make its halves, and for earlier ones that could take one."""
    made: dict[str, int] = defaultdict(int)
    as_left: dict[str, int] = defaultdict(int)
    as_right: dict[str, int] = defaultdict(int)
    rounds = defaultdict(list)
    for left, right in merges:
        number = 1 + max(made[left], made[right], as_right[left], as_left[right])
        for last, token in ((made, left + right), (as_left, left), (as_right, right)):
            last[token] = max(last[token], number)
        rounds[number].append((left, right))
    return [rounds[number] for number in sorted(rounds)]


def _any_of(sequences: Sequence[Sequence[str]]) -> str:
    """Patterns with a common beginning share it, so that a search need not try each."""
    rests = defaultdict(list)
    for first, *rest in sequences:
        rests[first].append(rest)
    options = [first + (_any_of(rest) if rest[0] else "") for first, rest in rests.items()]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def replace(pattern: str, content: str) -> Any:
    return normalizers.Replace(Regex(pattern), content)


def merging(merges: Iterable[Merge], whole: Iterable[str] = ()) -> list[Any]:
    """From a text without spaces to its tokens, with a space around each. `whole` is never cut."""
    symbols = [*map(re.escape, sorted(whole, key=len, reverse=True)), r"[\s\S]"]
    steps = [replace(rf"(?:{'|'.join(symbols)})\K", " "), normalizers.Prepend(" ")]
    for together in _rounds(merges):
        rights = defaultdict(list)
        for left, right in together:
            rights[left].append([*map(re.escape, right), " "])
        pairs = [[*map(re.escape, left), rf"\K (?={_any_of(x)})"] for left, x in rights.items()]
        steps.append(replace(" " + _any_of(pairs), ""))
    return steps


def looking_up(ids: dict[str, int], steps: list[Any]) -> Any:
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    return tokenizer
