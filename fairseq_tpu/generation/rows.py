"""One device's rows, each of which holds a sentence, and the loop that keeps them full."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.generation.beams import Beams, advance, first_beams
from fairseq_tpu.generation.choosing import fill, places
from fairseq_tpu.generation.rules import NOTHING, Rules
from fairseq_tpu.xla.loop import State, repeat
from fairseq_tpu.xla.nests import map_arrays
from fairseq_tpu.xla.slices import copy_rows


class Cache(NamedTuple):
    """Of one attention. Each lies as its matmul reads it."""

    keys: Tensor
    """[sentence, head, channel, place]."""
    values: Tensor
    """[sentence, head, place, channel]."""


Caches = list[list[Cache]]
"""By model and layer."""
Memory = tuple[Tensor, list[Cache]] | None
"""Where the source is padding, and what each layer reads of it. A language model has none."""


class Encoded(NamedTuple):
    """What does not change while sentences are decoded. The first axis is the sentence."""

    numbers: Tensor
    """Which sentences they are, or NOTHING."""
    given: dict[str, Tensor]
    """See `conditions`."""
    memories: list[Memory]


class Rows(NamedTuple):
    clock: Tensor
    """The place of the caches that the next step writes."""
    sentences: Encoded
    beams: Beams
    caches: Caches


class Orders(NamedTuple):
    """For one run of the loop."""

    head: Tensor
    tail: Tensor
    """The sentences of the queue from `head` to here are waiting."""
    most_steps: Tensor
    fewest_live: Tensor
    """Once none is waiting, the loop stops with fewer sentences than these."""


class Report(NamedTuple):
    """Of one run of the loop."""

    steps: Tensor
    live_rows: Tensor
    """Summed over the steps."""
    head: Tensor
    ended: Tensor
    """How many sentences have. The first entries of `numbers` and `finished` are theirs."""
    numbers: Tensor
    finished: Tensor


Decode = Callable[[Rows], tuple[Tensor, Caches]]
"""Gives the logits of each hypothesis's next word, and the caches with this step."""


def _where(chosen: Tensor, new: State, old: State) -> State:
    def pick(x: Tensor, y: Tensor) -> Tensor:
        return torch.where(chosen.view(-1, *[1] * (x.dim() - 1)), x, y)

    return map_arrays(pick, new, old)


def _select(tensors: State, rows: Tensor) -> State:
    return map_arrays(lambda x: x.index_select(0, rows), tensors)


def _count(chosen: Tensor) -> Tensor:
    return chosen.int().sum(dim=0, keepdim=True).int()


def _ranks(chosen: Tensor) -> Tensor:
    return chosen.int().cumsum(dim=0, dtype=torch.int32) - 1


def empty_like(sentences: Encoded, count: int) -> Encoded:
    zeros = map_arrays(lambda x: x.new_zeros((count, *x.shape[1:])), sentences)
    return zeros._replace(numbers=zeros.numbers + NOTHING)


def empty_rows(rules: Rules, like: Encoded, steps: int, caches: Caches) -> Rows:
    sentences = empty_like(like, len(like.numbers))
    beams = first_beams(rules, sentences.given["first_word"], steps)
    return Rows(like.numbers.new_zeros(1), sentences, beams, caches)


def _admit(
    rules: Rules, rows: Rows, queue: Encoded, head: Tensor, tail: Tensor
) -> tuple[Rows, Tensor]:
    """Give the empty rows to the sentences that wait. The second result is the new `head`."""
    numbers, given, memories = rows.sentences
    empty = numbers < 0
    origins = head + _ranks(empty)
    fresh = empty & (origins < tail)
    origins = origins * fresh
    numbers, given = _where(fresh, _select((queue.numbers, queue.given), origins), (numbers, given))
    memories = copy_rows(memories, queue.memories, places(len(fresh), fresh), origins, fresh)
    # Rows that stay empty start again too, so that their age never leaves the tables.
    first = first_beams(rules, given["first_word"], rows.beams.words.size(-1))
    beams = _where(empty, first, rows.beams)
    admitted = rows._replace(sentences=Encoded(numbers, given, memories), beams=beams)
    return admitted, head + _count(fresh)


