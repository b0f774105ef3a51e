"""Attention that stays finite on rows of padding, and keeps packed examples apart."""

import functools
from typing import Any

import torch
from fairseq.models import FairseqDecoder
from fairseq.modules import MultiheadAttention
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import StaticModel, override

BLOCKED = -1e9
"""Finite, so that a query with no key to look at gets an even mix and not NaN."""


def is_plain(attention: Any) -> bool:
    return attention.bias_k is None and not (attention.add_zero_attn or attention.use_xformers)


def side_of(static: StaticModel, name: str) -> str:
    """Which of a batch's fields a module works on. A lone decoder works on the source."""
    decoders = [prefix for prefix, _ in static.named(FairseqDecoder, exact=False)]
    in_decoder = any(name.startswith(prefix + ".") for prefix in decoders)
    return "target" if in_decoder and hasattr(static.root, "encoder") else "source"


def _attend(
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
    need_head_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    def by_head(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).permute(1, 2, 0, 3)

    queries, keys = by_head(self.q_proj(query)), by_head(self.k_proj(key))
    values = by_head(self.v_proj(value))
    scores = torch.einsum("bhqd,bhkd->bhqk", queries, keys).float() * self.scaling
    static.count_products(2 * scores.numel() * self.head_dim)
    if attn_mask is not None:
        scores = scores + attn_mask
    blocked = None if key_padding_mask is None else key_padding_mask.bool()[:, None, :]
    if static.settings.packed:
        asking, asked = (static.inputs[f"{side}_segments"] for side in sides)
        blocked = asking[:, :, None] != asked[:, None, :]
    if blocked is not None:
        scores = scores + (blocked.float() * BLOCKED)[:, None]
    # Dividing after the mix would be faster, but in bf16 it ruins the gradient of a peaked head.
    weights = scores.softmax(dim=-1)
    mixed = torch.einsum("bhqk,bhkd->bhqd", self.dropout_module(weights.to(values.dtype)), values)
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
    for name, attention in static.named(MultiheadAttention):
        if is_plain(attention):
            side = side_of(static, name)
            sides = (side, "source" if attention.encoder_decoder_attention else side)
            override(attention, "forward", functools.partial(_attend, static, sides))
