"""wav2vec 2.0's encoder, such that a shape's padding and filler rows change nothing.

A batch has two kinds of padding. That up to its `extent`, its own longest clip, exists on a GPU
too, where it counts in the group norm and the feature penalty. What lies beyond counts nowhere.
"""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.wav2vec import Wav2Vec2Model, Wav2VecCtc, Wav2VecEncoder
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.families.wav2vec2.waveform import convolve
from fairseq_tpu.modules.layer_drop import gate_stack
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import Allows, StaticModel


def _after(convolution: nn.Conv1d, length: Any) -> Any:
    return (length - convolution.kernel_size[0]) // convolution.stride[0] + 1


def frames_of(wav2vec: Any, samples: Any) -> Any:
    """By the convolutions' own arithmetic, for a number or an array."""
    for block in wav2vec.feature_extractor.conv_layers:
        samples = _after(block[0], samples)
    return samples


def kept_frames(wav2vec: Any, samples: Any) -> Any:
    frames = frames_of(wav2vec, samples)
    return frames - frames % wav2vec.crop_seq_to_multiple


def extents(wav2vec: Any, samples: int) -> dict[str, int]:
    """A batch's length along the way. The host counts, since XLA divides integers as floats."""
    return {
        "first_extent": _after(wav2vec.feature_extractor.conv_layers[0][0], samples),
        "extent": frames_of(wav2vec, samples),
        "kept_extent": kept_frames(wav2vec, samples),
    }


def prepare_wav2vec(static: StaticModel) -> None:
    if type(static.root) not in (Wav2Vec2Model, Wav2VecCtc):
        return
    unused = [static.root, *static.each(Wav2VecEncoder)]
    for model in static.each(Wav2Vec2Model):
        unused += [model, model.encoder, *filter(None, [model.quantizer])]
        static.cropped.update(model.feature_extractor.modules())
        if str(model.cfg.layer_type) != "transformer":
            raise UnsupportedError(
                "--tpu does not support the conformer encoder (--layer-type conformer)"
            )
        if model.input_quantizer is not None:
            raise UnsupportedError("--tpu does not support --quantize-input; drop the flag")
        if (quantizer := model.quantizer) is not None:

            def temperature(num_updates: int, quantizer: Any = quantizer) -> float:
                quantizer.set_num_updates(num_updates)
                return quantizer.curr_temp

            static.knobs["temp"] = temperature
    static.phase_starts += [
        encoder.freeze_finetune_updates for encoder in static.each(Wav2VecEncoder)
    ]
    static.verdicts.update(dict.fromkeys(unused, Allows.ALL))  # Their forwards never run.


def gate_layers(static: StaticModel) -> None:
    for name, model in static.named(Wav2Vec2Model):
        # It draws from NumPy's generator, in which each GPU's masks leave it at another place.
        if model in static.verdicts:
            gate_stack(
                static, name, model.encoder.layers, (model.encoder, "layerdrop"), shared=False
            )


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def extract(static: StaticModel, wav2vec: Any, batch: dict[str, Tensor]) -> Tensor:
    """The convolutions' output, as [row, frame, channel]."""
    clips, blocks = batch["source"], wav2vec.feature_extractor.conv_layers
    frames, flops = frames_of(wav2vec, clips.size(1)), static.flops
    with torch.set_grad_enabled(torch.is_grad_enabled() and wav2vec.feature_grad_mult > 0):
        x = convolve(blocks, clips, batch["first_extent"], static.settings.dtype)
    # The frames that only fill the last windows are not the model's work.
    static.flops = flops + (static.flops - flops) * frames // x.size(1)
    return _ScaleGradient.apply(x[:, :frames].float(), wav2vec.feature_grad_mult)


def real_frames(batch: dict[str, Tensor], frames: int) -> Tensor:
    return below(frames - batch["padding_counts"], frames)


def _mask(wav2vec: Any, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
    channels = batch["masked_channels"][:, None]
    if wav2vec.mask_channel_prob > 0 and wav2vec.mask_channel_before:
        x = torch.where(channels, 0.0, x)
    if wav2vec.mask_prob > 0:
        x = torch.where(batch["masked_frames"][..., None], wav2vec.mask_emb, x)
    if wav2vec.mask_channel_prob > 0 and not wav2vec.mask_channel_before:
        x = torch.where(channels, 0.0, x)
    return x


def contextualize(wav2vec: Any, features: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """From the normed output of `extract` to that of the Transformer."""
    encoder, frames = wav2vec.encoder, features.size(1)
    x = features if wav2vec.post_extract_proj is None else wav2vec.post_extract_proj(features)
    x = wav2vec.dropout_input(x).float()
    if "masked_frames" in batch:
        x = _mask(wav2vec, x, batch)
    real = real_frames(batch, frames)
    x = torch.where(real[..., None], x, 0.0)

    positions = x.transpose(1, 2)
    if isinstance(encoder.pos_conv[0], nn.Sequential):
        within = below(batch["kept_extent"], frames)
        for block in encoder.pos_conv:
            positions = torch.where(within, block(positions).float(), 0.0)
    else:
        positions = encoder.pos_conv(positions)
    x = x + positions.transpose(1, 2)

    if not encoder.layer_norm_first:
        x = encoder.layer_norm(x)
    x = F.dropout(x, encoder.dropout, encoder.training).transpose(0, 1)
    for layer in encoder.layers:
        x, _ = layer(x, self_attn_padding_mask=~real, need_weights=False)
    x = x.transpose(0, 1)
    return encoder.layer_norm(x) if encoder.layer_norm_first else x
