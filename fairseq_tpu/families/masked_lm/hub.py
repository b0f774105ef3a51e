"""RoBERTa and XLM-R, to and from transformers."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from fairseq.models.roberta import RobertaModel, XLMRModel
from torch import Tensor

from fairseq_tpu.hub import heads, tokenizer_files, vocabulary_out
from fairseq_tpu.hub.bridge import Bridge, Incoming, Outgoing, Weights, fairseq_config, some_words
from fairseq_tpu.hub.table import ACTIVATIONS, Table, alike, within
from fairseq_tpu.hub.vocabulary_in import import_vocabulary

_POSITIONS = "roberta.embeddings.position_embeddings.weight"
_TYPES = "roberta.embeddings.token_type_embeddings.weight"
_LAYER = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "self_attn_layer_norm": "attention.output.LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "final_layer_norm": "output.LayerNorm",
}
_BODY = within(
    "encoder.sentence_encoder.",
    "roberta.",
    {
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "layernorm_embedding": "embeddings.LayerNorm",
        **within("layers.*.", "encoder.layer.*.", _LAYER),
    },
)
_LM_HEAD = {**alike("dense", "layer_norm"), **within("", "decoder.", alike("weight", "bias"))}

MASKED = Table(
    weights=_BODY | within("encoder.lm_head.", "lm_head.", _LM_HEAD),
    options={
        "encoder_layers": "num_hidden_layers",
        "encoder_embed_dim": "hidden_size",
        "encoder_ffn_embed_dim": "intermediate_size",
        "encoder_attention_heads": "num_attention_heads",
        # Their head for masked words always has GELU, and fairseq's has the layers' activation.
        "activation_fn": ("hidden_act", alike("gelu")),
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "untie_weights_roberta": ("tie_word_embeddings", {False: True, True: False}),
    },
    our_defaults={
        "encoder_normalize_before": False,
        "encoder_learned_pos": True,
        "no_token_positional_embeddings": False,
        "layernorm_embedding": True,
        "no_scale_embedding": True,
    },
    their_defaults={
        "layer_norm_eps": 1e-5,
        "pad_token_id": 1,
        "is_decoder": False,
        "position_embedding_type": "absolute",
    },
    only_theirs=("roberta.pooler",),
)
CLASSIFYING = replace(
    MASKED,
    weights=_BODY | {f"classification_heads.{heads.HEAD}": "classifier"},
    options={**MASKED.options, "activation_fn": ("hidden_act", ACTIVATIONS)},
    our_defaults={
        **MASKED.our_defaults,
        "pooler_activation_fn": "tanh",
        "spectral_norm_classification_head": False,
    },
    only_ours=("encoder.lm_head",),
)


def _has_pieces(job: Outgoing) -> bool:
    for folder in job.folders:
        if (original := tokenizer_files.original_json(folder)).exists():
            return json.loads(original.read_bytes())["model"]["type"] == "Unigram"
        if tokenizer_files.has_hub_tokenizer(folder) or tokenizer_files.pieces_in(folder):
            return bool(tokenizer_files.pieces_in(folder))
    return False


class Roberta(Bridge):
    def __init__(self, multilingual: bool, classifies: bool) -> None:
        head = "SequenceClassification" if classifies else "MaskedLM"
        self.architecture = f"{'XLM' * multilingual}RobertaFor{head}"
        self.table = CLASSIFYING if classifies else MASKED
        self._multilingual, self._classifies = multilingual, classifies

    def fits(self, job: Outgoing) -> bool:
        return (
            type(job.model) in (RobertaModel, XLMRModel)
            and bool(heads.head_of(job.model)) == self._classifies
            and _has_pieces(job) == self._multilingual
        )

    def bring_in(self, job: Incoming) -> Any:
        model = {"arch": "roberta_base", **self.table.our_options(job.config)}
        import_vocabulary(job).require_mask(job.name)
        # Every token is of the first type, so fairseq can have it in each position.
        job.their_spares = {name: job.weights.pop(name) for name in (_POSITIONS, _TYPES)}
        job.weights[_POSITIONS] = job.their_spares[_POSITIONS] + job.their_spares[_TYPES][0]
        if not (self._classifies or job.config.tie_word_embeddings):  # Then nothing reads it.
            job.their_spares["lm_head.bias"] = job.weights.pop("lm_head.bias")
        longest = job.config.max_position_embeddings - 2
        start = {"finetune_from_model": job.folder / "model.pt", **model, "max_positions": longest}
        if self._classifies:
            task = heads.import_labels(job)
            job.advise("to fine-tune it", start | task)
        else:
            task = {"task": "masked_lm", "criterion": "masked_lm", "tokens_per_sample": longest}
            job.advise("to fine-tune it, with your --num-classes", start | heads.CLASSIFYING)
            job.advise("to go on pretraining", start | task)
        return fairseq_config(job.folder, {**model, **task, "max_positions": longest})

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        config = self.table.their_config(job.model.args, self.architecture)
        dictionary, (positions, width) = job.task.source_dictionary, weights[_POSITIONS].shape
        limits = (positions - 2, None)
        vocabulary_out.export_tokenizer(job, self.their_class.config_class(), limits, folder)
        weights[_TYPES] = job.imported.get(_TYPES, torch.zeros(1, width))
        if self._classifies:
            config |= heads.export_labels(job)
            config["classifier_dropout"] = job.model.args.pooler_dropout
        else:
            weights["lm_head.bias"] = weights["lm_head.decoder.bias"]
        sizes = {"vocab_size": len(dictionary), "type_vocab_size": len(weights[_TYPES])}
        return {**config, **sizes, "max_position_embeddings": positions}

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        words = some_words(theirs.config.vocab_size, ours.max_positions())
        return ours(words, classification_head_name=heads.head_of(ours))[0], theirs(words).logits


BRIDGES = [Roberta(pieces, classifies) for pieces in (False, True) for classifies in (False, True)]
