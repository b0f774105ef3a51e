"""From a transcript as it is written to the words that are said."""

import html
import re
import unicodedata

from fairseq_tpu.errors import UsageError

JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_STYLING = re.compile(r"\x1b\[[0-9;]*m|</?(?:[biu]|em|strong|font(?: [^<>]*)?)>", re.IGNORECASE)
"""A terminal's colours, and the tags of subtitles. Their letters are not spoken."""
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\uff00-\uffef]+")
"""Ligatures and full-width letters. NFKC of everything would also take Thai vowels apart."""
_MARKER = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}|<[^<>\s][^<>]*>|【[^【】]*】|\+\+\w+\+\+|&=\w+")
_EVENT = (
    r"(?:(?:audience|background|crowd|clears?|loud|long|short|throat)[ _-])?"
    r"(?:laugh(?:s|ter|ing)?|applause|music|noises?|breath(?:s|es|ing)?|cough(?:s|ing)?|sighs?"
    r"|silence|pause|inaudible|unintelligible|crosstalk|chuckles?|sniffs?|sneezes?|throat"
    r"|cheer(?:s|ing)|sil|spn|unk|rires?|applaudissements|risas|aplausos|lachen|gelächter|applaus"
    r"|musik|笑|笑声|掌声|拍手)"
)
_NAMED_EVENT = re.compile(rf"\(+\s*{_EVENT}\s*\)+|(?<![\w*])([*_#]){_EVENT}\1", re.IGNORECASE)
_PARENTHESES = re.compile(r"\(+[^()]*[^\W_][^()]*\)+")
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032\xb4`", "'"))
_ELIDED = r"(?:n|s|t|em|tis|twas|till?|cause|bout|round|\d\d+s?)\b"
_QUOTATION = re.compile(
    rf"(?<![\w'])(?:\u201a|'(?!{_ELIDED}))(\w(?:[^']|'(?=\w))*?)'(?!\w)", re.IGNORECASE
)
_WITHIN_WORDS = "\xb7\u05f3\u05f4"
"""Catalan's middle dot, and Hebrew's geresh and gershayim."""
_ALWAYS_KEPT = re.compile(f"['&{JOINERS}§‰℃℉№\u3300-\u33ff]")
"""The range has CJK's signs for units."""
_VIRAMA = 9


def _is_hidden(before: str, character: str, after: str) -> bool:
    """Soft hyphens and direction marks stand within words. A joiner is part of the spelling
    in Persian, and after the virama of an Indic script."""
    if character in JOINERS:
        arabic = unicodedata.bidirectional(before) == unicodedata.bidirectional(after) == "AL"
        return not arabic and unicodedata.combining(before) != _VIRAMA
    return unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f"


def _is_spoken(before: str, character: str, after: str) -> bool:
    if character in ".,:/":
        return before.isdecimal() and after.isdecimal()
    if character in _WITHIN_WORDS:
        return unicodedata.category(before) in ("Ll", "Lu") or "\u05d0" <= before <= "\u05ea"
    if character in "%\xb0#+":  # Before a letter, they mark a hesitation or a stress.
        return before.isdecimal() or not after.isalpha()
    if character in "*=\xd7\xf7":  # Beside a word, a star is emphasis.
        return all(beside.isspace() or beside.isdecimal() for beside in (before, after))
    if character == "@":
        return before.isalnum() == after.isalnum()
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sc" or bool(_ALWAYS_KEPT.match(character))


def _in_context(text: str) -> list[tuple[str, str, str]]:
    return list(zip(" " + text, text, text[1:] + " ", strict=False))


def _without_markers(text: str, parentheses: str | None) -> str:
    count = 1
    while count:  # They may be nested.
        text, count = _MARKER.subn(" ", text)
    text = _NAMED_EVENT.sub(" ", text)
    if parentheses is None and (found := _PARENTHESES.search(text)):
        raise UsageError(
            f"{found[0][:60]!r} may be said, or describe a sound; add --parentheses spoken or "
            "--parentheses unspoken"
        )
    return _PARENTHESES.sub(" ", text) if parentheses == "unspoken" else text


def spell(text: str, parentheses: str | None = None) -> str:
    """The words, in the case in which they are written."""
    text = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), _STYLING.sub("", text))
    text = text.replace("\N{ZERO WIDTH SPACE}", " ")
    text = "".join(place[1] for place in _in_context(text) if not _is_hidden(*place))
    text = _PRESENTATION_FORMS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    text = _without_markers(unicodedata.normalize("NFC", text), parentheses)
    # In text that is spelled as LibriSpeech already, each of these marks is an apostrophe.
    if not re.fullmatch(r"[A-Z' ]*", text):
        text = _QUOTATION.sub(r" \1 ", text.translate(_APOSTROPHES).replace("''", '"'))
    kept = "".join(place[1] if _is_spoken(*place) else " " for place in _in_context(text))
    return " ".join(word for word in kept.split() if word.strip("'"))
