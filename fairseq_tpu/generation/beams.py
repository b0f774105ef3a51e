"""The hypotheses of one device's sentences, and one step of the search on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.padding import pad_to
from fairseq_tpu.batching.shapes import TILE
from fairseq_tpu.generation.choosing import Blocks, draw, places, take
from fairseq_tpu.generation.repeats import without_repeats
from fairseq_tpu.generation.rules import NOTHING, Hypothesis, Rules, Sentence, hypothesis


class Beams(NamedTuple):
    """All but `step` are [sentence, hypothesis, ...]."""

    step: Tensor
    scores: Tensor
    words: Tensor
    """What the decoder reads at each step."""
    sums: Tensor
    """The score after each step."""
    lineage: Tensor
    """For each step, which hypothesis wrote this one's keys and values. Those never move."""
    finished: Tensor
    """Slots with the `words` and `sums` of those that have ended, in the order of their ending."""

    def now(self) -> Tensor:
        return places(self.words.size(-1), self.words) == self.step

    def last_words(self) -> Tensor:
        return torch.where(self.now(), self.words, 0).sum(dim=-1).int()

    def with_this_step(self) -> "Beams":
        own = places(self.words.size(1), self.words)[:, None]
        return self._replace(lineage=torch.where(self.now(), own, self.lineage))


def first_beams(rules: Rules, sentences: Sequence[Sentence], steps: int, devices: int) -> Beams:
    """On the host, for all devices."""
    shape = (len(sentences), rules.beam, steps)
    words = torch.full(shape, NOTHING, dtype=torch.int32)
    scores, lineage = torch.zeros(shape[:2]), words.clone()
    words[..., 0] = torch.tensor([sentence.first_word for sentence in sentences])[:, None]
    if not rules.sampling:
        scores[:, 1:] = -math.inf
    finished = torch.full((*shape[:2], 2, steps), float(NOTHING))
    step = torch.zeros(devices, dtype=torch.int32)
    return Beams(step, scores, words, torch.zeros(shape), lineage, finished)


def conditions(rules: Rules, sentences: Sequence[Sentence], steps: int) -> dict[str, np.ndarray]:
    """What each sentence must, or must not, write at each step, and its luck."""
    columns = np.arange(steps)
    last = np.array([rules.steps_for(sentence.width) - 1 for sentence in sentences])[:, None]
    prefixes = np.stack([pad_to(own.prefix[:steps], (steps,), NOTHING) for own in sentences])
    forced = np.where(prefixes == rules.pad, NOTHING, prefixes)
    arrays = {
        "forced": np.where(columns >= last, rules.end, forced).astype(np.int32),
        "copied": (forced == rules.end) & (columns > 0) & (columns < last),
        # fairseq waives --min-len while any sentence of the batch is within its prefix.
        "unending": (columns < rules.min_len) & (prefixes == NOTHING),
    }
    if rules.sampling:  # Drawn here, so that a sentence that starts again draws the same.
        luck = (np.random.default_rng(sentence.seed) for sentence in sentences)
        arrays["draws"] = np.stack([x.random((steps, rules.beam, 2), np.float32) for x in luck])
    return arrays


def _allowed(
    rules: Rules, scores: Tensor, words: Tensor, forced: Tensor, unending: Tensor
) -> Tensor:
    """`scores` are those of `words`, and have three axes, with the sentences first."""
    forced, unending = forced[..., None], unending[..., None]
    barred = (words == rules.pad) | (unending & (words == rules.end))
    barred = barred | ((forced != NOTHING) & (words != forced))
    if rules.unk_penalty:
        scores = scores - torch.where(words == rules.unk, rules.unk_penalty, 0.0).float()
    return torch.where(barred | (scores != scores), -math.inf, scores)


def _unrepeated(rules: Rules, beams: Beams, scores: Tensor) -> Tensor:
    if not rules.ngram:
        return scores
    flat = without_repeats(scores.flatten(0, 1), beams.words.flatten(0, 1), beams.step, rules.ngram)
    return flat.view_as(scores)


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
    tops = torch.where(is_open & (tops == tops), tops, -math.inf)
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
    beam, step = rules.beam, beams.step
    forced, unending = (given[name].index_select(1, step) for name in ("forced", "unending"))
    if rules.sampling:
        scores = _unrepeated(rules, beams, logits.log_softmax(dim=-1))
        scores = _allowed(rules, scores, places(scores.size(-1), scores), forced, unending)
        draws = given["draws"].index_select(1, step).reshape(-1, 2)
        drawn = draw(scores.flatten(0, 1), draws, rules.top_k, rules.top_p)
        totals, words = (x.view_as(beams.scores) for x in drawn)
        totals, parents = totals + beams.scores, places(beam, scores).expand_as(words)
    else:
        totals, parents, words = _candidates(rules, beams, logits, forced, unending)
        # fairseq copies the one hypothesis of a prefix that ends into every slot.
        copies = given["copied"].index_select(1, step) & (places(2 * beam, step) < beam)
        totals, parents, words = (
            torch.where(copies, x[:, :1], x) for x in (totals, parents, words)
        )
    ends = (words == rules.end) & (totals > -math.inf)
    finished = _finish(beams, ends[:, :beam], totals, parents)
    if rules.sampling:
        totals = torch.where(ends, -math.inf, totals)
    else:
        _, going_on = _filling(0, ~ends, beam)
        totals, parents, words = (take(x, going_on) for x in (totals, parents, words))
    following = places(beams.words.size(-1), words) == beams.step + 1
    return Beams(
        beams.step + 1,
        totals,
        torch.where(following, words[..., None], take(beams.words, parents)),
        torch.where(beams.now(), totals[..., None], take(beams.sums, parents)),
        take(beams.lineage, parents),
        finished,
    )


def are_full(finished: np.ndarray) -> np.ndarray:
    return finished[:, -1, 0, 0] >= 0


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
    return [hypothesis(*own) for own in sorted(found, key=lambda own: -own[2])]
