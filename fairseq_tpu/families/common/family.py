"""torch's and fairseq's common modules, and the passes that any model goes through."""

from fairseq import modules
from torch import nn

from fairseq_tpu.criterions.cross_entropy import CrossEntropy, LabelSmoothedCrossEntropy
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules import (
    batch_norm,
    convolution,
    layer_drop,
    multihead,
    positions,
    precision,
    recomputation,
    shared_draws,
    unusual,
)
from fairseq_tpu.modules.static_model import Allows

_REVIEWED = (
    *(nn.Dropout, nn.Embedding, nn.LayerNorm, nn.Linear),
    *(nn.ModuleDict, nn.ModuleList, nn.Sequential),
    *(nn.ELU, nn.GELU, nn.Identity, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh),
    modules.FairseqDropout,
    modules.Fp32LayerNorm,
    modules.LayerDropModuleList,
    modules.LearnedPositionalEmbedding,
    modules.MultiheadAttention,
    modules.SinusoidalPositionalEmbedding,
)

FAMILY = Family(
    "common",
    objectives={
        "cross_entropy": CrossEntropy,
        "label_smoothed_cross_entropy": LabelSmoothedCrossEntropy,
    },
    passes={
        Stage.PREPARE: [recomputation.unwrap_layers, unusual.doubt_unusual_modules],
        Stage.CHECK: [unusual.refuse_unsupported],
        Stage.REWRITE: [
            multihead.make_attention_static,
            positions.make_positions_static,
            precision.keep_sums_in_fp32,
            batch_norm.keep_padding_out_of_batch_norm,
            shared_draws.share_draws,
            convolution.move_weight_norm_to_device,
        ],
        Stage.RECOMPUTE: [recomputation.recompute_layers],
        Stage.GATE: [layer_drop.gate_layers],
    },
    modules={
        **dict.fromkeys(_REVIEWED, Allows.ALL),
        **dict.fromkeys((nn.Conv1d, nn.GLU), Allows.ALL & ~Allows.PACKING),
    },
)
