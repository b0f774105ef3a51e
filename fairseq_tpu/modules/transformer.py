"""fairseq's Transformer without its host reads and its dead weights."""

from dataclasses import dataclass
from typing import Any

from fairseq.models.transformer import TransformerDecoderBase
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch import Tensor, nn

from fairseq_tpu.modules.multihead import future_mask
from fairseq_tpu.modules.static_model import Allows, StaticModel, override


@dataclass
class Projection:
    """Logits that have not been computed yet, so that the loss can do so a part at a time."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None = None


def drop_fast_path_weights(static: StaticModel) -> None:
    """Each encoder layer holds a second set of weights for fused inference, which never trains."""
    for layer in static.each(TransformerEncoderLayerBase, exact=False):
        for part in ("in_proj", "out_proj", "fc1", "fc2"):
            del layer._parameters[f"{part}_weight"], layer._parameters[f"{part}_bias"]
        layer.ever_training = True  # Or its first forward pass would say so, and be traced again.


def _future_mask(self: Any, x: Tensor) -> Tensor:
    return future_mask(x.size(0), x.device)


def mask_without_reading(static: StaticModel) -> None:
    for decoder in static.each(TransformerDecoderBase, exact=False):
        # In the decoder itself this flag only skips the test for padding; its layers have their
        # own.
        decoder.cross_self_attention = True
        if type(decoder).buffered_future_mask is TransformerDecoderBase.buffered_future_mask:
            override(decoder, "buffered_future_mask", _future_mask)


def _deferred_output(self: Any, features: Tensor) -> Projection:
    return Projection(features, self.output_projection.weight, self.output_projection.bias)


def defer_output_projection(static: StaticModel) -> None:
    if not static.allows(Allows.DEFERRED_LOGITS):
        return
    for decoder in static.each(TransformerDecoderBase, exact=False):
        if type(decoder.output_projection) is nn.Linear and decoder.adaptive_softmax is None:
            override(decoder, "output_layer", _deferred_output)
