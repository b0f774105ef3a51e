"""Which module classes we have read, and which we know cannot work.

The forward of a known class depends on no Python value that changes between updates, so its graph
may be replayed.
"""

from fairseq import modules
from fairseq.models import bart, masked_lm, roberta, transformer, transformer_lm, wav2vec
from fairseq.modules import transformer_layer
from torch import nn

from fairseq_tpu.dlrm.model import DlrmModel
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.attention import is_plain
from fairseq_tpu.modules.bags import Bags
from fairseq_tpu.modules.static_model import StaticModel

KNOWN = {
    nn.Conv1d,
    nn.Dropout,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.GELU,
    nn.GLU,
    nn.LayerNorm,
    nn.Linear,
    nn.ModuleDict,
    nn.ModuleList,
    nn.ReLU,
    nn.Sequential,
    modules.FairseqDropout,
    modules.Fp32LayerNorm,
    modules.LayerDropModuleList,
    modules.LearnedPositionalEmbedding,
    modules.MultiheadAttention,
    modules.SinusoidalPositionalEmbedding,
    transformer_layer.TransformerDecoderLayer,
    transformer_layer.TransformerDecoderLayerBase,
    transformer_layer.TransformerEncoderLayer,
    transformer_layer.TransformerEncoderLayerBase,
    transformer.TransformerDecoder,
    transformer.TransformerDecoderBase,
    transformer.TransformerEncoder,
    transformer.TransformerEncoderBase,
    transformer.TransformerModel,
    transformer.TransformerModelBase,
    transformer_lm.TransformerLanguageModel,
    modules.TransformerSentenceEncoder,
    modules.TransformerSentenceEncoderLayer,
    bart.BARTModel,
    masked_lm.MaskedLMEncoder,
    masked_lm.MaskedLMModel,
    roberta.RobertaEncoder,
    roberta.RobertaLMHead,
    roberta.RobertaModel,
    modules.Fp32GroupNorm,
    modules.GumbelVectorQuantizer,
    modules.SamePad,
    modules.TransposeLast,
    wav2vec.ConvFeatureExtractionModel,
    wav2vec.TransformerEncoder,
    wav2vec.TransformerSentenceEncoderLayer,
    wav2vec.Wav2Vec2Model,
    wav2vec.Wav2VecCtc,
    wav2vec.Wav2VecEncoder,
    Bags,
    DlrmModel,
}

_UNSUPPORTED: dict[type[nn.Module], str] = {
    modules.AdaptiveInput: "adaptive input (--adaptive-input) selects tokens by their value",
    modules.AdaptiveSoftmax: "adaptive softmax (--adaptive-softmax-cutoff) selects tokens by value",
    modules.BaseLayer: "BASE layers (--base-layers) route tokens between processes",
    modules.CharacterTokenEmbedder: "character embeddings select tokens by their value",
    nn.RNNBase: "a recurrent layer reads the sentences' lengths on the host",
    nn.modules.batchnorm._BatchNorm: "batch norm would count padding in its statistics",
}


def refuse_unsupported(static: StaticModel) -> None:
    for kind, reason in _UNSUPPORTED.items():
        for name, module in static.named(kind, exact=False):
            raise UnsupportedError(
                f"--tpu does not support {type(module).__name__} ({name}): {reason}. "
                "Train this model without --tpu, or leave that part out."
            )


def list_unknown(static: StaticModel) -> None:
    for module in static.root.modules():
        unusual = type(module) is modules.MultiheadAttention and not is_plain(module)
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooked = any(type(hook).__name__ != "WeightNorm" for hook in hooks)
        if type(module) not in KNOWN or unusual or hooked:
            static.unknown.add(type(module).__name__)
    if static.unknown and static.settings.packed:
        raise UnsupportedError(
            f"--pack cannot keep examples apart in {', '.join(sorted(static.unknown))}; drop --pack"
        )
