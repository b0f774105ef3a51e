"""A CTC model's alphabet, to and from transformers, such that both sides spell the same text."""

import json
from pathlib import Path
from typing import Any

import transformers
from fairseq.data import Dictionary
from fairseq.data.data_utils import post_process

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.decoding import with_spaces
from fairseq_tpu.hub.bridge import Incoming
from fairseq_tpu.hub.vocabulary_in import load_tokenizer, write_dictionary

_WORD_ENDS = {"letter": "|", "silence": "<SIL>"}
"""By `--post-process`. The first becomes a space, and the second is left out."""


def _require_same_text(tokenizer: Any, symbols: dict[int, str], style: str, blank: int) -> None:
    """`symbols` has fairseq's spelling of each of their ids."""
    for ids in (list(symbols), list(symbols)[::-1]):
        ours = post_process(" ".join(symbols[place] for place in ids), style).split()
        frames = [x for place in ids for x in (place, place, blank)]
        theirs = tokenizer.decode(frames, clean_up_tokenization_spaces=False).split()
        if ours != theirs:
            pairs = zip([*ours, ""], [*theirs, ""], strict=False)
            mine, its = next(pair for pair in pairs if pair[0] != pair[1])
            raise UsageError(
                f"the alphabet has no counterpart: fairseq spells {mine[:60]!r} with "
                f"--post-process {style}, where transformers spells {its[:60]!r}"
            )


def import_letters(job: Incoming) -> tuple[list[int | None], str]:
    """Writes the dictionary. Returns their id of each of its symbols, and the `--post-process`."""
    try:
        tokenizer = load_tokenizer(job.name)
    except (OSError, TypeError, ValueError):
        raise UsageError(f"{job.name} has no vocab.json with its letters") from None
    size = job.config.vocab_size
    # The blank is the tokenizer's padding, whatever config.json says, and fairseq's first symbol.
    order: list[int | None] = [tokenizer.pad_token_id]
    if order[0] not in range(size):
        raise UsageError(
            f"the blank of {job.name} is its tokenizer's pad_token, {tokenizer.pad_token!r}, and "
            "the model has no output for that; correct tokenizer_config.json"
        )
    for place in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id):
        order.append(place if place in range(size) and place not in order else None)
    known = set(tokenizer.get_vocab().values())
    others = [place for place in range(size) if place not in order]
    tokens = {place: tokenizer.convert_ids_to_tokens(place) for place in others if place in known}
    word_end = getattr(tokenizer, "_word_delimiter_token", None) or " "
    ends = {place for place, token in tokens.items() if token in (str(word_end), " ")}
    style = "letter"
    if isinstance(tokenizer, transformers.Wav2Vec2PhonemeCTCTokenizer):
        style = "silence" if ends else "none"
    case = str.lower if getattr(tokenizer, "do_lower_case", False) else str
    symbols = {n: _WORD_ENDS[style] if n in ends else case(token) for n, token in tokens.items()}
    if len(set(symbols.values())) < len(symbols):
        raise UsageError(
            f"two letters of {job.name} are spelt alike, or mean a space, and a fairseq dictionary "
            "holds each symbol once"
        )
    _require_same_text(tokenizer, symbols, style, tokenizer.pad_token_id)
    spelt = (symbols.get(place, f"madeupword{place:04}") for place in others)
    write_dictionary(spelt, job.folder / "dict.ltr.txt")
    return order + others, style


def export_letters(letters: Dictionary, style: str, folder: Path) -> Any:
    """Their tokenizer, whose padding is the blank."""
    symbols = dict(list(enumerate(letters.symbols))[letters.nspecial :])
    kind, options = transformers.Wav2Vec2CTCTokenizer, {}
    tokens = list(symbols.values())
    if style in ("none", "silence"):
        kind = transformers.Wav2Vec2PhonemeCTCTokenizer
        options = {"do_phonemize": False, "word_delimiter_token": _WORD_ENDS.get(style)}
    elif style != "letter" or any("|" in token for token in tokens if token != "|"):
        # transformers only joins tokens, so a subword has to hold its own spaces.
        tokens = [with_spaces(token, style) for token in tokens]
        options = {"word_delimiter_token": " "}
    ids = {token: place for place, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *tokens])}
    (folder / "vocab.json").write_text(json.dumps(ids))
    tokenizer = kind(str(folder / "vocab.json"), clean_up_tokenization_spaces=False, **options)
    _require_same_text(tokenizer, symbols, style, tokenizer.pad_token_id)
    return tokenizer
