"""fairseq's Transformer decoder, a word at a time, with keys and values in tensors of fixed size.

Hypotheses change places at every step. Moving their caches would copy most of the device's memory,
so the caches stay, and each hypothesis attends to its sentence's whole cache under a mask.
A cache is a ring in which all rows write at the same place, whatever their age.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fairseq_tpu.generation.beams import Beams
from fairseq_tpu.generation.choosing import fill, places
from fairseq_tpu.generation.rows import Cache, Memory
from fairseq_tpu.modules.attention import BLOCKED, AttentionMask, attend
from fairseq_tpu.modules.blockwise import wide_product
from fairseq_tpu.modules.precision import project
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection
from fairseq_tpu.patches import replaced
from fairseq_tpu.xla.slices import write_at


def _by_head(attention: Any, x: Tensor) -> Tensor:
    """From [sentence, place, channel] to [sentence, head, place, channel]."""
    return x.unflatten(-1, (attention.num_heads, attention.head_dim)).transpose(1, 2)


def _keys_and_values(static: StaticModel, attention: Any, x: Tensor) -> Cache:
    """Softmax cannot see the keys' bias."""
    keys = _by_head(attention, project(static, attention.k_proj, x))
    return Cache(keys.transpose(2, 3), _by_head(attention, attention.v_proj(x)))


def encode(static: StaticModel, inputs: dict[str, Tensor]) -> Memory:
    if not hasattr(model := static.root, "encoder"):
        return None
    encoded = model.encoder(inputs["src_tokens"], src_lengths=inputs["src_lengths"])
    x, (padding,) = encoded["encoder_out"][0].transpose(0, 1), encoded["encoder_padding_mask"]
    layers = model.decoder.layers
    return padding, [_keys_and_values(static, layer.encoder_attn, x) for layer in layers]


def empty_caches(static: StaticModel, rows: Tensor, room: int) -> list[Cache]:
    """For each layer, with an entry for each of `rows`."""

    def zeros(*shape: int) -> Tensor:
        return rows.new_zeros((len(rows), *shape), dtype=static.settings.dtype)

    return [
        Cache(zeros(x.num_heads, x.head_dim, room), zeros(x.num_heads, room, x.head_dim))
        for x in (layer.self_attn for layer in static.root.decoder.layers)
    ]


@dataclass(frozen=True)
class _CacheMask(AttentionMask):
    """A cache holds whatever other sentences have left, so its hidden scores are replaced."""

    scaling: float = 1.0
    """Of the scores, which are in fp32."""

    def apply(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        assert self.hidden is not None
        return fill(scores * self.scaling, self.hidden[:, None], BLOCKED)


def _over_cache(
    static: StaticModel, attention: Any, x: Tensor, cache: Cache, hidden: Tensor
) -> tuple[Tensor, None]:
    """`x` is [sentence, hypothesis, channel]. The result is what a layer expects of attention."""
    queries, keys = _by_head(attention, attention.q_proj(x)), cache.keys.transpose(2, 3)
    mask = _CacheMask(hidden=hidden, scaling=attention.scaling)
    # A module that sees the weights keeps `attend` from cutting these few queries into blocks.
    mixed, _ = attend(static, queries, keys, cache.values, mask, nn.Identity())
    return attention.out_proj(mixed.transpose(1, 2).flatten(2).flatten(0, 1)[None]), None


class _Step:
    def __init__(
        self, static: StaticModel, beams: Beams, clock: Tensor, memory: Memory, caches: list[Cache]
    ) -> None:
        self._start = clock * beams.scores.size(1)
        self._static, self._beams, self._memory, self.caches = static, beams, memory, list(caches)
        writers = places(beams.lineage.size(1), beams.lineage)
        self._hidden = (beams.lineage[..., None] != writers).flatten(2)

    def _by_sentence(self, query: Tensor) -> Tensor:
        return query[0].unflatten(0, self._beams.scores.shape)

    def self_attention(self, layer: int, attention: Any, query: Tensor, **unused: Any) -> Any:
        x, cache = self._by_sentence(query), self.caches[layer]
        keys, values = _keys_and_values(self._static, attention, x)
        # No mask hides a NaN among the values, so one would spoil the row's next sentence.
        # It goes into the query instead, and so ends this hypothesis, as it would in fairseq.
        faults = values - values
        values, x = fill(values, faults.bool(), 0), x + faults.sum(dim=(1, 3))[..., None]
        self.caches[layer] = Cache(
            write_at(cache.keys, keys, self._start, axis=3),
            write_at(cache.values, values, self._start, axis=2),
        )
        return _over_cache(self._static, attention, x, self.caches[layer], self._hidden)

    def source_attention(self, layer: int, attention: Any, query: Tensor, **unused: Any) -> Any:
        assert self._memory is not None
        padding, layers = self._memory
        x = self._by_sentence(query)
        return _over_cache(self._static, attention, x, layers[layer], padding[:, None])

    def position(self, table: Any, *unused: Any, **also_unused: Any) -> Tensor:
        # A shape may have a few steps more than the table, which no sentence takes.
        rows = (self._beams.age + (table.padding_idx + 1)).clamp(max=len(table.weight) - 1)
        positions = table.weight.index_select(0, rows)[:, None]
        return positions.expand(-1, self._beams.scores.size(1), -1).flatten(0, 1)[:, None]

    @contextlib.contextmanager
    def within(self, decoder: Any) -> Iterator[None]:
        forwards = {decoder.embed_positions: self.position}
        for number, layer in enumerate(decoder.layers):
            forwards[layer.self_attn] = functools.partial(self.self_attention, number)
            forwards[layer.encoder_attn] = functools.partial(self.source_attention, number)
        forwards.pop(None, None)
        with contextlib.ExitStack() as stack:
            for module, forward in forwards.items():
                stack.enter_context(replaced(module, "forward", functools.partial(forward, module)))
            yield


def logits_of(static: StaticModel, output: Any, temperature: float = 1.0) -> Tensor:
    """From the first of a decoder's outputs. An adaptive softmax's are log-probabilities."""
    if not isinstance(output, Projection):
        output = (output.float() / temperature, None)
        return static.root.get_normalized_probs(output, log_probs=True, sample=None).float()
    dtype, bias = static.settings.dtype, output.bias
    features = output.features.flatten(0, 1).to(dtype)
    logits = wide_product("nc,vc->nv", features, output.weight.to(dtype))
    logits = (logits if bias is None else logits + bias).unflatten(0, output.features.shape[:2])
    return logits if temperature == 1 else logits / temperature


def decode(
    static: StaticModel,
    beams: Beams,
    clock: Tensor,
    memory: Memory,
    caches: list[Cache],
    temperature: float,
) -> tuple[Tensor, list[Cache]]:
    """The logits of each hypothesis's next word, and the caches with this step at `clock`."""
    decoder, step = static.root.decoder, _Step(static, beams, clock, memory, caches)
    # A layer only asks whether there is an encoder's output.
    encoded = {"encoder_out": [memory[0]] if memory else [], "encoder_padding_mask": []}
    with step.within(decoder):
        output, _ = decoder(beams.last_words().reshape(-1, 1), encoded, incremental_state={})
    scores = logits_of(static, output, temperature)
    return scores.reshape(*beams.scores.shape, -1), step.caches
