"""Conformer layers on [row, frame, channel], whose convolution and batch norm see only the places
that the stock batch has.
"""

import functools
from typing import Any

import torch
from fairseq import modules
from fairseq.modules.conformer_layer import ConformerEncoderLayer
from fairseq.modules.rotary_positional_embedding import rotate_half
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.layers import make_batch_major
from fairseq_tpu.modules.attention import AttentionMask, attend
from fairseq_tpu.modules.batch_norm import normalize_over
from fairseq_tpu.modules.blockwise import wide_product
from fairseq_tpu.modules.static_model import Allows, StaticModel, override


def prepare(static: StaticModel, encoder: Any, frames: int) -> None:
    """For rows of up to `frames`."""
    for layer in (x for x in encoder.modules() if isinstance(x, ConformerEncoderLayer)):
        if layer.pos_enc_type == "rel_pos" and type(layer.self_attn) is modules.MultiheadAttention:
            raise UsageError("--pos-enc-type rel_pos needs --attn-type espnet, on a GPU too")
        for module in layer.modules():
            static.verdicts.setdefault(module, Allows.ALL & ~Allows.PACKING)
    table: Any = getattr(encoder, "embed_positions", None)
    if type(table) is modules.RelPositionalEncoding:
        del table.pe
        table.register_buffer("table", type(table)(frames, table.d_model).pe[0])
        static.verdicts[table] = Allows.ALL & ~Allows.PACKING


def offsets(encoder: Any, frames: int) -> Tensor | None:
    """A vector for each distance between two frames, if the encoder has such."""
    table = getattr(getattr(encoder, "embed_positions", None), "table", None)
    if table is None:
        return None
    middle = len(table) // 2
    return table[middle - frames + 1 : middle + frames]


def _rotated(attention: Any, x: Tensor) -> Tensor:
    places = torch.arange(x.size(1), device=x.device).float()
    angles = (places[:, None] * attention.rotary_emb.inv_freq).repeat(1, 2)[:, None]
    x = x.unflatten(-1, (attention.h, attention.d_k))
    return (x * angles.cos() + rotate_half(x) * angles.sin()).flatten(2)


def _espnet_attention(
    static: StaticModel, self: Any, x: Tensor, padding: Tensor, offsets: Tensor | None
) -> Tensor:
    """ESPnet's three kinds of attention."""

    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.h, self.d_k)).transpose(-3, -2)

    rotated = _rotated(self, x) if hasattr(self, "rotary_emb") else x
    queries, keys = by_head(self.linear_q(rotated)), by_head(self.linear_k(rotated))
    added, scaling = None, self.d_k**-0.5
    if offsets is not None:
        asking, distances = queries + self.pos_bias_v[:, None], by_head(self.linear_pos(offsets))
        static.count_products(asking.numel() * len(offsets))
        added = self.rel_shift(wide_product("bhqd,hkd->bhqk", asking * scaling, distances))
        queries = queries + self.pos_bias_u[:, None]
    mask, values = AttentionMask(added, padding[:, None]), by_head(self.linear_v(x))
    mixed, _ = attend(static, queries * scaling, keys, values, mask, self.dropout)
    return self.linear_out(mixed.transpose(1, 2).flatten(2))


def _convolve(block: Any, x: Tensor, within: Tensor, runs: Tensor | None) -> Tensor:
    x = block.glu(block.pointwise_conv1(block.layer_norm(x).transpose(1, 2)))
    x = block.depthwise_conv(torch.where(within[:, None], x, 0.0))
    x = block.activation(normalize_over(block.batch_norm, x, within[:, None].float(), runs))
    return block.dropout(block.pointwise_conv2(x)).transpose(1, 2)


def _layer(
    static: StaticModel,
    self: Any,
    x: Tensor,
    self_attn_padding_mask: Tensor,
    within: Tensor,
    offsets: Tensor | None,
) -> tuple[Tensor, tuple[None, Tensor]]:
    x = x + 0.5 * self.ffn1(x).float()
    normed, padding = self.self_attn_layer_norm(x), self_attn_padding_mask
    attention = self.self_attn
    if type(attention) is modules.MultiheadAttention:
        mixed, _ = attention(normed, normed, normed, key_padding_mask=padding, need_weights=False)
    else:
        mixed = _espnet_attention(static, attention, normed, padding, offsets)
    x = x + self.self_attn_dropout(mixed)
    # A dropped layer runs all the same, and must leave its running statistics alone.
    runs = static.inputs["gates"][self.gate] if self.training and hasattr(self, "gate") else None
    x = x + _convolve(self.conv_module, x, within, runs)
    fed = self.ffn2(x)
    return self.final_layer_norm(x + 0.5 * fed.float()), (None, fed)


def rewrite(static: StaticModel, layer: Any) -> None:
    make_batch_major(layer)
    override(layer, "forward", functools.partial(_layer, static))
