"""Decode sentences on all devices. The host feeds their queues, and tells their loops when to stop.

A step costs by the length of its caches, and few sentences come near the length that they may
reach. So most rows have short caches, and a sentence that fills one moves to a row with a long one.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fairseq_tpu.data.batching.search_shapes import SearchShape, SearchShapes, on_grid
from fairseq_tpu.errors import UsageError
from fairseq_tpu.generation.batch import RunningBatch
from fairseq_tpu.generation.beams import hypotheses
from fairseq_tpu.generation.engine import Engine
from fairseq_tpu.generation.graphs import DECODE, ENCODE, HAND_OVER, SET_UP, Graphs
from fairseq_tpu.generation.rules import NOTHING, Hypothesis, Rules, Sentence

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 8
"""Of a run of the loop. A sentence moves when its cache has no room for so many more."""
_FEW_BATCHES = 8
"""A shape ends on rows that are half empty, so fewer batches than these share a longer one."""
_LAST_FEW = 4
"""The last sentences of a shape move on, once they fill only one in so many rows."""

Graph = tuple[str, SearchShape] | tuple[str, SearchShape, SearchShape]
"""Its name and its shapes."""


class Route(NamedTuple):
    """Sentences, the shape in which they start, and those to which they may move in turn."""

    numbers: np.ndarray
    shapes: list[SearchShape]

    def graphs(self) -> set[Graph]:
        graphs: set[Graph] = {(name, shape) for name in (SET_UP, DECODE) for shape in self.shapes}
        moves = {(HAND_OVER, *pair) for pair in itertools.pairwise(self.shapes)}
        return graphs | moves | {(ENCODE, self.shapes[0])}


def _for_the_last(long: SearchShape) -> list[SearchShape]:
    """The very last sentences may take hundreds of steps, so they get a shape of their own."""
    rows = long.rows // _LAST_FEW
    return [replace(long, rows=rows)] if rows > 1 else []


class Search:
    def __init__(self, engine: Engine, rules: Rules) -> None:
        self.engine, self.rules = engine, rules
        self._shapes = SearchShapes(engine.limits, engine.devices.count, rules.beam)
        self._graphs = functools.cache(functools.partial(Graphs, engine, rules))
        self._compiled: set[Graph] = set()

    def _padded_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """The next power of two, or the one after it for those that share a longer shape."""
        padded, devices = np.array(list(map(on_grid, lengths))), self.engine.devices.count
        for length in np.unique(padded)[::-1].tolist():
            count, longer = (int((padded == n).sum()) for n in (length, 2 * length))
            rows = devices * self._shapes.rows_for(length, count)
            # Many sentences are not worth padding for the sake of a few.
            if count <= min(_FEW_BATCHES * rows, 4 * longer):
                padded[padded == length] = 2 * length
        return padded

    def _routes(self, sentences: Sequence[Sentence], expected: int | None) -> list[Route]:
        """The longest go first, so that the last rows empty together."""
        lengths, widths = np.array([(len(x.source), x.width) for x in sentences]).T
        rules, routes = self.rules, []
        first, long = self._shapes.assign(
            self._padded_lengths(lengths), widths, rules.steps_for, rules.min_len, expected
        )
        for shape, numbers in sorted(first.items(), reverse=True):
            is_short = shape.steps < rules.steps_for(widths[numbers].max())
            in_order = numbers[np.argsort(-lengths[numbers], kind="stable")]
            later = [long, *_for_the_last(long)] if long and is_short else []
            routes.append(Route(in_order, [shape, *later]))
        return routes

    def graphs_for(self, sentences: Sequence[Sentence], expected: int | None = None) -> set[Graph]:
        """All that they may need, whatever the model goes on to write."""
        return {graph for route in self._routes(sentences, expected) for graph in route.graphs()}

    def shapes_for(self, sentences: Sequence[Sentence]) -> list[SearchShape]:
        return sorted({graph[1] for graph in self.graphs_for(sentences)})

    def dry_run(
        self, sentences: Sequence[Sentence], shape: SearchShape, expected: int | None = None
    ) -> None:
        """Run the graphs that start in a shape, on empty rows. This reads nothing."""
        graphs, batch = self.graphs_for(sentences, expected), self._batch(sentences, shape)
        if (ENCODE, shape) in graphs:
            batch.enqueue(batch.ages)
        batch.start(most_steps=0, fewest_live=1)
        for _, short, *longer in sorted(graphs):
            if short == shape and longer:
                batch.hand_over(batch.ages >= 0, self._batch(sentences, *longer))

    def waiting_bytes(self, sentences: Sequence[Sentence]) -> int:
        """What the long shapes keep on each device while another shape is decoded."""
        later = self._later_batches(sentences, self._routes(sentences, None))
        return sum(batch.bytes_on_each_device for batch in later)

    def compile(self, sentences: Sequence[Sentence], expected: int | None = None) -> None:
        missing = self.graphs_for(sentences, expected) - self._compiled
        for shape in sorted({graph[1] for graph in missing}):
            logger.info("compiling generation for %s", shape)
            self.dry_run(sentences, shape, expected)
        self._compiled |= missing

    def _batch(self, sentences: Sequence[Sentence], shape: SearchShape) -> RunningBatch:
        return RunningBatch(self._graphs(shape), sentences)

    def _later_batches(
        self, sentences: Sequence[Sentence], routes: list[Route]
    ) -> list[RunningBatch]:
        """Those to which sentences may move. All routes that have any share them."""
        shapes = max((route.shapes[1:] for route in routes), key=len)
        return [self._batch(sentences, shape) for shape in shapes]

    def __call__(
        self, sentences: Sequence[Sentence], expected: int | None = None
    ) -> list[list[Hypothesis]]:
        """For `expected`, see `SearchShapes.assign`."""
        self.compile(sentences, expected)
        routes, decoding = self._routes(sentences, expected), _Decoding(self.engine, self.rules)
        later = self._later_batches(sentences, routes)
        for numbers, (shape, *moves) in routes:
            decoding.decode(self._batch(sentences, shape), numbers, later[0] if moves else None)
        for batch, following in itertools.zip_longest(later, later[1:]):
            decoding.decode(batch, np.zeros(0, int), following)
        found = decoding.results()
        if not all(found.values()):  # fairseq's search fails an assertion here.
            raise UsageError(
                "a sentence has no hypothesis with a finite score: either the model computes NaNs, "
                "or its prefix breaks --no-repeat-ngram-size or --min-len"
            )
        return [found[number] for number in range(len(sentences))]


class _Decoding:
    def __init__(self, engine: Engine, rules: Rules) -> None:
        self._engine, self._rules = engine, rules
        self._ended: dict[int, np.ndarray] = {}
        self._found: dict[int, list[Hypothesis]] = {}

    def results(self) -> dict[int, list[Hypothesis]]:
        self._found |= {n: hypotheses(self._rules, slots) for n, slots in self._ended.items()}
        self._ended = {}
        return self._found

    def run(self, batch: RunningBatch, most_steps: int, fewest_live: int) -> None:
        self._engine.between_batches()
        batch.start(most_steps, fewest_live)
        self.results()  # Those of the run before, while the devices work.
        self._ended = batch.wait()

    def decode(
        self, batch: RunningBatch, numbers: np.ndarray, following: RunningBatch | None
    ) -> None:
        """Until those sentences, and any that it holds, have ended or have moved to `following`."""
        shape, left = batch.shape, len(numbers)
        batches = self._engine.batches(shape, numbers)
        ranks = np.arange(batch.ages.size).reshape(shape.rows, -1).T
        few = min(shape.rows // _LAST_FEW, following.shape.rows) if following else 0
        is_short = following is not None and shape.steps < following.shape.steps
        while left > 0 or not batch.is_empty():
            while left > 0 and batch.can_enqueue():
                batch.enqueue(np.where(ranks < left, next(batches).reshape(ranks.shape), NOTHING))
                left -= ranks.size
            # A sentence that goes on also holds the word that it will read next.
            room = shape.steps - (max(0, batch.ages.max()) + 1 if is_short else 0)
            self.run(batch, room, shape.rows if left > 0 else few + 1)
            if following:
                live = batch.ages >= 0
                are_last = (left <= 0) & (batch.waiting == 0) & (live.sum(axis=1) <= few)
                are_old = is_short & (batch.ages >= shape.steps - _FEWEST_STEPS)
                self._move(batch, are_old | (live & are_last[:, None]), following)

    def _move(self, batch: RunningBatch, leaving: np.ndarray, following: RunningBatch) -> None:
        """`following` takes steps only if it is full, and so they are spent on live rows."""
        while leaving.any():
            if (leaving.any(axis=1) & (following.ages < 0).any(axis=1)).any():
                leaving = batch.hand_over(leaving, following)
            else:
                self.run(following, _FEWEST_STEPS, 1)
