"""wav2vec 2.0's encoder, such that a shape's padding and filler rows change nothing.

A batch has two kinds of padding. That up to its `extent`, its own longest clip, exists on a GPU
too, where it counts in the group norm and the feature penalty. What lies beyond counts nowhere.
Activations are [row, frame, channel] throughout.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import fairseq
import torch
import torch.nn.functional as F
from fairseq import modules
from fairseq.models import wav2vec
from fairseq.modules.conformer_layer import ConformerEncoderLayer
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.families.speech import conformer
from fairseq_tpu.families.speech.backbone import Backbone, channels_first, frames_of, without_head
from fairseq_tpu.families.speech.layers import make_batch_major
from fairseq_tpu.families.speech.waveform import convolve
from fairseq_tpu.family import Pass, Stage
from fairseq_tpu.modules.layer_drop import gate_stack
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import Allows, StaticModel

# Not the models or their encoders, whose forwards draw from NumPy or read a Python value. Our
# objectives go round those, and `passes_for` says so where they apply.
MODULES = dict.fromkeys(
    (
        modules.Fp32GroupNorm,
        modules.SamePad,
        modules.TransposeLast,
        wav2vec.ConvFeatureExtractionModel,
        wav2vec.TransformerSentenceEncoderLayer,
    ),
    Allows.ALL & ~Allows.PACKING,
)


def _encoders(static: StaticModel) -> list[Any]:
    return static.each(wav2vec.TransformerEncoder) + static.each(wav2vec.ConformerEncoder)


def _prepare(static: StaticModel, backbone: Backbone) -> None:
    model, heads = backbone.model, []
    if model is not static.root:
        heads = [static.root, static.root.w2v_encoder]
        static.phase_starts.append(static.root.w2v_encoder.freeze_finetune_updates)
    for module in model.feature_extractor.modules():
        module.sees_windows = True  # `fairseq-tpu parity` compares only the first.
    # A user's subclass may run a forward of its own around ours.
    owners = (model, *heads, *_encoders(static))
    known = (x for x in owners if inspect.getfile(type(x)).startswith(fairseq.__path__[0]))
    static.verdicts.update(dict.fromkeys(known, Allows.ALL))
    frames = frames_of(model, backbone.aligned(static.settings.longest))
    for encoder in _encoders(static):
        conformer.prepare(static, encoder, frames)


def _refine(static: StaticModel, backbone: Backbone) -> None:
    for layer in (layer for encoder in _encoders(static) for layer in encoder.layers):
        if isinstance(layer, ConformerEncoderLayer):
            conformer.rewrite(static, layer)
        else:
            make_batch_major(layer)


def _gate(static: StaticModel, backbone: Backbone) -> None:
    encoder, first = backbone.model.encoder, len(static.gates)
    # It draws from NumPy's generator, in which each GPU's masks leave it at another place.
    gate_stack(static, "encoder", encoder.layers, (encoder, "layerdrop"), shared=False)
    for gate, layer in zip(range(first, len(static.gates)), encoder.layers, strict=False):
        layer.gate = gate


def passes_for(kind: type[Backbone], *preparing: Pass) -> dict[Stage, Sequence[Pass]]:
    """They leave any other model alone. `preparing` comes before them."""

    def where_described(rewrite: Any) -> Pass:
        def run(static: StaticModel) -> None:
            if kind.describes(model := without_head(static.root)):
                rewrite(static, kind(model))

        return run

    def prepare(static: StaticModel, backbone: Backbone) -> None:
        for rewrite in preparing:
            rewrite(static)
        _prepare(static, backbone)

    stages = {Stage.PREPARE: prepare, Stage.REFINE: _refine, Stage.GATE: _gate}
    return {stage: [where_described(rewrite)] for stage, rewrite in stages.items()}


def refuse_other_arguments(stock: Any, args: Any, kwargs: Any, **expected: Any) -> None:
    """For what stands in for the forward `stock`. A subclass may change nothing but the audio."""
    signature = inspect.signature(stock)
    for name, value in signature.bind(None, None, *args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        is_idle = name in ("self", "source") or parameter.kind is parameter.VAR_KEYWORD
        if not is_idle and value is not expected.get(name, parameter.default):
            raise UnsupportedError(f"it gives {stock.__qualname__} a `{name}` of its own")


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def extract(static: StaticModel, model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The convolutions' output."""
    clips, blocks = batch["source"], model.feature_extractor.conv_layers
    frames, flops = frames_of(model, clips.size(1)), static.flops
    with torch.set_grad_enabled(torch.is_grad_enabled() and model.feature_grad_mult > 0):
        x = convolve(blocks, clips, batch["first_extent"], static.settings.dtype)
    # The frames that only fill the last windows are not the model's work.
    static.flops = flops + (static.flops - flops) * frames // x.size(1)
    return _ScaleGradient.apply(x[:, :frames].float(), model.feature_grad_mult)


