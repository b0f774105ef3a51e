"""The rows of one shape on all devices, and what the host knows of them."""

from collections.abc import Sequence

import numpy as np
import torch

from fairseq_tpu.generation.beams import conditions
from fairseq_tpu.generation.engine import padded_sources
from fairseq_tpu.generation.graphs import Graphs
from fairseq_tpu.generation.resident import upload_by_rows
from fairseq_tpu.generation.rows import Orders
from fairseq_tpu.generation.rules import NOTHING, Sentence
from fairseq_tpu.xla.devices import Array
from fairseq_tpu.xla.nests import arrays_in, map_arrays


class RunningBatch:
    def __init__(self, graphs: Graphs, sentences: Sequence[Sentence]) -> None:
        """It starts empty. A sentence's number is its place in `sentences`."""
        self.shape, self._graphs, self._sentences = graphs.shape, graphs, sentences
        self._engine, self._devices = graphs.engine, graphs.engine.devices
        count, rows = self._devices.count, self.shape.rows
        self.ages = np.full((count, rows), NOTHING)
        """[device, row], with NOTHING for an empty one."""
        self._numbers = self.ages.copy()
        self._heads, self._tails = np.full(count, 2 * rows), np.full(count, 2 * rows)
        self._filler = min(sentences, key=lambda sentence: len(sentence.source))
        empty = graphs.set_up(self._inputs(self._numbers))
        self._rows, self._queue = empty["rows"], empty["queue"]

    @property
    def waiting(self) -> np.ndarray:
        """How many sentences each device has in its queue."""
        return self._tails - self._heads

    @property
    def bytes_on_each_device(self) -> int:
        arrays = arrays_in((self._rows, self._queue))
        return sum(x.size * x.dtype.itemsize for x in arrays) // self._devices.count

    def is_empty(self) -> bool:
        return not self.waiting.any() and self.ages.max() == NOTHING

    def can_enqueue(self) -> bool:
        """Whether every device has taken up the older batch of its queue."""
        return self._heads.min() >= self.shape.rows

    def _filled(self, numbers: np.ndarray) -> list[Sentence]:
        return [self._filler if n == NOTHING else self._sentences[n] for n in numbers.flat]

    def _inputs(self, numbers: np.ndarray) -> dict[str, object]:
        rules, sentences = self._graphs.rules, self._filled(numbers)
        sources, lengths = [x.source for x in sentences], [x.length for x in sentences]
        arrays = padded_sources(sources, lengths, self.shape.source, rules.pad)
        arrays |= conditions(rules, sentences, self.shape.steps) | {"numbers": numbers.flatten()}
        return {"states": self._engine.states(), "batch": upload_by_rows(self._devices, arrays)}

    def _upload(self, *arrays: np.ndarray) -> list[Array]:
        tensors = [torch.from_numpy(x.astype(np.int32).flatten()) for x in arrays]
        return self._devices.upload(tensors, [0] * len(tensors))

    def enqueue(self, numbers: np.ndarray) -> None:
        """Encode [device, row] of sentences. Only the last batch may end with NOTHING."""
        self._queue = self._graphs.encode(self._inputs(numbers), {"queue": self._queue})["queue"]
        self._heads = self._heads - self.shape.rows
        self._tails = self.shape.rows + (numbers != NOTHING).sum(axis=1)

    def start(self, most_steps: int, fewest_live: int) -> None:
        """The devices loop, and the host is free until `wait`. See `Orders`."""
        orders = np.broadcast_arrays(self._heads, self._tails, most_steps, fewest_live)
        read = {"queue": self._queue, "orders": Orders(*self._upload(*orders))}
        found = self._graphs.decode({"states": self._engine.states(), **read}, {"rows": self._rows})
        self._rows, self._status = found["rows"], found["status"]

    def wait(self) -> dict[int, np.ndarray]:
        """For each sentence that has ended, its `Beams.finished`."""
        engine, count = self._engine, self._devices.count
        report, self.ages, self._numbers = map_arrays(
            lambda x: x.unflatten(0, (count, -1)).numpy(), self._devices.download(self._status)
        )
        self._heads = report.head[:, 0]
        engine.reads += 1
        engine.steps += int(report.steps.max())
        engine.computed_rows += int(report.steps.sum()) * self.shape.rows
        engine.live_rows += int(report.live_rows.sum())
        ended = np.arange(report.numbers.shape[1]) < report.ended
        return dict(zip(report.numbers[ended].tolist(), report.finished[ended], strict=True))

    def hand_over(self, leaving: np.ndarray, long: "RunningBatch") -> np.ndarray:
        """Move the sentences of those rows to `long`. The result marks those that found no room."""
        origins = np.full_like(long.ages, NOTHING)
        numbers, leaving = origins.copy(), leaving.copy()
        for device, ages in enumerate(long.ages):
            pairs = zip(np.flatnonzero(leaving[device]), np.flatnonzero(ages < 0), strict=False)
            for row, free in pairs:
                origins[device, free], numbers[device, free] = row, self._numbers[device, row]
                ages[free], self.ages[device, row] = self.ages[device, row], NOTHING
                leaving[device, row] = False
        given = conditions(self._graphs.rules, self._filled(numbers), long.shape.steps)
        read = {"origins": self._upload(origins)[0], "given": upload_by_rows(self._devices, given)}
        moved = self._graphs.hand_over(read, {"short": self._rows, "long": long._rows})
        long._numbers = np.where(origins == NOTHING, long._numbers, numbers)
        self._rows, long._rows = moved["short"], moved["long"]
        return leaving
