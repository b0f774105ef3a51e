"""What all of transformers' counterparts of fairseq's Transformer have in common."""

import shutil
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import heads, tokenizer_files, vocabulary_out
from fairseq_tpu.hub.bridge import Bridge, Outgoing, Weights, some_words
from fairseq_tpu.hub.table import ACTIVATIONS

GENERATION = "generation_config.json"
SIDES = ("encoder", "decoder")
WEIGHTS = {side: f"model.{side}" for side in SIDES}
OPTIONS: dict[str, Any] = {
    **{f"{side}_layers": f"{side}_layers" for side in SIDES},
    **{f"{side}_embed_dim": "d_model" for side in SIDES},
    **{f"{side}_ffn_embed_dim": f"{side}_ffn_dim" for side in SIDES},
    **{f"{side}_attention_heads": f"{side}_attention_heads" for side in SIDES},
    **{f"{side}_layerdrop": f"{side}_layerdrop" for side in SIDES},
    **{name: name for name in ("dropout", "attention_dropout", "activation_dropout")},
    "activation_fn": ("activation_function", ACTIVATIONS),
    "no_scale_embedding": ("scale_embedding", {False: True, True: False}),
}


def layout(pre_norm: bool, learned: bool) -> dict[str, Any]:
    """The options that each of their classes has built in."""
    return {
        **{f"{side}_normalize_before": pre_norm for side in SIDES},
        **{f"{side}_learned_pos": learned for side in SIDES},
        "layernorm_embedding": learned,
        "no_token_positional_embeddings": False,
        "no_cross_attention": False,
        "cross_self_attention": False,
        "adaptive_softmax_cutoff": None,
    }


class EncoderDecoder(Bridge):
    def has_layout(self, model: Any) -> bool:
        """By the two options that tell their classes apart. Any other is refused by name."""
        names = ("encoder_normalize_before", "encoder_learned_pos")
        return all(bool(getattr(model.cfg, x)) == self.table.our_defaults[x] for x in names)

    def describe(self, job: Outgoing, weights: Weights) -> dict[str, Any]:
        """The vocabulary's part of their config."""
        ours = job.model
        if job.task.source_dictionary != job.task.target_dictionary:
            raise UsageError(
                f"transformers' {self.architecture} has one dictionary, and this model has two"
            )
        shared = weights["model.shared.weight"] = ours.encoder.embed_tokens.weight.data
        others = (ours.decoder.embed_tokens.weight, ours.decoder.output_projection.weight)
        tied = all(other is ours.encoder.embed_tokens.weight for other in others)
        return {"vocab_size": len(shared), "tie_word_embeddings": tied}

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        ours, classifies = job.model, bool(heads.head_of(job.model))
        config = self.table.their_config(ours.cfg, self.architecture)
        if ours.cfg.encoder.embed_dim != ours.cfg.decoder.embed_dim:
            raise UsageError("transformers needs one --encoder-embed-dim and --decoder-embed-dim")
        limits = ours.max_positions()
        if ours.cfg.encoder.learned_pos and limits[0] != limits[1]:
            raise UsageError("transformers needs one --max-source- and --max-target-positions")
        config |= {**self.describe(job, weights), "max_position_embeddings": max(limits)}
        longest = (limits[0], None if classifies else limits[1])
        blank_config = self.their_class.config_class()
        start = vocabulary_out.export_tokenizer(job, blank_config, longest, folder)
        if classifies:
            return config | heads.export_labels(job)
        if len(start.forced) > 1:
            raise UsageError(
                "transformers can force one tag before a target, and this task has more"
            )
        original = job.folders[0] / tokenizer_files.ORIGINAL / GENERATION
        if job.is_as_imported and original.exists():
            shutil.copyfile(original, folder / GENERATION)
        else:
            transformers.GenerationConfig(
                **{f"{role}_token_id": n for n, role in enumerate(("bos", "pad", "eos"))},
                decoder_start_token_id=start.first,
                forced_bos_token_id=next(iter(start.forced), None),
                forced_eos_token_id=job.task.target_dictionary.eos(),
                max_length=min(limits[1], 202),  # fairseq-generate's limit, and both ends.
                num_beams=5,
            ).save_pretrained(folder)
        return config | {"decoder_start_token_id": start.first}

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        size = min(len(ours.encoder.dictionary), len(ours.decoder.dictionary))
        words = some_words(size, min(ours.max_positions()))
        before, lengths = words.roll(1, dims=1), words.new_tensor([words.size(1)])
        head = {"classification_head_name": name} if (name := heads.head_of(ours)) else {}
        its = theirs(input_ids=words, decoder_input_ids=before, use_cache=False).logits
        return ours(words, lengths, before, **head)[0], its
