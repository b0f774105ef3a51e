"""`--score-reference`: one graph for each shape."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.search_shapes import SearchShape, SearchShapes, on_grid
from fairseq_tpu.generation.choosing import fill, places
from fairseq_tpu.generation.decoder import logits_of
from fairseq_tpu.generation.engine import Engine, of_ensemble, padded_sources
from fairseq_tpu.generation.resident import upload_by_rows
from fairseq_tpu.generation.rules import Hypothesis, hypothesis
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.program import Named
from fairseq_tpu.xla.tracing import enter, leave

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    """One row of a stock batch, with its padding."""

    source: np.ndarray
    length: int
    target: np.ndarray
    before: np.ndarray | None
    """What the decoder reads. A language model reads the source."""


def references(sample: Any) -> list[Reference]:
    inputs = {name: tensor.numpy() for name, tensor in sample["net_input"].items()}
    sources, lengths = inputs["src_tokens"], inputs["src_lengths"].tolist()
    before = inputs.get("prev_output_tokens", [None] * len(sources))
    rows = zip(sources, lengths, sample["target"].numpy(), before, strict=True)
    return [Reference(*row) for row in rows]


class Scoring:
    def __init__(self, engine: Engine, pad: int) -> None:
        self.engine, self._pad = engine, pad
        self._shapes = SearchShapes(engine.limits, engine.devices.count)
        self._score = engine.policy.program("scoring", self._trace, engine.devices)
        self._score.rechecks = False

    def __call__(
        self, rows: Sequence[Reference], expected: int | None = None
    ) -> list[list[Hypothesis]]:
        engine = self.engine
        found: dict[int, np.ndarray] = {}
        sources, targets = np.array([(on_grid(len(x.source)), len(x.target)) for x in rows]).T
        for source in np.unique(sources).tolist():
            (members,) = np.nonzero(sources == source)
            steps = on_grid(targets[members].max())
            shape = self._shapes.holding(source, steps, expected or len(members))
            logger.info("scoring %d sentences in %s", len(members), shape)
            for numbers in engine.batches(shape, members):
                padded = self._padded([rows[n] for n in numbers], shape)
                inputs = upload_by_rows(engine.devices, padded)
                scores = self._score({"states": engine.states(), "inputs": inputs})["scores"]
                found |= dict(zip(numbers.tolist(), engine.read(scores), strict=True))
        return [[self._hypothesis(row, found[number])] for number, row in enumerate(rows)]

    def _hypothesis(self, row: Reference, scores: np.ndarray) -> Hypothesis:
        words = row.target[row.target != self._pad]
        return hypothesis(words, scores[: len(words)], scores[: len(words)].mean())

    def _padded(self, rows: list[Reference], shape: SearchShape) -> dict[str, np.ndarray]:
        def stacked(values: Any) -> np.ndarray:
            return np.stack([pad_to(row, (shape.steps,), self._pad) for row in values])

        sources, lengths = [row.source for row in rows], [row.length for row in rows]
        arrays = padded_sources(sources, lengths, shape.source, self._pad)
        if rows[0].before is not None:
            arrays["prev_output_tokens"] = stacked(row.before for row in rows)
        return arrays | {"target": stacked(row.target for row in rows)}

    def _trace(self, states: list[ModelState], inputs: dict[str, Tensor]) -> Named:
        batch, scores = enter(inputs, 0), []
        for model, state in zip(self.engine.models, states, strict=True):
            with model.on_one_device(state, batch) as root:
                of_all = logits_of(model.static, root(**net_input(batch))[0]).log_softmax(dim=-1)
            wanted = batch["target"][..., None] == places(of_all.size(-1), of_all)
            scores.append(fill(of_all, ~wanted, 0).sum(dim=-1))
        return {"scores": leave(of_ensemble(scores))}
