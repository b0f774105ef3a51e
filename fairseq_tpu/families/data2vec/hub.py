"""A fine-tuned data2vec, to transformers."""

from dataclasses import replace
from typing import Any

from fairseq.models.wav2vec import Wav2VecCtc

from fairseq_tpu.families.speech import hub as speech
from fairseq_tpu.hub.bridge import Outgoing, Weights

_PREFIX = "data2vec_audio."
_BUILT_IN = {"extractor_mode": "layer_norm", "layer_norm_first": False}
_USUAL = speech.ctc_table(_PREFIX, {}, ())


class Ctc(speech.Ctc):
    """It goes by the stack of positional convolutions, which wav2vec 2.0 may have too."""

    architecture, prefix, imports = "Data2VecAudioForCTC", _PREFIX, False
    table = replace(
        _USUAL,
        weights={
            **_USUAL.weights,
            f"{speech.INNER}encoder.pos_conv.*.0": f"{_PREFIX}encoder.pos_conv_embed.layers.*.conv",
        },
        options={
            **{x: y for x, y in speech.OPTIONS.items() if x not in (*_BUILT_IN, "conv_pos")},
            "pos_conv_depth": "num_conv_pos_embeddings",
        },
        our_defaults={"crop_seq_to_multiple": 1, "layer_type": "transformer", **_BUILT_IN},
    )

    def fits(self, job: Outgoing) -> bool:
        return type(job.model) is Wav2VecCtc and speech.encoder_cfg(job).pos_conv_depth > 1

    def encoder_config(self, cfg: Any, encoder: Any, weights: Weights) -> dict[str, Any]:
        config = super().encoder_config(cfg, encoder, weights)
        return config | {"conv_pos_kernel_size": encoder.encoder.pos_conv[0][0].kernel_size[0]}


BRIDGES = [Ctc()]
