"""The hypotheses of one device's sentences, and one step of the search on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import TILE
from fairseq_tpu.generation.choosing import Blocks, draw, fill, places, take
from fairseq_tpu.generation.repeats import without_repeats
from fairseq_tpu.generation.rules import NOTHING, Hypothesis, Rules, Sentence, hypothesis


class Beams(NamedTuple):
    """All but `age` are [sentence, hypothesis, ...]."""

    age: Tensor
    """How many steps each sentence has taken."""
    scores: Tensor
    words: Tensor
    """What the decoder reads at each step."""
    sums: Tensor
    """The score after each step."""
    lineage: Tensor
    """For each place of the caches, which hypothesis wrote this one's keys and values there."""
    finished: Tensor
    """Slots with the `words` and `sums` of those that have ended, in the order of their ending."""

    def now(self, later: int = 0) -> Tensor:
        return places(self.words.size(-1), self.words) == self.age[:, None, None] + later

    def last_words(self) -> Tensor:
        return torch.where(self.now(), self.words, 0).sum(dim=-1).int()

    def writing_at(self, place: Tensor) -> "Beams":
        """With each hypothesis as the writer of that place of the caches."""
        _, beam, steps = self.lineage.shape
        writers = places(beam, place)[:, None]
        lineage = torch.where(places(steps, place) == place, writers, self.lineage)
        return self._replace(lineage=lineage)

    def are_full(self) -> Tensor:
        return self.finished[:, -1, 0, 0] >= 0


def first_beams(rules: Rules, first_words: Tensor, steps: int) -> Beams:
    shape = (len(first_words), rules.beam, steps)
    nothing = first_words.new_full(shape, NOTHING)
    words = torch.where(places(steps, nothing) == 0, first_words[:, None, None], nothing)
    sums = torch.zeros_like(nothing, dtype=torch.float32)
    scores = sums[..., 0]
    if not rules.sampling:
        scores = fill(scores, places(rules.beam, scores) > 0, -math.inf)
    finished = sums.new_full((*shape[:2], 2, steps), NOTHING)
    return Beams(torch.zeros_like(first_words), scores, words, sums, nothing, finished)


def conditions(rules: Rules, sentences: Sequence[Sentence], steps: int) -> dict[str, np.ndarray]:
    """What each sentence must, or must not, write at each step, and its random numbers."""
    columns = np.arange(steps)
    last = np.array([rules.steps_for(sentence.width) - 1 for sentence in sentences])[:, None]
    prefixes = np.stack(
        [pad_to(sentence.prefix[:steps], (steps,), NOTHING) for sentence in sentences]
    )
    forced = np.where(prefixes == rules.pad, NOTHING, prefixes)
    arrays = {
        "first_word": np.array([sentence.first_word for sentence in sentences], np.int32),
        "last_step": last[:, 0].astype(np.int32),
        "forced": np.where(columns >= last, rules.end, forced).astype(np.int32),
        "copied": (forced == rules.end) & (columns > 0) & (columns < last),
        # fairseq waives --min-len while any sentence of the batch is within its prefix.
        "unending": (columns < rules.min_len) & (prefixes == NOTHING),
    }
    if rules.sampling:  # Drawn here, so that they do not depend on a sentence's row or shape.
        rngs = (np.random.default_rng(sentence.seed) for sentence in sentences)
        arrays["draws"] = np.stack([x.random((steps, rules.beam, 2), np.float32) for x in rngs])
    return arrays


def _allowed(
    rules: Rules, scores: Tensor, words: Tensor, forced: Tensor, unending: Tensor
) -> Tensor:
    """`scores` are those of `words`, and have three axes, with the sentences first."""
    forced, unending = forced[..., None], unending[..., None]
    barred = (words == rules.pad) | (unending & (words == rules.end))
    barred = barred | ((forced != NOTHING) & (words != forced))
    if rules.unk_penalty:
        scores = torch.where(words == rules.unk, scores - rules.unk_penalty, scores)
    return fill(scores, barred | (scores != scores), -math.inf)


def _unrepeated(rules: Rules, beams: Beams, scores: Tensor) -> Tensor:
    if not rules.ngram:
        return scores
    return without_repeats(scores, beams.words, beams.age[:, None, None], rules.ngram)


