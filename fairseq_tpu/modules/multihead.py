"""fairseq's `MultiheadAttention` in static shapes.

The keys do without their bias, which adds the same to each of a query's scores, and could be too
large for bf16 to tell those apart.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.attention import BLOCKED, AttentionMask, attend
from fairseq_tpu.modules.heads import by_head, heads
from fairseq_tpu.modules.static_model import StaticModel, override


def future_mask(length: int, device: torch.device) -> Tensor:
    places = torch.arange(length, device=device)
    mask: Any = (places[None, :] > places[:, None]).float() * BLOCKED
    mask.causal_at = mask._version  # A model may go on to change it in place.
    return mask


def is_plain(attention: Any) -> bool:
    return attention.bias_k is None and not (attention.add_zero_attn or attention.use_xformers)


def sides_of(static: StaticModel) -> dict[nn.Module, str]:
    """Which of a batch's fields each module works on. A lone decoder works on the source."""
    sides = dict.fromkeys(static.root.modules(), "source")
    for decoder in static.each(FairseqDecoder, exact=False):
        if hasattr(static.root, "encoder") and decoder is not static.root:
            sides |= dict.fromkeys(decoder.modules(), "target")
    return sides


def _extra_places(self: Any, bias: Tensor | float) -> list[tuple[Tensor, Tensor]]:
    """The key and value of `add_bias_kv` and of `add_zero_attn`, whose keys never had the bias."""
    places = [] if self.bias_k is None else [(self.bias_k - bias, self.bias_v)]
    if self.add_zero_attn:
        zeros = self.out_proj.weight.new_zeros(1, 1, self.num_heads * self.head_dim)
        places.append((zeros - bias, zeros))
    return places


def _append(x: Tensor, place: Tensor) -> Tensor:
    return torch.cat([x, place.to(x.dtype).expand(len(x), -1, -1, -1)], dim=2)


def _as_torch_reads_it(mask: Tensor, heads: int) -> Tensor:
    """Added to scores of [row, head, query, key]."""
    mask = mask.float() * BLOCKED if mask.dtype == torch.bool else mask
    return mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask


def _mask(
    static: StaticModel,
    sides: tuple[str, str],
    added: Tensor | None,
    padding: Tensor | None,
    size: tuple[int, int],
) -> AttentionMask:
    """`sides` and `size` are those of the queries and of the keys."""
    hidden, reach = None if padding is None else padding.bool()[:, None], None
    of_queries, of_keys = (static.sequences(side).segments for side in sides)
    if of_queries is not None and of_keys is not None:
        hidden = of_queries[:, :, None] != of_keys[:, None]
        # An example's source and target need not lie in the same columns.
        reach = static.settings.longest_example if sides[0] == sides[1] else None
    if added is None:
        return AttentionMask(None, hidden, reach=reach)
    causal = vars(added).get("causal_at") == added._version
    return AttentionMask(added.expand(*added.shape[:-2], *size), hidden, causal, reach)


def _forward(
    static: StaticModel,
    sides: tuple[str, str],
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    incremental_state: None = None,
    need_weights: bool = True,
    static_kv: bool = False,
    attn_mask: Tensor | None = None,
    before_softmax: bool = False,
    need_head_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    # Raw scores do show the bias. Otherwise stock takes torch's fused path, which ignores the flag.
    if before_softmax and (static_kv or self.skip_embed_dim_check):
        return MultiheadAttention.forward(
            self, query, key, value, key_padding_mask, None, need_weights, True, attn_mask, True
        )

    if attn_mask is not None and not (static_kv or self.skip_embed_dim_check):
        attn_mask = _as_torch_reads_it(attn_mask, self.num_heads)
    queries, keys, values, bias = heads(static, self, query, key, value)
    mask = _mask(static, sides, attn_mask, key_padding_mask, (len(query), len(key)))
    for extra_key, extra_value in _extra_places(self, bias):
        keys = _append(keys, by_head(self, extra_key))
        values = _append(values, by_head(self, extra_value))
        widened = (x if x is None else F.pad(x, (0, 1)) for x in (mask.added, mask.hidden))
        mask = AttentionMask(next(widened), next(widened))
    mixed, weights = attend(static, queries, keys, values, mask, self.dropout_module)
    output = self.out_proj(mixed.permute(2, 0, 1, 3).flatten(2))
    if need_head_weights:
        return output, weights.transpose(0, 1)
    return output, weights.mean(dim=1) if need_weights else None


def make_attention_static(static: StaticModel) -> None:
    if static.settings.packed and any(
        getattr(module, "cross_self_attention", False) and hasattr(module, "self_attn")
        for module in static.root.modules()
    ):
        raise UnsupportedError("--pack does not support --cross-self-attention; drop one of them")
    side_of = sides_of(static)
    for attention in static.each(MultiheadAttention):
        if not attention.use_xformers:
            side = side_of[attention]
            sides = (side, "source" if attention.encoder_decoder_attention else side)
            override(attention, "forward", functools.partial(_forward, static, sides))
