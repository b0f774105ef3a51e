"""The passes, in order. A new model family adds its own here, and its classes to `known.py`."""

from torch import nn

from fairseq_tpu.modules import (
    attention,
    bags,
    convolution,
    known,
    layer_drop,
    masked_lm,
    positions,
    precision,
    recomputation,
    shared_draws,
    transformer,
    wav2vec2,
)
from fairseq_tpu.modules.static_model import Settings, StaticModel

PASSES = (
    recomputation.recompute_layers,
    wav2vec2.prepare_wav2vec,
    known.refuse_unsupported,
    known.list_unknown,
    transformer.drop_fast_path_weights,
    transformer.mask_without_reading,
    transformer.defer_output_projection,
    masked_lm.gather_masked_places,
    attention.make_attention_static,
    positions.make_positions_static,
    precision.keep_sums_in_fp32,
    shared_draws.share_draws,
    convolution.move_weight_norm_to_device,
    convolution.move_conv_tbc_to_device,
    convolution.move_glu_to_device,
    convolution.keep_fconv_on_device,
    bags.make_bags_static,
    layer_drop.gate_layers,
)


def make_static(model: nn.Module, settings: Settings) -> StaticModel:
    static = StaticModel(model, settings)
    for rewrite in PASSES:
        rewrite(static)
    return static
