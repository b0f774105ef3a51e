"""HuBERT, to and from transformers, which has no head for its pretraining."""

from types import MappingProxyType
from typing import Any

from fairseq.data import Dictionary
from fairseq.models.hubert import HubertCtc, HubertModel
from torch import Tensor

from fairseq_tpu.families.speech import hub as speech
from fairseq_tpu.hub.bridge import Incoming, Outgoing
from fairseq_tpu.hub.table import Table
from fairseq_tpu.hub.vocabulary_in import write_dictionary

_THEIR_DEFAULTS = {"feat_proj_layer_norm": True, "conv_pos_batch_norm": False}
_UNITS = "label_embs_concat"


class Pretrained(speech.Speech):
    architecture, arch, prefix = "HubertModel", "hubert", ""
    advice = MappingProxyType({"labels": "['km']", "label_dir": None})
    table = Table(
        speech.WEIGHTS,
        speech.OPTIONS,
        speech.OUR_DEFAULTS,
        speech.THEIR_DEFAULTS | _THEIR_DEFAULTS,
        only_ours=("mask_emb", "final_proj", "target_glu", _UNITS),
    )

    def fits(self, job: Outgoing) -> bool:
        return type(job.model) is HubertModel

    def pretraining(self, job: Incoming) -> dict[str, Any]:
        rate = 16000 / job.config.inputs_to_logits_ratio
        options = {"task": "hubert_pretraining", "criterion": "hubert", "label_rate": rate}
        if (units := job.our_spares.get(_UNITS)) is None:
            return options | {"labels": "[]", "final_dim": 256}
        clusters = len(units) - len(Dictionary())
        write_dictionary(map(str, range(clusters)), job.folder / "dict.km.txt")
        unit_options = {"labels": "['km']", "final_dim": units.size(1), "label_dir": job.folder}
        return options | unit_options

    def fine_tuning(self) -> dict[str, Any]:
        task = {"task": "hubert_pretraining", "fine_tuning": True, "labels": "['ltr']"}
        clips = {"single_target": True, "pad_audio": True}
        return {"arch": "hubert_ctc", "criterion": "ctc", **task, **clips}

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        sound = speech.some_sound(theirs.config)
        return ours.extract_features(sound)[0], theirs(sound).last_hidden_state


class Ctc(speech.Ctc, Pretrained):
    architecture, prefix = "HubertForCTC", "hubert."
    table = speech.ctc_table(prefix, _THEIR_DEFAULTS, (_UNITS,))

    def fits(self, job: Outgoing) -> bool:
        return type(job.model) is HubertCtc


BRIDGES = [Pretrained(), Ctc()]
