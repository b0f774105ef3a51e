"""BART's noise with fairseq's distribution, in a few NumPy calls and from one given generator.

The first and the last token of a sample stay as they are.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator


@dataclass(frozen=True)
class Noise:
    mask_index: int
    vocabulary: int
    full_stop: int
    mask: float = 0.0
    mask_random: float = 0.0
    insert: float = 0.0
    rotate: float = 0.0
    permute_sentences: float = 0.0
    span_mean: float | None = None
    """Spans have Poisson lengths with this mean, in words. None masks single words."""
    replace_length: int = 1

    def apply(
        self, tokens: np.ndarray, starts_word: np.ndarray | None, random: Generator
    ) -> np.ndarray:
        """`starts_word` is a table over the vocabulary; without it each token is a word."""
        if self.permute_sentences > 0:
            tokens = self._permute_sentences(tokens, random)
        if self.mask > 0:
            tokens = self._mask_words(tokens, starts_word, random)
        if self.insert > 0:
            tokens = self._insert(tokens, self.insert, random)
        if self.rotate > 0 and random.random() < self.rotate:
            cut = random.integers(1, max(2, len(tokens)))
            tokens = np.concatenate([tokens[:1], tokens[cut:-1], tokens[1:cut], tokens[-1:]])
        return tokens

    def room_for(self, sizes: np.ndarray) -> np.ndarray:
        """A length that the noised form of each sample hardly ever exceeds."""
        room = sizes.astype(np.int64)
        if self.mask > 0 and self.span_mean is not None:
            masked = sizes * self.mask
            spans = (masked + 3 * np.sqrt(masked)) / self.span_mean
            if self.replace_length == -1:
                empty_spans = spans * math.exp(-self.span_mean)
                room = room + np.ceil(empty_spans + 4 * np.sqrt(empty_spans) + 1).astype(np.int64)
            else:
                # Each span leaves at most one token. Those that overlap remove fewer between them.
                growth = np.ceil(spans + masked * (self.mask / 2 - 1)).astype(np.int64)
                room = room + np.maximum(growth, 2 * (sizes <= 30))
        return room + np.ceil(room * self.insert).astype(np.int64)

    def _permute_sentences(self, tokens: np.ndarray, random: Generator) -> np.ndarray:
        stops = tokens == self.full_stop
        stops[-2] = True
        ends = np.flatnonzero(stops[1:] & ~stops[:-1]) + 2
        if len(ends) < 2:
            return tokens
        order = np.arange(len(ends))
        moved = random.permutation(len(ends))[: math.ceil(len(ends) * self.permute_sentences)]
        order[moved] = random.permutation(moved)
        starts = np.concatenate([[1], ends[:-1]])[order]
        lengths = ends[order] - starts
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        permuted = tokens.copy()
        permuted[1 : ends[-1]] = tokens[np.arange(len(shifts)) + shifts]
        return permuted

    def _span_lengths(self, budget: int, random: Generator) -> np.ndarray:
        if self.span_mean is None:
            return np.ones(budget, np.int64)
        draws = int(1.5 * budget / self.span_mean) + 4
        lengths = random.poisson(self.span_mean, draws)
        while (total := lengths.cumsum())[-1] < budget:
            lengths = np.concatenate([lengths, random.poisson(self.span_mean, draws)])
        last = total.searchsorted(budget)
        lengths[last] -= total[last] - budget
        return lengths[: last + 1]

    def _mask_words(
        self, tokens: np.ndarray, starts_word: np.ndarray | None, random: Generator
    ) -> np.ndarray:
        size = len(tokens)
        words = np.arange(1, size - 1)
        if starts_word is not None:
            words = words[starts_word[tokens[1:-1]]]
        # In fp32, as fairseq rounds it.
        budget = math.ceil(np.float32(len(words)) * np.float32(self.mask))
        if not budget:
            return tokens
        drawn = self._span_lengths(budget, random)
        lengths = drawn[drawn > 0]
        first_words = random.choice(len(words), len(lengths), replace=False)
        bounds = np.append(words, size - 1)
        starts, ends = bounds[first_words], bounds[np.minimum(first_words + lengths, len(words))]

        # Up to where the spans that start at or before each token reach.
        reach = np.zeros(size, np.int64)
        reach[starts] = ends
        reach = np.maximum.accumulate(reach)
        places = np.arange(size)
        if self.replace_length == 0:
            tokens = tokens[reach <= places]
        elif self.replace_length == 1:
            tokens = self._replace(tokens, starts, starts, random)
            tokens = tokens[np.append(True, reach[:-1] <= places[1:])]
        else:
            covered = places[reach > places]
            tokens = self._replace(tokens, covered, reach.searchsorted(covered, "right"), random)
        if empty := len(drawn) - len(lengths):
            tokens = self._insert(tokens, empty / len(tokens), random)
        return tokens

    def _replace(
        self, tokens: np.ndarray, places: np.ndarray, spans: np.ndarray, random: Generator
    ) -> np.ndarray:
        """Each span, named by where it starts, gets either masks or random tokens."""
        tokens = tokens.copy()
        tokens[places] = self.mask_index
        if self.mask_random > 0:
            chosen = places[(random.random(len(tokens)) < self.mask_random)[spans]]
            tokens[chosen] = random.integers(1, self.vocabulary, len(chosen))
        return tokens

    def _insert(self, tokens: np.ndarray, share: float, random: Generator) -> np.ndarray:
        count = math.ceil(len(tokens) * share)
        places = random.choice(len(tokens) + count - 2, count, replace=False) + 1
        original = np.ones(len(tokens) + count, bool)
        original[places] = False
        longer = np.full(len(original), self.mask_index)
        longer[original] = tokens
        if at_random := math.ceil(count * self.mask_random):
            longer[places[:at_random]] = random.integers(1, self.vocabulary, at_random)
        return longer
