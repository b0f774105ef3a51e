"""BART and mBART, to and from transformers. A Transformer that is built like them goes out too."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import heads, translating
from fairseq_tpu.hub.bridge import Incoming, Outgoing, Weights, fairseq_config
from fairseq_tpu.hub.encoder_decoder import OPTIONS, SIDES, WEIGHTS, EncoderDecoder, layout
from fairseq_tpu.hub.table import Table
from fairseq_tpu.hub.vocabulary_in import import_vocabulary

_BIAS = "final_logits_bias"
_NOISE = {"mask": 0.3, "mask_length": "span-poisson", "replace_length": 1, "rotate": 0}


def _table(pre_norm: bool, classifies: bool) -> Table:
    if not classifies:
        weights = WEIGHTS | {"decoder.output_projection": "lm_head"}
        return Table(weights, OPTIONS, layout(pre_norm, True), {"pad_token_id": 1})
    parts = ("embed_tokens", "embed_positions", "layernorm_embedding", "layers", "layer_norm")
    return Table(
        {f"{side}.{part}": f"model.{side}.{part}" for side in SIDES for part in parts}
        | {f"classification_heads.{heads.HEAD}": "classification_head"},
        OPTIONS | {"pooler_dropout": "classifier_dropout"},
        layout(pre_norm, True) | {"pooler_activation_fn": "tanh"},
        {"pad_token_id": 1},
    )


class Bart(EncoderDecoder):
    def __init__(self, pre_norm: bool, classifies: bool) -> None:
        head = "SequenceClassification" if classifies else "ConditionalGeneration"
        self.architecture = f"{'M' * pre_norm}BartFor{head}"
        self.table, self._pre_norm = _table(pre_norm, classifies), pre_norm
        self._classifies = classifies

    def fits(self, job: Outgoing) -> bool:
        return (
            type(job.model) in (BARTModel, TransformerModel, TransformerModelBase)
            and self.has_layout(job.model)
            and bool(heads.head_of(job.model)) == self._classifies
        )

    def bring_in(self, job: Incoming) -> Any:
        if job.weights.pop(_BIAS, torch.zeros(1)).any():
            raise UsageError(
                f"{_BIAS} of {job.name} is not zero, and has no counterpart in fairseq"
            )
        if not job.config.tie_word_embeddings:
            raise UsageError("tie_word_embeddings = False has no counterpart in fairseq's BART")
        longest = job.config.max_position_embeddings
        model = {
            "arch": "mbart_large" if job.config.scale_embedding else "bart_large",
            **self.table.our_options(job.config),
            **{f"{side}_normalize_before": self._pre_norm for side in SIDES},
            **{f"max_{side}_positions": longest for side in ("source", "target")},
        }
        vocabulary, start = import_vocabulary(job), {"finetune_from_model": job.folder / "model.pt"}
        if self._classifies:
            vocabulary.require_mask(job.name)
            dictionary = Dictionary.load(str(job.folder / "dict.txt"))
            tags = (f"[{x}] 1\n" for x in vocabulary.languages if f"[{x}]" not in dictionary)
            with (job.folder / "dict.txt").open("a", encoding="utf-8") as file:
                file.writelines(tags)
            task = {**heads.import_labels(job), "add_prev_output_tokens": True}
            task["max_positions"] = longest
            job.advise("to fine-tune it", start | model | task)
            return fairseq_config(job.folder, model | task)
        translating.advise(job, vocabulary, model)
        task = {"task": "translation", "source_lang": "source", "target_lang": "target"}
        if vocabulary.has_mask:
            task = {"task": "denoising", **_NOISE}
            if vocabulary.languages:
                task |= {"task": "multilingual_denoising", "add_lang_token": True}
                task["langs"] = ",".join(vocabulary.languages)
            job.advise("to go on pretraining", start | model | task)
        for side in ("source", "target", *vocabulary.languages):
            shutil.copyfile(job.folder / "dict.txt", job.folder / f"dict.{side}.txt")
        return fairseq_config(job.folder, model | task)

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        """With what CTranslate2 reads from the config, and transformers does not."""
        config = super().send_out(job, weights, folder) | {"normalize_before": self._pre_norm}
        # Without a tokenizer_class, it has the caller start mBART's decoder with a tag.
        if config.get("decoder_start_token_id") == job.task.target_dictionary.eos():
            tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
            config["tokenizer_class"] = tokenizer["tokenizer_class"]
        return config

    def describe(self, job: Outgoing, weights: Weights) -> dict[str, Any]:
        config = super().describe(job, weights)
        if not self._classifies:
            weights[_BIAS] = torch.zeros(1, config["vocab_size"])
        return config


BRIDGES = [Bart(pre_norm, classifies) for pre_norm in (False, True) for classifies in (False, True)]
