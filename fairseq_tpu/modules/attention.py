"""Attention that stays finite on rows of padding, and keeps packed examples apart.

Trained weights can give scores in the thousands, where bf16's steps are 16 or more apart. So the
scores stay in fp32, and the keys do without their bias, which adds the same to each of a query's.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from fairseq.modules import FairseqDropout, MultiheadAttention
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.blockwise import Blockwise, is_worth_it, wide_product
from fairseq_tpu.modules.heads import by_head, heads
from fairseq_tpu.modules.static_model import StaticModel, override

BLOCKED = -1e9
"""Finite, so that a query with no key to look at gets an even mix and not NaN."""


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


class _Scores(torch.autograd.Function):
    """Each query's product with each key. Only its result is wider than they are."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys)
        return wide_product("bhqd,bhkd->bhqk", queries, keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = ctx.saved_tensors
        return (
            torch.einsum("bhqk,bhkd->bhqd", grad.to(keys.dtype), keys),
            torch.einsum("bhqk,bhqd->bhkd", grad.to(queries.dtype), queries),
        )


class _Softmax(torch.autograd.Function):
    """A product with the reciprocal is cheap enough for XLA to repeat, and spares it a tensor."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        powers = (scores - scores.amax(dim=-1, keepdim=True)).exp()
        weights = powers * powers.sum(dim=-1, keepdim=True).reciprocal()
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weights,) = ctx.saved_tensors
        return weights * (grad - (grad * weights).sum(dim=-1, keepdim=True))


def _extra_places(self: Any, bias: Tensor | float) -> list[tuple[Tensor, Tensor]]:
    """The key and value of `add_bias_kv` and of `add_zero_attn`, whose keys never had the bias."""
    places = [] if self.bias_k is None else [(self.bias_k - bias, self.bias_v)]
    if self.add_zero_attn:
        zeros = self.out_proj.weight.new_zeros(1, 1, self.num_heads * self.head_dim)
        places.append((zeros - bias, zeros))
    return places


def _append(x: Tensor, place: Tensor) -> Tensor:
    return torch.cat([x, place.to(x.dtype).expand(len(x), -1, -1, -1)], dim=2)


def _plain_rate(dropout: Any) -> float | None:
    """None for a dropout that has to see the weights itself."""
    hooked = dropout._forward_pre_hooks or dropout._forward_hooks
    if type(dropout) is not FairseqDropout or hooked or dropout.p >= 1:
        return None
    return dropout.p * (dropout.training or dropout.apply_during_inference)


def _as_torch_reads_it(mask: Tensor, heads: int) -> Tensor:
    """Added to scores of [row, head, query, key]."""
    mask = mask.float() * BLOCKED if mask.dtype == torch.bool else mask
    return mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask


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

    def widened(mask: Tensor) -> Tensor:
        return F.pad(mask, (0, len(extra))) if extra else mask

    queries, keys, values, bias = heads(static, self, query, key, value)
    extra = _extra_places(self, bias)
    for extra_key, extra_value in extra:
        keys = _append(keys, by_head(self, extra_key))
        values = _append(values, by_head(self, extra_value))
    static.count_products(2 * queries.numel() * keys.size(2))

    def masked(scores: Tensor, asking: slice, asked: slice) -> Tensor:
        masks = []
        if attn_mask is not None:
            masks.append(
                widened(attn_mask).expand(*attn_mask.shape[:-2], *size)[..., asking, asked]
            )
        blocked = None if key_padding_mask is None else key_padding_mask.bool()[:, None, :]
        if segments:
            blocked = segments[0][:, asking, None] != segments[1][:, None, :]
        if blocked is not None:
            masks.append(widened(blocked.float() * BLOCKED)[:, None, :, asked])
        # The masks are added up first, while they have no axis for the heads.
        return scores + functools.reduce(torch.add, masks) if masks else scores

    size = queries.size(2), keys.size(2)
    segments = [static.inputs[f"{side}_segments"] for side in sides if static.packed]
    # Unless a model uses them, a blockwise graph leaves them out.
    weights = _Softmax.apply(masked(_Scores.apply(queries, keys), slice(None), slice(None)))
    rate = _plain_rate(self.dropout_module)
    learned = attn_mask is not None and attn_mask.requires_grad
    if rate and static.settings.plain_dropout:
        rate = None
    if rate is not None and not learned and is_worth_it(queries, keys, static.recomputes):
        causal = attn_mask is not None and vars(attn_mask).get("causal_at") == attn_mask._version
        # An example's source and target need not lie in the same columns.
        reach = static.settings.longest_example if segments and sides[0] == sides[1] else None
        mixed = Blockwise(masked, causal and not extra, rate, reach)(queries, keys, values)
    else:
        # Dividing after the mix would be faster, but in bf16 it ruins autograd's gradient of a
        # peaked head.
        dropped = self.dropout_module(weights.to(values.dtype))
        mixed = torch.einsum("bhqk,bhkd->bhqd", dropped, values)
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
            override(attention, "forward", functools.partial(_attend, static, sides))
