"""Decode sentences on all devices. Each shape has two graphs: its start, and one step."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.search_shapes import STEPS_PER_READ, SearchShape, SearchShapes
from fairseq_tpu.generation import beams as beaming
from fairseq_tpu.generation import decoder
from fairseq_tpu.generation.beams import Beams
from fairseq_tpu.generation.resident import upload_by_rows
from fairseq_tpu.generation.rules import Hypothesis, Rules, Sentence
from fairseq_tpu.generation.work import Work, of_ensemble, padded_sources
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.program import Named
from fairseq_tpu.xla.tracing import enter, leave, tracing_device

logger = logging.getLogger(__name__)

START, STEP = "encoding", "decoding"
"""The names of the graphs."""


class Search:
    def __init__(self, work: Work, rules: Rules) -> None:
        self.work, self.rules, self._devices = work, rules, work.devices
        self._shapes = SearchShapes(work.limits, work.devices.count, rules.beam)
        self._start = work.policy.program(START, self._trace_start, work.devices)
        self._step = work.policy.program(STEP, self._trace_step, work.devices)
        # The models are ones that we know, and no Python value of theirs changes.
        self._start.rechecks = self._step.rechecks = False
        self._compiled: set[SearchShape] = set()

    def _assign(
        self, sentences: Sequence[Sentence], expected: int | None
    ) -> tuple[dict[SearchShape, np.ndarray], SearchShape | None]:
        lengths, widths = np.array([(len(own.source), own.width) for own in sentences]).T
        rules = self.rules
        return self._shapes.assign(lengths, widths, rules.steps_for, rules.min_len, expected)

    def shapes_for(
        self, sentences: Sequence[Sentence], expected: int | None = None
    ) -> list[SearchShape]:
        first, last = self._assign(sentences, expected)
        return sorted({*first, *filter(None, [last])})

    def rehearse(self, sentences: Sequence[Sentence], shape: SearchShape) -> Any:
        """One step, on the shortest of the sentences."""
        shortest = min(sentences, key=lambda sentence: len(sentence.source))
        return next(self._steps([shortest] * (shape.rows * self._devices.count), shape))

    def compile(self, sentences: Sequence[Sentence], expected: int | None = None) -> None:
        """Every shape that they may need, whatever the model goes on to write."""
        for shape in self.shapes_for(sentences, expected):
            if shape not in self._compiled:
                logger.info("compiling generation for %s", shape)
                finished = self.rehearse(sentences, shape).finished
                if self._devices.hosts > 1:  # There, reading takes a graph too.
                    self.work.read(finished)
                self._compiled.add(shape)

    def __call__(
        self, sentences: Sequence[Sentence], expected: int | None = None
    ) -> list[list[Hypothesis]]:
        """For `expected`, see `SearchShapes.assign`."""
        self.compile(sentences, expected)
        first, last = self._assign(sentences, expected)
        found: dict[int, list[Hypothesis]] = {}
        for shape, examples in first.items():
            found |= self._decode(sentences, shape, examples)
        if last is not None:
            left = [n for examples in first.values() for n in examples.tolist() if n not in found]
            found |= self._decode(sentences, last, np.array(left, int))
        return [found[example] for example in range(len(sentences))]

    def _decode(
        self, sentences: Sequence[Sentence], shape: SearchShape, examples: np.ndarray
    ) -> dict[int, list[Hypothesis]]:
        """Those that come to an end in this shape."""
        rules, found = self.rules, {}
        for turn in self.work.turns(shape, examples):
            own = [sentences[example] for example in turn]
            most = np.array([rules.steps_for(sentence.width) for sentence in own])
            for steps, beams in enumerate(self._steps(own, shape), 1):
                self.work.steps += 1
                if steps % STEPS_PER_READ == 0:
                    finished = self.work.read(beams.finished)
                    if (done := beaming.are_full(finished) | (most <= steps)).all():
                        break
            rows = {int(turn[row]): row for row in np.flatnonzero(done)}
            for example, row in rows.items():
                found[example] = beaming.hypotheses(rules, finished[row])
        return found

    def _steps(self, sentences: Sequence[Sentence], shape: SearchShape) -> Iterator[Any]:
        devices, rules, self._shape = self._devices, self.rules, shape
        states = self.work.states()
        sources, lengths = [own.source for own in sentences], [own.length for own in sentences]
        inputs = upload_by_rows(devices, padded_sources(sources, lengths, shape.source, rules.pad))
        started = self._start({"states": states, "inputs": inputs}, variant=shape)
        given = upload_by_rows(devices, beaming.conditions(rules, sentences, shape.steps))
        read = {"states": states, "memories": started["memories"], "given": given}
        beams = beaming.first_beams(rules, sentences, shape.steps, devices.count)
        uploaded: Any = devices.upload(beams, [0] * len(beams))
        changing = {"beams": Beams(*uploaded), "caches": started["caches"]}
        for _ in range(shape.steps):
            changing = self._step(read, changing, variant=shape)
            yield changing["beams"]

    def _trace_start(self, states: list[ModelState], inputs: dict[str, Tensor]) -> Named:
        shape, own, device = self._shape, enter(inputs, 0), tracing_device()
        memories, caches = [], []
        for model, state in zip(self.work.models, states, strict=True):
            with model.on_one_device(state, own) as root:
                memories.append(decoder.encode(model.static, own))
            sizes = decoder.cache_shapes(root, shape.rows, self.rules.beam, shape.steps)
            dtype = model.static.settings.dtype
            caches.append([torch.zeros(size, dtype=dtype, device=device) for size in sizes])
        return leave({"memories": memories, "caches": caches})

    def _trace_step(
        self,
        beams: Beams,
        caches: list[list[Tensor]],
        states: list[ModelState],
        memories: list[list[Tensor]],
        given: dict[str, Tensor],
    ) -> Named:
        """Each list has an entry for each model."""
        beams, caches, memories, given = enter((beams, caches, memories, given), 0)
        beams, scores = beams.with_this_step(), []
        for place, model in enumerate(self.work.models):
            with model.on_one_device(states[place], {}):
                logits, caches[place] = decoder.decode(
                    model.static, beams, memories[place], caches[place], self.rules.temperature
                )
            scores.append(logits)
        if len(scores) > 1:
            scores = [of_ensemble([logits.log_softmax(dim=-1) for logits in scores])]
        beams = beaming.advance(self.rules, beams, scores[0], given)
        return leave({"beams": beams, "caches": caches})
