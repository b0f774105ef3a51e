"""The graphs of the search. Each device works alone in them, on its own rows and queue."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from fairseq_tpu.data.batching.search_shapes import SearchShape
from fairseq_tpu.generation import decoder
from fairseq_tpu.generation.choosing import fill
from fairseq_tpu.generation.engine import Engine, of_ensemble
from fairseq_tpu.generation.rows import (
    Caches,
    Encoded,
    Orders,
    Rows,
    empty_like,
    empty_rows,
    hand_over,
    run,
)
from fairseq_tpu.generation.rules import NOTHING, Rules
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.nests import map_arrays
from fairseq_tpu.xla.program import Named, Program
from fairseq_tpu.xla.tracing import enter, lay_out, leave

SET_UP, ENCODE, DECODE, HAND_OVER = "decoding setup", "encoding", "decoding", "decoding handover"
"""The names of the graphs."""


class Graphs:
    """Those of one shape. A queue holds two batches, and a new one pushes the older one out."""

    def __init__(self, engine: Engine, rules: Rules, shape: SearchShape) -> None:
        self.engine, self.rules, self.shape = engine, rules, shape
        self.set_up = self._program(SET_UP, self._set_up)
        self.encode = self._program(ENCODE, self._encode)
        self.decode = self._program(DECODE, self._decode)
        self.hand_over = self._program(HAND_OVER, self._hand_over)

    def _program(self, name: str, function: Callable[..., Named]) -> Program:
        program = self.engine.policy.program(name, function, self.engine.devices)
        # The models are ones that we know, and no Python value of theirs changes.
        program.rechecks = False
        return program

    def _encoded(self, states: list[ModelState], batch: dict[str, Tensor]) -> Encoded:
        given, memories = enter(batch, 0), []
        inputs = {name: given.pop(name) for name in batch if name.startswith(("src_", "stock_"))}
        for model, state in zip(self.engine.models, states, strict=True):
            with model.on_one_device(state, inputs):
                memories.append(decoder.encode(model.static, inputs))
        return Encoded(given.pop("numbers"), given, memories)

    def _set_up(self, states: list[ModelState], batch: dict[str, Tensor]) -> Named:
        """Empty rows and an empty queue. The encoder is traced only for its shapes."""
        shape, like = self.shape, self._encoded(states, batch)
        room = shape.steps * self.rules.beam
        caches = [decoder.empty_caches(x.static, like.numbers, room) for x in self.engine.models]
        rows = empty_rows(self.rules, like, shape.steps, caches)
        return leave({"rows": rows, "queue": empty_like(like, 2 * shape.rows)})

    def _encode(self, queue: Encoded, states: list[ModelState], batch: dict[str, Tensor]) -> Named:
        def push(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old[len(new) :], new])

        return leave({"queue": map_arrays(push, enter(queue, 0), self._encoded(states, batch))})

    def _logits(self, rows: Rows) -> tuple[Tensor, Caches]:
        parts = zip(self.engine.models, rows.sentences.memories, rows.caches, strict=True)
        steps = [
            decoder.decode(x.static, rows.beams, rows.clock, memory, caches, self.rules.temperature)
            for x, memory, caches in parts
        ]
        scores, caches = map(list, zip(*steps, strict=True))
        if len(scores) > 1:
            return of_ensemble([logits.log_softmax(dim=-1) for logits in scores]), caches
        return scores[0], caches

    def _decode(
        self, rows: Rows, states: list[ModelState], queue: Encoded, orders: Orders
    ) -> Named:
        rows, queue, orders = enter((rows, queue, orders), 0)
        with contextlib.ExitStack() as stack:
            for model, state in zip(self.engine.models, states, strict=True):
                stack.enter_context(model.on_one_device(state, {}))
            rows, report = run(self.rules, self._logits, rows, queue, orders)
        ages = fill(rows.beams.age, rows.sentences.numbers < 0, NOTHING)
        rows, status = leave((rows, (report, ages, rows.sentences.numbers)))
        if self.engine.devices.hosts > 1:  # Every host reads the status of all devices.
            status = lay_out(status)
        return {"rows": rows, "status": status}

    def _hand_over(
        self, short: Rows, long: Rows, origins: Tensor, given: dict[str, Tensor]
    ) -> Named:
        short, long = hand_over(*enter((short, long, origins, given), 0))
        return leave({"short": short, "long": long})
