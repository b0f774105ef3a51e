"""Stand in for a stock generator's `generate`, and decode the batches that follow along with it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import search
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor

from fairseq_tpu.data.batching.search_shapes import on_grid
from fairseq_tpu.generation import repeats
from fairseq_tpu.generation.engine import Engine
from fairseq_tpu.generation.rules import Hypothesis, Rules
from fairseq_tpu.generation.scoring import Scoring, references
from fairseq_tpu.generation.search import Search
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.patches import replaced
from fairseq_tpu.user_code.foreign import is_foreign, is_foreign_file

Answer = list[list[Hypothesis]]

_MOST_POSITIONS = 2**14
"""A model may claim millions, and each is a row of a table on the devices."""
_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}


def positions_of(model: Any) -> int:
    limits = model.max_positions()
    longest = max(filter(None, limits)) if isinstance(limits, tuple) else limits
    return on_grid(min(longest or _MOST_POSITIONS, _MOST_POSITIONS))


def is_users(method: Any) -> bool:
    return is_foreign_file(inspect.getsourcefile(inspect.unwrap(method)) or "")


def against_search(generator: Any) -> str | None:
    """What keeps it on the host."""
    if type(generator) is SequenceScorer:
        return "--print-alignment" if generator.compute_alignment else None
    if type(generator) is not SequenceGenerator:
        return type(generator).__name__
    if type(generator.search) not in (search.BeamSearch, search.Sampling):
        return type(generator.search).__name__
    others = {
        "--match-source-len": generator.match_source_len,
        "--lm-path": generator.lm_model is not None,
        "tokens_to_suppress": generator.token_indices_to_suppress is not None,
    }
    return next((name for name, used in others.items() if used), None)


def against_model(static: StaticModel) -> str | None:
    modules = list(static.original.modules())
    unknown = static.against(Allows.REPLAY) + [
        type(module).__name__ for module in modules if is_foreign(type(module))
    ]
    decoder = getattr(static.original, "decoder", static.original)
    if unknown or type(decoder).forward is not TransformerDecoderBase.forward:
        return [*unknown, type(decoder).__name__][0]
    if any(layer.cross_self_attention for layer in decoder.layers):
        return "--cross-self-attention"
    if hasattr(static.original, "encoder") and decoder.layers[0].encoder_attn is None:
        return "--no-cross-attention"
    if any(getattr(module, "apply_during_inference", False) for module in modules):
        return "--retain-dropout"
    return None


@dataclass
class _Call:
    """Of `generate`."""

    sample: Any
    prefix_tokens: Tensor | None = None
    bos_token: int | None = None
    constraints: Tensor | None = None

    @property
    def source(self) -> Tensor:
        return self.sample["net_input"]["src_tokens"]

    def equals(self, other: "_Call") -> bool:
        mine, its = self.prefix_tokens, other.prefix_tokens
        same_prefix = mine is its if mine is None or its is None else torch.equal(mine, its)
        return self.source is other.source and self.bos_token == other.bos_token and same_prefix


class OnDevices:
    def __init__(
        self, stock: Any, engine: Engine, on_host: Callable[..., Answer] | None = None
    ) -> None:
        """`on_host` takes the batches that no shape can."""
        self._stock, self.engine, self._on_host = stock, engine, on_host
        self._answers: list[tuple[_Call, Answer]] = []
        self.expected: int | None = None
        """How many sentences a shape should be ready for, if not just those at hand."""
        if type(stock) is not SequenceScorer and stock.repeat_ngram_blocker:
            repeats.announce()

    @functools.cached_property
    def search(self) -> Search:
        return Search(self.engine, Rules.of(self._stock))

    @functools.cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self.engine, self._stock.pad)

    def can_take(self, sample: Any) -> bool:
        inputs = sample["net_input"]
        if not {"src_tokens", "src_lengths"} <= inputs.keys() <= _INPUTS:
            return False
        room = min(model.static.settings.longest for model in self.engine.models)
        if type(self._stock) is SequenceScorer:
            return max(inputs["src_tokens"].size(1), sample["target"].size(1)) <= room
        width = inputs["src_tokens"].size(1)
        return max(width, self.search.rules.steps_for(width)) <= room

    def calls(self, steps: Sequence[Callable[[], Any]]) -> list[_Call]:
        """What each of those runs of a task's `inference_step` asks of the generator."""
        calls: list[_Call] = []

        def note(models: Any, sample: Any, **options: Any) -> Answer:
            calls.extend([_Call(sample, **options)] * self.can_take(sample))
            return []

        with replaced(self._stock, "generate", note):
            for step in steps:
                step()
        return calls

    def rows_of(self, calls: Sequence[_Call]) -> list[Any]:
        if type(self._stock) is SequenceScorer:
            return [row for call in calls for row in references(call.sample)]
        of = self.search.rules.sentences
        return [
            row for call in calls for row in of(call.sample, call.prefix_tokens, call.bos_token)
        ]

    def prepare(self, calls: Sequence[_Call]) -> None:
        """Decode them together. `generate` then hands out the answers."""
        if calls:
            decode = self._scoring if type(self._stock) is SequenceScorer else self.search
            found = iter(decode(self.rows_of(calls), self.expected))
            self._answers = [(call, [next(found) for _ in call.source]) for call in calls]

    def generate(self, models: Any, sample: Any, **options: Any) -> Answer:
        call = _Call(sample, **options)
        if call.constraints is not None or not self.can_take(sample):
            assert self._on_host is not None
            return self._on_host(models, sample, **options)
        for place, (prepared, _) in enumerate(self._answers):
            if prepared.equals(call):
                return self._answers.pop(place)[1]
        others = self._answers
        self.prepare([call])
        ((_, answer),), self._answers = self._answers, others
        return answer
