"""The attention of `fconv_self_att`, the model for stories."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import CompositeEncoder, fconv_self_att
from fairseq.modules.downsampled_multihead_attention import SingleHeadAttention
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.attention import AttentionMask, attend
from fairseq_tpu.modules.static_model import StaticModel, override


def _forward(
    static: StaticModel,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_future_timesteps: bool = False,
    key_padding_mask: None = None,
    use_scalar_bias: bool = False,
) -> tuple[Tensor, Tensor]:
    length, rows, _ = query.shape
    if self.project_input:
        query, key, value = self.in_proj_q(query), self.in_proj_k(key), self.in_proj_v(value)
    queries, keys, values = (
        x.reshape(len(x), -1, 1, self.head_dim).permute(1, 2, 0, 3) for x in (query, key, value)
    )
    if mask_future_timesteps:
        places = torch.arange(length, device=query.device)
        seen = places[:: self.head_index + 1 if self.downsample else 1] < places[:, None]
    else:  # The decoder looks at all of the source, with as much padding as a GPU's batch has.
        seen = static.sequences("source").stock_columns(len(key))[None]
    hidden = ~seen[None]
    if use_scalar_bias:  # One more place, whose score and value are 0.
        keys, values = (F.pad(x, (0, 0, 1, 0)) for x in (keys, values))
        hidden = F.pad(hidden, (1, 0))
    mask, dropout = AttentionMask(hidden=hidden), self.dropout_module
    mixed, weights = attend(static, queries * self.scaling, keys, values, mask, dropout)
    return self.out_proj(mixed[:, 0].transpose(0, 1).reshape(length, rows, -1)), weights[:, 0]


def make_story_attention_static(static: StaticModel) -> None:
    for model in static.each(fconv_self_att.FConvModelSelfAtt):
        if model.pretrained:
            raise UnsupportedError("--pretrained True passes values between its models by a hook")
        for head in (module for module in model.modules() if type(module) is SingleHeadAttention):
            override(head, "forward", functools.partial(_forward, static))
    for encoder in static.each(CompositeEncoder):  # Its dictionary holds the original modules.
        encoder.encoders = dict(encoder.named_children())


FAMILY = Family("fconv", passes={Stage.REWRITE: [make_story_attention_static]})
