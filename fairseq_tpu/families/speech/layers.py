"""Layers that keep their activations as [row, frame, channel].

A batch of speech has few rows. With those beside the channels, a TPU would fill each tile up to 8.
"""

from typing import Any

from torch import Tensor

from fairseq_tpu.modules.static_model import override


def attend_batch_major(attention: Any) -> None:
    """For self-attention, the one part of a Transformer layer that minds the order of the axes."""
    time_major = attention.forward

    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        x = query.transpose(0, 1)
        output, weights = time_major(x, x, x, **options)
        return output.transpose(0, 1), weights

    override(attention, "forward", forward)
