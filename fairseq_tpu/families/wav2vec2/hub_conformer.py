"""A fine-tuned wav2vec 2.0 with conformer layers, to transformers."""

from dataclasses import replace
from typing import Any

import torch
from fairseq.models.wav2vec import Wav2VecCtc

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech import hub as speech
from fairseq_tpu.hub.bridge import Outgoing, Weights
from fairseq_tpu.hub.table import alike, within

_PREFIX = "wav2vec2_conformer."
_LAYERS = f"{_PREFIX}encoder.layers."
_PARTS = ("weight", "bias")
_LAYER = {
    **{f"ffn{n}.layer_norm": f"ffn{n}_layer_norm" for n in (1, 2)},
    **{f"ffn{n}.w_1": f"ffn{n}.intermediate_dense" for n in (1, 2)},
    **{f"ffn{n}.w_2": f"ffn{n}.output_dense" for n in (1, 2)},
    **{f"self_attn.{x}_proj": f"self_attn.linear_{x}" for x in ("q", "k", "v", "out")},
    **alike("self_attn", "self_attn_layer_norm", "conv_module", "final_layer_norm"),
}
_OF_TRANSFORMERS = ("activation_fn", "layer_norm_first", "activation_dropout", "attention_dropout")
_USUAL = speech.ctc_table(_PREFIX, {"hidden_act": "swish"}, ())


def _move_norm_to_the_front(weights: Weights, layers: int) -> None:
    """Their encoder has its norm after the layers, and ours may have it before them.

    A new first layer adds nothing to its input, and ends in that norm. The last layer's own norm
    is spread over both of theirs, since normalising twice is normalising once.
    """
    for name in [name for name in weights if name.startswith(f"{_LAYERS}0.")]:
        for layer in range(layers, 0, -1):
            earlier, later = (name.replace(".0.", f".{n}.", 1) for n in (layer - 1, layer))
            weights[later] = weights[earlier]
        weights[name] = torch.zeros_like(weights[name])
    for part, neutral in zip(_PARTS, (1, 0), strict=True):
        first, last = (f"{_LAYERS}{n}.final_layer_norm.{part}" for n in (0, layers))
        outer = f"{_PREFIX}encoder.layer_norm.{part}"
        weights[first], weights[outer] = weights[outer], weights[last]
        weights[last] = torch.full_like(weights[last], neutral)


class Conformer(speech.Ctc):
    architecture, prefix, imports = "Wav2Vec2ConformerForCTC", _PREFIX, False
    table = replace(
        _USUAL,
        weights={
            **{ours: theirs for ours, theirs in _USUAL.weights.items() if ".layers." not in ours},
            **within(f"{speech.INNER}encoder.layers.*.", f"{_LAYERS}*.", _LAYER),
        },
        options={
            **{x: y for x, y in speech.OPTIONS.items() if x not in _OF_TRANSFORMERS},
            "depthwise_conv_kernel_size": "conv_depthwise_kernel_size",
            "pos_enc_type": ("position_embeddings_type", {"rel_pos": "relative", "rope": "rotary"}),
        },
        our_defaults={**speech.OUR_DEFAULTS, "layer_type": "conformer"},
    )

    def fits(self, job: Outgoing) -> bool:
        is_ctc = type(job.model) is Wav2VecCtc
        return is_ctc and str(speech.encoder_cfg(job).layer_type) == "conformer"

    def encoder_config(self, cfg: Any, encoder: Any, weights: Weights) -> dict[str, Any]:
        config = super().encoder_config(cfg, encoder, weights)
        if not hasattr(encoder.encoder, "pos_enc_type"):
            raise UsageError(
                f"{type(encoder).__name__} adds a positional convolution to conformer layers, "
                f"which has no counterpart in transformers' {self.architecture}"
            )
        if cfg.attn_type != "espnet":  # fairseq's own attention knows no positions.
            config["position_embeddings_type"] = None
        for name in [name for name in weights if ".rotary_emb." in name]:
            weights[f"{_PREFIX}encoder.embed_positions.inv_freq"] = weights.pop(name)
        if not cfg.layer_norm_first:
            _move_norm_to_the_front(weights, cfg.encoder_layers)
            config |= {"num_hidden_layers": cfg.encoder_layers + 1, "layerdrop": 0.0}
        dropouts = ("activation_dropout", "attention_dropout", "conformer_conv_dropout")
        return config | dict.fromkeys(dropouts, cfg.dropout)
