"""What fconv would do on the host: `conv_tbc`, GLU's gradient, and a test for padding."""

from typing import Any

import torch.nn.functional as F
from fairseq.models import fconv, fconv_self_att
from fairseq.modules import ConvTBC
from torch import Tensor

from fairseq_tpu.families.fconv.self_attention import make_story_attention_static
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.convolution import forward_on_device
from fairseq_tpu.modules.static_model import StaticModel, override


def _conv_tbc(self: Any, x: Tensor) -> Tensor:
    kernel = self.weight.permute(2, 1, 0)
    return F.conv1d(x.permute(1, 2, 0), kernel, self.bias, padding=self.padding).permute(2, 0, 1)


def move_conv_tbc_to_device(static: StaticModel) -> None:
    for module in static.each(ConvTBC, exact=False):
        override(module, "conv_tbc", _conv_tbc)


def keep_fconv_on_device(static: StaticModel) -> None:
    for models in (fconv, fconv_self_att):
        for module in static.each(models.FConvEncoder) + static.each(models.FConvDecoder):
            override(module, "forward", forward_on_device)


FAMILY = Family(
    "fconv",
    passes={
        Stage.REWRITE: [move_conv_tbc_to_device, keep_fconv_on_device, make_story_attention_static]
    },
)
