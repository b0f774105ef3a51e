"""Which pieces a text lacks, and which it needs."""

import json
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.encoder import chunks
from fairseq_tpu.preparing.vocab.segmenters import SPACE, NewPieces, Segmenter

_FIRST_CODE = 0x10000
"""From here on, Unicode has a million code points and no white space."""


def _chunks(texts: Iterable[Text]) -> Iterator[list[str]]:
    return chunks(line for text in texts for line in text.lines())


def used_pieces(segmenter: Segmenter, texts: Sequence[Text]) -> set[str]:
    return {x for chunk in _chunks(texts) for pieces in segmenter.split(chunk) for x in pieces}


def missing_characters(segmenter: Segmenter, texts: Sequence[Text]) -> NewPieces:
    seen: set[str] = set()
    for chunk in _chunks(texts):
        seen.update(*map(segmenter.normalize, chunk))
    missing = sorted(seen - segmenter.scores.keys() - segmenter.reserved)
    # fairseq parts tokens at any white space, and SentencePiece ends a piece at a NUL.
    return {x: () for x in missing if not x.isspace() and x != "\0"}


def _is_of_letters(piece: str) -> bool:
    return all(unicodedata.category(x)[0] in "LM" for x in piece.removeprefix(SPACE))


def frequent_subwords(segmenter: Segmenter, texts: Sequence[Text], count: int) -> NewPieces:
    """BPE, learned onward from the present pieces. Only letters within a word are joined.

    The library learns from characters, so each piece is written as one.
    """
    used = used_pieces(segmenter, texts) & segmenter.scores.keys()
    letters = sorted(filter(_is_of_letters, used))
    piece_of = {chr(code): piece for code, piece in enumerate(letters, _FIRST_CODE)}
    written = {x: " " * x.startswith(SPACE) + code for code, x in piece_of.items()}
    sentences = (pieces for chunk in _chunks(texts) for pieces in segmenter.split(chunk))
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(
        ("".join(written.get(piece, " ") for piece in pieces) for pieces in sentences),
        trainers.BpeTrainer(vocab_size=len(letters) + count, min_frequency=2, show_progress=False),
    )
    learned: dict[str, list[str]] = {}
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        parts = ["".join(piece_of[code] for code in half) for half in pair]
        if "".join(parts) not in segmenter.scores:
            learned.setdefault("".join(parts), parts)
    return learned


def needed_pieces(segmenters: Sequence[Segmenter], used: Iterable[str]) -> set[str]:
    """With these a text is split as before, and one like it is unlikely to meet an `<unk>`."""
    needed = {SPACE, *used, *string.printable}
    needed |= {
        x for segmenter in segmenters for piece in needed for x in segmenter.needed_for(piece)
    }
    return needed | {x.swapcase() for x in needed if len(x) == 1}