def real_frames(batch: dict[str, Tensor], frames: int) -> Tensor:
    return below(frames - batch["padding_counts"], frames)


def stock_places(batch: dict[str, Tensor], extent: str, x: Tensor) -> Tensor:
    """[row, frame]: the places of `x` that the stock batch has, its own padding included."""
    return below(batch["nsentences"], len(x))[:, None] & below(batch[extent], x.size(1))


def feature_penalty(features: Tensor, batch: dict[str, Tensor]) -> Tensor:
    within = stock_places(batch, "extent", features)
    squares = ((features * features).sum(dim=-1) * within).sum()
    return squares / (within.sum() * features.size(2)).clamp(min=1)


def unit(x: Tensor) -> Tensor:
    """For losses that compare directions."""
    x = x.float()
    return x * (x * x).sum(dim=-1, keepdim=True).clamp(min=1e-16).rsqrt()


def widen(model: Any, features: Tensor) -> Tensor:
    return features if model.post_extract_proj is None else model.post_extract_proj(features)


def mask(model: Any, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """With the dropout that comes before it."""
    x = model.dropout_input(x).float()
    if "masked_frames" not in batch:
        return x
    channels = batch["masked_channels"][:, None]
    if model.mask_channel_prob > 0 and channels_first(model):
        x = torch.where(channels, 0.0, x)
    if model.mask_prob > 0:
        x = torch.where(batch["masked_frames"][..., None], model.mask_emb, x)
    if model.mask_channel_prob > 0 and not channels_first(model):
        x = torch.where(channels, 0.0, x)
    return x


def _positions(encoder: Any, x: Tensor, kept: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    if not isinstance(encoder.pos_conv[0], nn.Sequential):
        return encoder.pos_conv(x).transpose(1, 2)
    for block in encoder.pos_conv:
        x = torch.where(kept, block(x).float(), 0.0)
    return x.transpose(1, 2)


def encode(encoder: Any, x: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The Transformer's output, and that of each layer's feed-forward part."""
    real, kept = real_frames(batch, x.size(1)), below(batch["kept_extent"], x.size(1))
    x = torch.where(real[..., None], x.float(), 0.0)
    if type(encoder) is wav2vec.TransformerEncoder:
        x = x + _positions(encoder, x, kept)
    if not encoder.layer_norm_first:
        x = encoder.layer_norm(x)
    x, further, fed = F.dropout(x, encoder.dropout, encoder.training), {}, []
    if any(isinstance(layer, ConformerEncoderLayer) for layer in encoder.layers):
        x = torch.where(kept[:, None], x, 0.0)
        further = {
            "within": stock_places(batch, "layer_extent", x),
            "offsets": conformer.offsets(encoder, x.size(1)),
        }
    for layer in encoder.layers:
        x, (_, feed_forward) = layer(x, self_attn_padding_mask=~real, **further)
        fed.append(feed_forward)
    return encoder.layer_norm(x) if encoder.layer_norm_first else x, fed


def contextualize(model: Any, features: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """From the normed output of `extract` to that of the Transformer."""
    return encode(model.encoder, mask(model, widen(model, features), batch), batch)[0]
