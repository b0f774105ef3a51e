"""wav2vec 2.0, to and from transformers."""

from pathlib import Path
from typing import Any

import torch
from fairseq.models.wav2vec import Wav2Vec2Model, Wav2VecCtc
from torch import Tensor

from fairseq_tpu.families.speech import hub as speech
from fairseq_tpu.families.wav2vec2.hub_conformer import Conformer
from fairseq_tpu.hub.bridge import Incoming, Outgoing, Weights
from fairseq_tpu.hub.table import Table, alike, within

_PREFIX = "wav2vec2."
_THEIR_DEFAULTS = {"add_adapter": False, "adapter_attn_dim": None}
_HEADS = {
    "quantizer.vars": "quantizer.codevectors",
    "final_proj": "project_hid",
    **alike("quantizer.weight_proj", "project_q"),
}
_QUANTIZER = {
    "latent_vars": "num_codevectors_per_group",
    "latent_groups": "num_codevector_groups",
    "latent_dim": "codevector_dim",
    "final_dim": "proj_codevector_dim",
    "logit_temp": "contrastive_logits_temperature",
    "dropout_features": "feat_quantizer_dropout",
    **alike("num_negatives"),
}
_ONE_OBJECTIVE = {
    "quantize_targets": True,
    "quantize_input": False,
    "quantizer_depth": 1,
    "target_glu": False,
}


class Pretrained(speech.Speech):
    architecture, arch, prefix = "Wav2Vec2ForPreTraining", "wav2vec2", _PREFIX
    table = Table(
        within("", _PREFIX, speech.WEIGHTS) | _HEADS,
        speech.OPTIONS | _QUANTIZER,
        speech.OUR_DEFAULTS | _ONE_OBJECTIVE,
        speech.THEIR_DEFAULTS | _THEIR_DEFAULTS,
        only_ours=("mask_emb",),
    )

    def fits(self, job: Outgoing) -> bool:
        return type(job.model) is Wav2Vec2Model

    def pretraining(self, job: Incoming) -> dict[str, Any]:
        objective = {"criterion": "wav2vec", "infonce": True, "loss_weights": "[0.1,10]"}
        return {"task": "audio_pretraining", "quantize_targets": True, **objective}

    def fine_tuning(self) -> dict[str, Any]:
        task = {"task": "audio_finetuning", "labels": "ltr"}
        return {"arch": "wav2vec_ctc", "criterion": "ctc", **task}

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        config, projection = super().send_out(job, weights, folder), job.model.project_q
        widths = (projection.in_features, projection.out_features)
        return config | dict(zip(("codevector_dim", "proj_codevector_dim"), widths, strict=True))

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        """The two vectors that the contrastive loss compares."""
        sound = speech.some_sound(theirs.config)
        context = ours.final_proj(ours(sound, mask=False, features_only=True)["x"])
        targets, its = ours.project_q(ours.quantize(sound)[0]), theirs(sound)
        projected = torch.cat([its.projected_states, its.projected_quantized_states])
        return torch.cat([context, targets]), projected


class Ctc(speech.Ctc, Pretrained):
    architecture = "Wav2Vec2ForCTC"
    table = speech.ctc_table(_PREFIX, _THEIR_DEFAULTS, ())

    def fits(self, job: Outgoing) -> bool:
        return type(job.model) is Wav2VecCtc and speech.encoder_cfg(job).pos_conv_depth == 1


BRIDGES = [Pretrained(), Conformer(), Ctc()]
