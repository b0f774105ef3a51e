"""Each convolution is a product with a band matrix, which also keeps packed examples apart."""

import functools
from typing import Any

import torch.nn.functional as F
from fairseq.models import lightconv
from fairseq.models.lightconv_lm import LightConvLanguageModel
from fairseq.modules import DynamicConv1dTBC, LightweightConv1dTBC
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.multihead import sides_of
from fairseq_tpu.modules.static_model import Allows, StaticModel, override
from fairseq_tpu.modules.transformer import Projection

_LAYERS = (lightconv.LightConvEncoderLayer, lightconv.LightConvDecoderLayer)


def _band(taps: Tensor, before: int) -> Tensor:
    """From [..., place, tap] to [..., place, place read]. Shorter rows shift each by one more."""
    length, size = taps.shape[-2:]
    skewed = F.pad(taps, (0, length)).flatten(-2)[..., : length * (length + size - 1)]
    return skewed.unflatten(-1, (length, -1))[..., before : before + length]


def _mix(static: StaticModel, side: str, conv: Any, x: Tensor, taps: Tensor) -> Tensor:
    """`x` is [place, row, channel], and `taps` broadcast to [row, head, place, tap]."""
    (length, rows, channels), dtype = x.shape, static.settings.dtype
    taps = taps.float().softmax(dim=-1) if conv.weight_softmax else taps
    taps = conv.weight_dropout_module(taps.expand(rows, conv.num_heads, length, -1))
    band = _band(taps.to(dtype), conv.padding_l)
    if (segments := static.sequences(side).segments) is not None:
        band = band * (segments[:, None, :, None] == segments[:, None, None, :])
    static.count_products(rows * length * length * channels)
    by_head = x.to(dtype).unflatten(2, (conv.num_heads, -1)).permute(1, 2, 0, 3)
    return (band @ by_head).permute(2, 0, 1, 3).flatten(2)


def _lightweight(static: StaticModel, side: str, self: Any, x: Tensor, **unused: Any) -> Tensor:
    mixed = _mix(static, side, self, x, self.weight)
    return mixed if self.bias is None else mixed + self.bias


def _dynamic(
    static: StaticModel, side: str, self: Any, x: Tensor, query: Tensor | None = None, **unused: Any
) -> Tensor:
    taps = self.weight_linear(x if query is None else query)
    if self.in_proj:
        x, taps = taps[..., : self.input_size], taps[..., self.input_size :]
    mixed = _mix(static, side, self, x, taps.unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3))
    return mixed if self.conv_bias is None else mixed + self.conv_bias


def vouch_for_gates(static: StaticModel) -> None:
    """A GLU may work along any axis; these work along the channels."""
    for layer in (layer for kind in _LAYERS for layer in static.each(kind)):
        if layer.act is not None:
            static.verdicts.setdefault(layer.act, Allows.ALL)


def convolve_by_band(static: StaticModel) -> None:
    sides = sides_of(static)
    for kind, forward in ((LightweightConv1dTBC, _lightweight), (DynamicConv1dTBC, _dynamic)):
        for conv in static.each(kind):
            if not isinstance(conv.padding_l, int):
                raise UnsupportedError(
                    f"--encoder-kernel-size-list has the even size {conv.kernel_size}, which "
                    "fairseq cannot run either"
                )
            if getattr(conv, "renorm_padding", False):
                raise UnsupportedError("a dynamic convolution with renorm_padding counts padding")
            override(conv, "forward", functools.partial(forward, static, sides[conv]))


def _decode(self: Any, *args: Any, **kwargs: Any) -> tuple[Projection, Any]:
    features, extra = lightconv.LightConvDecoder.forward(self, *args, **kwargs)
    table = self.embed_tokens.weight if self.share_input_output_embed else self.embed_out
    return Projection(features, table), extra


def defer_logits(static: StaticModel) -> None:
    for decoder in static.each(lightconv.LightConvDecoder):
        if decoder.adaptive_softmax is None and static.allows(Allows.DEFERRED_LOGITS):
            decoder.adaptive_softmax = True  # Anything but None has it return its features.
            override(decoder, "forward", _decode)


_REVIEWED = (
    *_LAYERS,
    *(lightconv.LightConvEncoder, lightconv.LightConvDecoder, lightconv.LightConvModel),
    *(LightConvLanguageModel, LightweightConv1dTBC, DynamicConv1dTBC),
)

FAMILY = Family(
    "lightconv",
    passes={Stage.PREPARE: [vouch_for_gates], Stage.REWRITE: [convolve_by_band, defer_logits]},
    modules=dict.fromkeys(_REVIEWED, Allows.ALL),
)
