"""From a CTC model's scores to words with their frames: greedily, or with an n-gram model."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fairseq.data import Dictionary
from fairseq.data.data_utils import post_process

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.ngrams import vocabulary_of

_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


class Word(NamedTuple):
    text: str
    start: int
    """Its first letter's first frame."""
    stop: int
    """The frame after its last letter."""


@dataclass(frozen=True)
class LanguageModel:
    path: Path
    lm_weight: float
    word_score: float
    beam: int


def with_spaces(symbol: str, style: str) -> str:
    """What a symbol adds to the text under that `--post-process`, spaces included."""
    left, right = ("x@@", "x") if "@@" in style or style == "subword_nmt" else ("x", "x")
    return post_process(f"{left} {symbol} {right}", style)[1:-1]


class GreedyDecoder:
    """Each frame's best symbol. fairseq's own decoder needs flashlight even for that."""

    def __init__(self, letters: Dictionary, style: str) -> None:
        self._spellings = [with_spaces(symbol, style) for symbol in letters.symbols]
        self._spellings[letters.bos()] = self._spellings[letters.eos()] = ""

    def __call__(self, windows: Iterable[np.ndarray]) -> Iterator[Word]:
        """`windows` are a recording's log-probabilities, each as [frame, symbol]."""
        best = itertools.chain.from_iterable(x.argmax(axis=1).tolist() for x in windows)
        word, frame = Word("", 0, 0), 0
        for symbol, run in itertools.groupby(best):
            start, frame = frame, frame + sum(1 for _ in run)
            for part in re.findall(r" |[^ ]+", self._spellings[symbol]):
                if part != " ":
                    word = Word(word.text + part, word.start if word.text else start, frame)
                elif word.text:
                    yield word
                    word = Word("", 0, 0)
        if word.text:
            yield word


def _labels(spellings: list[str], style: str) -> list[str]:
    """The decoder knows two forms: letters with a space among them, and marked word starts."""
    if all(x == " " or " " not in x for x in spellings) and " " in spellings:
        return spellings
    if style not in ("sentencepiece", "wordpiece", "none"):
        raise UsageError(
            "--lm needs letters with a word boundary, pieces that mark a word's start, or "
            f"phonemes, and this model has --post-process {style} without those; leave out --lm"
        )
    return [_WORD_START * x.startswith(" ") + x.strip() for x in spellings]


class NgramDecoder:
    """A beam search whose words need not be in the language model."""

    def __init__(self, letters: Dictionary, style: str, model: LanguageModel) -> None:
        try:
            from ctc_beam_decoder import build_ctcdecoder
        except ModuleNotFoundError:
            raise UsageError(
                "--lm needs the `ngram` extra; install it, as with `make install EXTRAS=ngram`"
            ) from None
        self._greedy, self._beam = GreedyDecoder(letters, style), model.beam
        self._columns = [letters.bos(), *range(letters.nspecial, len(letters))]
        spellings = [with_spaces(letters[n], style) for n in self._columns[1:]]
        labels, words = ["", *_labels(spellings, style)], vocabulary_of(model.path)
        alphabet = set("".join(spellings))
        strange = [word for word in words if not alphabet.issuperset(word)]
        if len(strange) > len(words) / 2:
            raise UsageError(
                f"the model cannot spell {len(strange)} of the {len(words)} words of {model.path}, "
                f"such as {strange[0]!r}. Is their case another? `fairseq-tpu prepare ngrams "
                "--vocab-from` makes a language model in the model's letters."
            )
        try:
            self._decoder = build_ctcdecoder(
                labels, model.path, words, model.lm_weight, model.word_score
            )
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"--lm {model.path} cannot be loaded: {error}") from None

    def _search(self, scores: np.ndarray, offset: int) -> list[Word]:
        beams = self._decoder.decode_beams(scores[:, self._columns], self._beam, prune_history=True)
        return [Word(text, offset + start, offset + stop) for text, (start, stop) in beams[0][2]]

    def _between_words(self, scores: np.ndarray, seam: int) -> int:
        """A window may end within a word, where a search must not."""
        words = self._greedy([scores])
        return next((word.start for word in words if 0 < word.start < seam < word.stop), seam)

    def __call__(self, windows: Iterable[np.ndarray]) -> Iterator[Word]:
        held, offset = None, 0
        for scores in windows:
            if held is not None:
                scores = np.concatenate([held, scores])
                cut = self._between_words(scores, len(held))
                yield from self._search(scores[:cut], offset)
                scores, offset = scores[cut:], offset + cut
            held = scores
        if held is not None:
            yield from self._search(held, offset)