def _candidates(
    rules: Rules, beams: Beams, logits: Tensor, forced: Tensor, unending: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Most of a step goes to passes over the vocabulary, so the rules see only a few blocks."""
    offsets = beams.scores - Blocks(logits).log_total()
    blocks = Blocks(_unrepeated(rules, beams, logits))

    def totals(scores: Tensor, parents: Tensor, words: Tensor) -> Tensor:
        return _allowed(rules, scores + take(offsets, parents)[..., None], words, forced, unending)

    numbers, tops = places(blocks.tops.size(-1), logits), blocks.tops + offsets[..., None]
    within = forced[..., None] - numbers * TILE
    is_open = (forced[..., None] == NOTHING) | ((within >= 0) & (within < TILE))
    tops = fill(tops, ~is_open | (tops != tops), -math.inf)
    everyone = places(rules.beam, logits).expand_as(offsets)
    for block in sorted({word // TILE for word in (rules.pad, rules.unk, rules.end)}):
        scores, words = blocks.at(everyone, torch.full_like(everyone, block))
        top = totals(scores, everyone, words).amax(dim=-1, keepdim=True)
        tops = torch.where(numbers == block, top, tops)
    return blocks.best(2 * rules.beam, tops, totals)


def _filling(first: Tensor | int, chosen: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """The `chosen` go into slots from `first` on. Which slots they fill, and with which."""
    goes_to = first + chosen.int().cumsum(dim=1, dtype=torch.int32) - 1
    hits = chosen[:, None] & (goes_to[:, None] == places(slots, chosen)[:, None])
    return hits.any(dim=-1), torch.where(hits, places(chosen.size(1), chosen), 0).sum(dim=-1).int()


def _finish(beams: Beams, ends: Tensor, scores: Tensor, parents: Tensor) -> Tensor:
    taken = (beams.finished[:, :, 0, 0] >= 0).sum(dim=1, keepdim=True).int()
    filled, chosen = _filling(taken, ends, ends.size(1))
    parents = take(parents, chosen)
    sums = torch.where(beams.now(), take(scores, chosen)[..., None], take(beams.sums, parents))
    ended = torch.stack([take(beams.words, parents).float(), sums], dim=2)
    return torch.where(filled[..., None, None], ended, beams.finished)


def advance(rules: Rules, beams: Beams, logits: Tensor, given: dict[str, Tensor]) -> Beams:
    """`logits` are those of each hypothesis's next word."""
    beam, age = rules.beam, beams.age[:, None]
    forced, unending = (take(given[name], age) for name in ("forced", "unending"))
    if rules.sampling:
        scores = _unrepeated(rules, beams, logits.log_softmax(dim=-1))
        scores = _allowed(rules, scores, places(scores.size(-1), scores), forced, unending)
        draws = take(given["draws"], age).reshape(-1, 2)
        drawn = draw(scores.flatten(0, 1), draws, rules.top_k, rules.top_p)
        totals, words = (x.view_as(beams.scores) for x in drawn)
        totals, parents = totals + beams.scores, places(beam, scores).expand_as(words)
    else:
        totals, parents, words = _candidates(rules, beams, logits, forced, unending)
        # fairseq copies the one hypothesis of a prefix that ends into every slot.
        copies = take(given["copied"], age) & (places(2 * beam, age) < beam)
        totals, parents, words = (
            torch.where(copies, x[:, :1], x) for x in (totals, parents, words)
        )
    ends = (words == rules.end) & (totals > totals.new_full((), -math.inf))
    finished = _finish(beams, ends[:, :beam], totals, parents)
    if rules.sampling:
        totals = fill(totals, ends, -math.inf)
    else:
        _, going_on = _filling(0, ~ends, beam)
        totals, parents, words = (take(x, going_on) for x in (totals, parents, words))
    return Beams(
        beams.age + 1,
        totals,
        torch.where(beams.now(later=1), words[..., None], take(beams.words, parents)),
        torch.where(beams.now(), totals[..., None], take(beams.sums, parents)),
        take(beams.lineage, parents),
        finished,
    )


def hypotheses(rules: Rules, finished: np.ndarray) -> list[Hypothesis]:
    """From one sentence's slots, with the best first."""
    read, sums = finished[:, 0], finished[:, 1]
    words, steps = np.roll(read, -1, axis=1).astype(np.int64), sums.copy()
    steps[:, 1:] -= sums[:, :-1]
    found = []
    for slot, length in enumerate((read >= 0).sum(axis=1).tolist()):
        if length:
            words[slot, length - 1] = rules.end
            score = sums[slot, length - 1] / np.float32(length**rules.length_penalty)
            found.append((words[slot, :length], steps[slot, :length], score))
    return [hypothesis(*entry) for entry in sorted(found, key=lambda entry: -entry[2])]