def _without(rows: Rows, leaving: Tensor) -> Rows:
    numbers = fill(rows.sentences.numbers, leaving, NOTHING)
    return rows._replace(sentences=rows.sentences._replace(numbers=numbers))


def _retire(rows: Rows, report: Report) -> tuple[Rows, Report]:
    """Move the sentences that have ended into the report."""
    (numbers, given, _), beams = rows.sentences, rows.beams
    ended = (numbers >= 0) & (beams.are_full() | (beams.age > given["last_step"]))
    to, origins = report.ended + _ranks(ended), places(len(ended), ended)
    held = report.numbers, report.finished
    numbers, finished = copy_rows(held, (numbers, beams.finished), to, origins, ended)
    report = report._replace(ended=report.ended + _count(ended), numbers=numbers, finished=finished)
    return _without(rows, ended), report


def run(
    rules: Rules, decode: Decode, rows: Rows, queue: Encoded, orders: Orders
) -> tuple[Rows, Report]:
    count, _, steps = rows.beams.words.shape

    def goes_on(state: tuple[Rows, Report]) -> Tensor:
        rows, report = state
        are_enough = _count(rows.sentences.numbers >= 0) >= orders.fewest_live
        has_work = (report.head < orders.tail) | are_enough
        # Every row may end in the next step, and the report must have room for them.
        return has_work & (report.steps < orders.most_steps) & (report.ended <= count)

    def step(state: tuple[Rows, Report]) -> tuple[Rows, Report]:
        rows, report = state
        rows, head = _admit(rules, rows, queue, report.head, orders.tail)
        live_rows = report.live_rows + _count(rows.sentences.numbers >= 0)
        rows = rows._replace(beams=rows.beams.writing_at(rows.clock))
        logits, caches = decode(rows)
        beams = advance(rules, rows.beams, logits, rows.sentences.given)
        clock = (rows.clock + 1) * (rows.clock < steps - 1)
        report = report._replace(steps=report.steps + 1, live_rows=live_rows, head=head)
        return _retire(Rows(clock, rows.sentences, beams, caches), report)

    zero, finished = torch.zeros_like(rows.clock), rows.beams.finished
    room = zero.new_zeros(2 * count), finished.new_zeros((2 * count, *finished.shape[1:]))
    return repeat(goes_on, step, (rows, Report(zero, zero, orders.head, zero, *room)))


def _widened(x: Tensor, like: Tensor, padding: int) -> Tensor:
    margins = [n for axis in range(x.dim() - 1, 0, -1) for n in (0, like.size(axis) - x.size(axis))]
    return F.pad(x, margins, value=padding)


def hand_over(
    short: Rows, long: Rows, origins: Tensor, given: dict[str, Tensor]
) -> tuple[Rows, Rows]:
    """Sentences move with all that they have written. Each row of `long` takes the row of `short`
    that `origins` names, if any, and then its entry of `given`."""
    (count, beam, steps), long_steps = short.beams.words.shape, long.beams.words.size(-1)
    arriving, leaving = origins >= 0, (places(count, origins)[:, None] == origins).any(dim=1)
    moving = (short.sentences.numbers, short.sentences.memories, short.beams, short.caches)
    numbers, memories, beams, caches = _select(moving, origins.clamp(min=0))

    # What was written so many steps ago must lie so far behind the clock of the long ring.
    ago = long.clock - places(long_steps, origins)
    ago = torch.where(ago > 0, ago, ago + long_steps)
    written = short.clock - ago
    written = torch.where(written < 0, written + steps, written).clamp(min=0)
    lineage = fill(beams.lineage.index_select(2, written), ago > steps, NOTHING)
    order = (written[:, None] * beam + places(beam, origins)).flatten()
    caches = [
        [Cache(x.keys.index_select(3, order), x.values.index_select(2, order)) for x in layers]
        for layers in caches
    ]

    beams = map_arrays(
        lambda x, like: _widened(x, like, NOTHING), beams._replace(lineage=lineage), long.beams
    )
    # A longer source is filled with padding, which the one boolean tensor marks.
    memories = map_arrays(
        lambda x, like: _widened(x, like, x.dtype == torch.bool), memories, long.sentences.memories
    )
    moved = _where(arriving, (Encoded(numbers, given, memories), beams, caches), long[1:])
    return _without(short, leaving), Rows(long.clock, *moved)
