"""Layers that keep their activations as [row, frame, channel].

A batch of speech has few rows. With those beside the channels, a TPU would fill each tile up to 8.
"""

from typing import Any

from fairseq.modules import MultiheadAttention
from torch import Tensor

from fairseq_tpu.modules.static_model import override


def make_batch_major(layer: Any) -> None:
    """Self-attention is the one part of a Transformer layer that minds the order of the axes."""
    attention, modules = layer.self_attn, set(layer.modules())
    if convolution := getattr(layer, "conv_module", None):
        modules -= set(convolution.modules())  # It has the rows first in fairseq too.
    for module in modules - set(attention.children()):
        module.is_batch_major = True  # For `fairseq-tpu parity`, which compares their outputs.
    if type(attention) is not MultiheadAttention:
        return
    time_major = attention.forward

    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        x = query.transpose(0, 1)
        output, weights = time_major(x, x, x, **options)
        return output.transpose(0, 1), weights

    override(attention, "forward", forward)
