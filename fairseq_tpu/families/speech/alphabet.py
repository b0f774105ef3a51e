"""Put transcripts into one case, or into a model's letters, without changing a word."""

import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.spelling import JOINERS, spell
from fairseq_tpu.files.text_files import read_lines

LETTERS = "dict.ltr.txt"
_DOTLESS, _DOTTED = "\N{LATIN SMALL LETTER DOTLESS I}", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"


def read_letters(vocab_from: Path) -> set[str]:
    if not (vocab_from / LETTERS).exists():
        raise UsageError(f"--vocab-from {vocab_from} has no {LETTERS}")
    return {line.rpartition(" ")[0] for line in read_lines(vocab_from / LETTERS)}


def _is_turkic(texts: list[str]) -> bool:
    """Turkish and Azeri pair i with a dotted capital, and I with a dotless small letter."""
    special = sum(_DOTLESS in text or _DOTTED in text for text in texts)
    return special > sum(any(i in text for i in f"iI{_DOTLESS}{_DOTTED}") for text in texts) / 2


def _converted(text: str, turkic: bool, convert: Callable[[str, bool], str]) -> str:
    """Among other languages, a Turkish sentence or name shows by its own letters."""
    turkic = turkic or _DOTLESS in text
    words = (convert(word, turkic or _DOTTED in word) for word in text.split())
    return unicodedata.normalize("NFC", " ".join(words))


def _lower(word: str, turkic: bool) -> str:
    return (word.replace("I", _DOTLESS).replace(_DOTTED, "i") if turkic else word).lower()


def _upper(word: str, turkic: bool, letters: Collection[str]) -> str:
    """A model in capitals may still have a letter such as ß, which has no usual capital."""
    word = word.replace("i", _DOTTED) if turkic else word
    return "".join(c if c in letters and c.upper().lower() != c else c.upper() for c in word)


def _survives_capitals(letter: str) -> bool:
    """ß and the final sigma do not come back, and Georgian is not written in its capitals."""
    return letter.upper().lower() == letter and letter.upper() == letter.title()


def in_one_case(texts: list[str]) -> list[str]:
    """In capitals, as LibriSpeech is, unless those would lose a distinction."""
    small, turkic = set(filter(str.islower, set().union(*texts))), _is_turkic(texts)
    if all(map(_survives_capitals, small)) and not (turkic and small):
        return [unicodedata.normalize("NFC", text.upper()) for text in texts]
    return [_converted(text, turkic, _lower) for text in texts]


def in_alphabet(texts: list[str], symbols: Collection[str]) -> list[str]:
    """In the case of the model's letters. One that has both cases gets the text's own."""
    letters = {symbol for symbol in symbols if len(symbol) == 1}
    turkic = _is_turkic(texts) or (_DOTTED in letters and any(_DOTLESS in text for text in texts))
    capitals, small = (sum(map(is_case, letters)) for is_case in (str.isupper, str.islower))
    both = sum(letter.lower() in letters for letter in letters if letter.isupper())
    # The model may have another form of a character, such as a curly apostrophe.
    forms = {spell(f"a{letter}a")[1:-1]: letter for letter in sorted(letters)}
    forms = {x: letter for x, letter in forms.items() if len(x) == 1 and x not in (*letters, " ")}
    table = str.maketrans(forms | {joiner: "" for joiner in JOINERS if joiner not in letters})

    def convert(word: str, turkic: bool) -> str:
        if both > small / 4 and both > capitals / 4:
            return "".join(c if c in letters else _lower(c, turkic) for c in word)
        return _upper(word, turkic, letters) if capitals > small else _lower(word, turkic)

    return [_converted(text, turkic, convert).translate(table) for text in texts]
