"""The encoders of `s2t_transformer` and `s2t_conformer`, blind to what pads a batch to its shape.

The padding up to a batch's own longest clip exists on a GPU too, and reaches its convolutions.
"""

import functools
from typing import Any

import torch
from fairseq.models.speech_to_text import s2t_conformer, s2t_transformer
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech import conformer
from fairseq_tpu.modules.convolution import glu
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import Allows, StaticModel, override

MODULES = dict.fromkeys(
    (
        s2t_conformer.S2TConformerEncoder,
        s2t_conformer.S2TConformerModel,
        s2t_transformer.Conv1dSubsampler,
        s2t_transformer.S2TTransformerEncoder,
        s2t_transformer.S2TTransformerModel,
        s2t_transformer.TransformerDecoderScriptable,
    ),
    Allows.ALL & ~Allows.PACKING,
)


def _extents(static: StaticModel, src_lengths: Tensor, halvings: int) -> Tensor:
    """[row or 1]: the frames of the stock batch. In generation, each row has its own."""
    extents = static.inputs.get("stock_widths", src_lengths.amax(dim=0, keepdim=True))
    return (extents.float() * 0.5**halvings).ceil()


def _subsample(
    static: StaticModel, self: Any, src_tokens: Tensor, src_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    x, lengths = src_tokens.transpose(1, 2), src_lengths.float()
    for halvings, convolution in enumerate(self.conv_layers, 1):
        x = glu(convolution(x).float(), dim=1)
        lengths = (lengths * 0.5).ceil()
        x = torch.where(below(_extents(static, src_lengths, halvings), x.size(2))[:, None], x, 0.0)
    return x.permute(2, 0, 1), lengths.to(src_lengths.dtype)


def _encoded(x: Tensor, padding: Tensor, states: list[Tensor]) -> dict[str, list[Tensor]]:
    found = {"encoder_out": [x], "encoder_padding_mask": [padding], "encoder_states": states}
    return {"encoder_embedding": [], "src_tokens": [], "src_lengths": [], **found}


def _transformer(
    static: StaticModel,
    self: Any,
    src_tokens: Tensor,
    src_lengths: Tensor,
    return_all_hiddens: bool = False,
) -> dict[str, list[Tensor]]:
    frozen = static.updates < self.encoder_freezing_updates
    with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
        x, lengths = self.subsample(src_tokens, src_lengths)
        padding, states = ~below(lengths, len(x)), []
        positions = self.embed_positions(padding.int()).transpose(0, 1)
        x = self.dropout_module(self.embed_scale * x + positions)
        for layer in self.transformer_layers:
            states.append(x := layer(x, padding))
        x = x if self.layer_norm is None else self.layer_norm(x)
    return _encoded(x, padding, states if return_all_hiddens else [])


def _conformer(
    static: StaticModel,
    self: Any,
    src_tokens: Tensor,
    src_lengths: Tensor,
    return_all_hiddens: bool = False,
) -> dict[str, list[Tensor]]:
    x, lengths = self.subsample(src_tokens, src_lengths)
    frames, x = len(x), self.embed_scale * x.transpose(0, 1)
    padding, states = ~below(lengths, frames), []
    extents = _extents(static, src_lengths, len(self.subsample.conv_layers))
    within = (lengths > 0)[:, None] & below(extents, frames)
    if self.pos_enc_type == "abs":
        x = x + self.embed_positions(padding.int())
    x, offsets = self.dropout(self.linear(x)).float(), conformer.offsets(self, frames)
    for layer in self.conformer_layers:
        x, _ = layer(x, padding, within, offsets)
        states.append(x.transpose(0, 1))
    return _encoded(x.transpose(0, 1), padding, states if return_all_hiddens else [])


def prepare(static: StaticModel) -> None:
    for encoder in static.each(s2t_transformer.S2TTransformerEncoder):
        static.phase_starts.append(encoder.encoder_freezing_updates)
    for encoder in static.each(s2t_conformer.S2TConformerEncoder):
        halvings = len(encoder.subsample.conv_layers)
        conformer.prepare(static, encoder, static.settings.longest // 2**halvings + 1)


def rewrite(static: StaticModel) -> None:
    for subsampler in static.each(s2t_transformer.Conv1dSubsampler):
        if any(convolution.kernel_size[0] % 2 == 0 for convolution in subsampler.conv_layers):
            raise UsageError("--conv-kernel-sizes must be odd, or fairseq miscounts the frames")
        override(subsampler, "forward", functools.partial(_subsample, static))
    for encoder in static.each(s2t_transformer.S2TTransformerEncoder):
        override(encoder, "forward", functools.partial(_transformer, static))
    for encoder in static.each(s2t_conformer.S2TConformerEncoder):
        override(encoder, "forward", functools.partial(_conformer, static))
        for layer in encoder.conformer_layers:
            conformer.rewrite(static, layer)
