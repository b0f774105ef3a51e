"""fairseq's Transformer, for translation and as a language model."""

from fairseq.models import transformer as models
from fairseq.models import transformer_lm
from fairseq.modules import transformer_layer

from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules import transformer
from fairseq_tpu.modules.static_model import Allows

_REVIEWED = (
    transformer_layer.TransformerDecoderLayer,
    transformer_layer.TransformerDecoderLayerBase,
    transformer_layer.TransformerEncoderLayer,
    transformer_layer.TransformerEncoderLayerBase,
    models.TransformerDecoder,
    models.TransformerDecoderBase,
    models.TransformerEncoder,
    models.TransformerEncoderBase,
    models.TransformerModel,
    models.TransformerModelBase,
    transformer_lm.TransformerLanguageModel,
)
_PASSES = (
    transformer.drop_fast_path_weights,
    transformer.mask_without_reading,
    transformer.defer_output_projection,
)

FAMILY = Family(
    "transformer", passes={Stage.REWRITE: _PASSES}, modules=dict.fromkeys(_REVIEWED, Allows.ALL)
)
