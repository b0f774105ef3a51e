"""What fconv would do on the host: `conv_tbc`, GLU's gradient, and a test for padding."""

from typing import Any

import torch.nn.functional as F
from fairseq.models.fconv import FConvDecoder, FConvEncoder
from fairseq.modules import ConvTBC
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.convolution import glu
from fairseq_tpu.modules.static_model import StaticModel, override


def _conv_tbc(self: Any, x: Tensor) -> Tensor:
    kernel = self.weight.permute(2, 1, 0)
    return F.conv1d(x.permute(1, 2, 0), kernel, self.bias, padding=self.padding).permute(2, 0, 1)


def move_conv_tbc_to_device(static: StaticModel) -> None:
    for module in static.each(ConvTBC, exact=False):
        override(module, "conv_tbc", _conv_tbc)


class _OnDevice(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.any:
            return True  # fconv asks whether there is any padding, only to skip masking it.
        return (glu if func is F.glu else func)(*args, **(kwargs or {}))


def _forward_on_device(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _OnDevice():
        return type(self).forward(self, *args, **kwargs)


def keep_fconv_on_device(static: StaticModel) -> None:
    for module in static.each(FConvEncoder) + static.each(FConvDecoder):
        override(module, "forward", _forward_on_device)


FAMILY = Family("fconv", passes={Stage.REWRITE: [move_conv_tbc_to_device, keep_fconv_on_device]})
