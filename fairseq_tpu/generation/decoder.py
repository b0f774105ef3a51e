"""fairseq's Transformer decoder, a word at a time, with keys and values in tensors of fixed size.

Hypotheses change places at every step. Moving their caches would copy most of the device's memory,
so the caches stay, and each hypothesis attends to its sentence's whole cache under a mask.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.generation.beams import Beams
from fairseq_tpu.generation.choosing import places
from fairseq_tpu.modules.attention import BLOCKED
from fairseq_tpu.modules.blockwise import wide_product
from fairseq_tpu.modules.precision import project
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection
from fairseq_tpu.patches import replaced
from fairseq_tpu.xla.slices import write_at


def _by_head(attention: Any, x: Tensor) -> Tensor:
    """From [sentence, place, channel] to [sentence, head, place, channel]."""
    return x.unflatten(-1, (attention.num_heads, attention.head_dim)).transpose(1, 2)


def _keys_and_values(static: StaticModel, attention: Any, x: Tensor) -> list[Tensor]:
    """Softmax cannot see the keys' bias."""
    parts = project(static, attention.k_proj, x), attention.v_proj(x)
    return [_by_head(attention, part) for part in parts]


def encode(static: StaticModel, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Where the source is padding, and then each layer's keys and values for it."""
    if not hasattr(model := static.root, "encoder"):
        return []
    encoded = model.encoder(inputs["src_tokens"], src_lengths=inputs["src_lengths"])
    x, (padding,) = encoded["encoder_out"][0].transpose(0, 1), encoded["encoder_padding_mask"]
    attentions = (layer.encoder_attn for layer in model.decoder.layers)
    return [padding, *(part for own in attentions for part in _keys_and_values(static, own, x))]


def cache_shapes(model: Any, rows: int, beam: int, steps: int) -> list[tuple[int, ...]]:
    attentions = (layer.self_attn for layer in model.decoder.layers)
    return [(rows, x.num_heads, steps * beam, x.head_dim) for x in attentions for _ in range(2)]


def _attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor, hidden: Tensor) -> Any:
    """`x` is [sentence, hypothesis, channel]. The result is what a layer expects of attention."""
    queries = _by_head(attention, attention.q_proj(x))
    scores = wide_product("bhqd,bhkd->bhqk", queries, keys) * attention.scaling
    weights = torch.where(hidden[:, None], BLOCKED, scores).softmax(dim=-1)
    mixed = torch.einsum("bhqk,bhkd->bhqd", weights.to(values.dtype), values)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2).flatten(0, 1)[None]), None


class _Step:
    def __init__(
        self, static: StaticModel, beams: Beams, memory: list[Tensor], caches: list[Tensor]
    ) -> None:
        self._static, self._beams, self._memory, self.caches = static, beams, memory, list(caches)
        writers = places(beams.lineage.size(1), beams.lineage)
        self._hidden = (beams.lineage[..., None] != writers).flatten(2)

    def _by_sentence(self, query: Tensor) -> Tensor:
        return query[0].unflatten(0, self._beams.scores.shape)

    def own_attention(self, layer: int, attention: Any, query: Tensor, **unused: Any) -> Any:
        x, start = self._by_sentence(query), self._beams.step * self._beams.scores.size(1)
        for place, new in enumerate(_keys_and_values(self._static, attention, x), 2 * layer):
            self.caches[place] = write_at(self.caches[place], new, start, axis=2)
        keys, values = self.caches[2 * layer : 2 * layer + 2]
        return _attend(attention, x, keys, values, self._hidden)

    def source_attention(self, layer: int, attention: Any, query: Tensor, **unused: Any) -> Any:
        keys, values = self._memory[2 * layer + 1 : 2 * layer + 3]
        return _attend(attention, self._by_sentence(query), keys, values, self._memory[0][:, None])

    def position(self, table: Any, *unused: Any, **also_unused: Any) -> Tensor:
        # A shape may have a few steps more than the table, which no sentence takes.
        row = (self._beams.step + (table.padding_idx + 1)).clamp(max=len(table.weight) - 1)
        return table.weight.index_select(0, row)[None]

    @contextlib.contextmanager
    def within(self, decoder: Any) -> Iterator[None]:
        forwards = {decoder.embed_positions: self.position}
        for number, layer in enumerate(decoder.layers):
            forwards[layer.self_attn] = functools.partial(self.own_attention, number)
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
    memory: list[Tensor],
    caches: list[Tensor],
    temperature: float,
) -> tuple[Tensor, list[Tensor]]:
    """The logits of each hypothesis's next word, and the caches with this step."""
    decoder, step = static.root.decoder, _Step(static, beams, memory, caches)
    # A layer only asks whether there is an encoder's output.
    encoded = {"encoder_out": memory[:1], "encoder_padding_mask": []}
    with step.within(decoder):
        output, _ = decoder(beams.last_words().reshape(-1, 1), encoded, incremental_state={})
    scores = logits_of(static, output, temperature)
    return scores.reshape(*beams.scores.shape, -1), step.caches
