"""A Transformer with sinusoidal positions: M2M-100 and NLLB, and FSMT on the way out."""

import shutil
from typing import Any

from fairseq.models.transformer import TransformerModel, TransformerModelBase
from fairseq.modules import SinusoidalPositionalEmbedding

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files, translating
from fairseq_tpu.hub.bridge import Incoming, Outgoing, Weights, fairseq_config
from fairseq_tpu.hub.encoder_decoder import OPTIONS, SIDES, WEIGHTS, EncoderDecoder, layout
from fairseq_tpu.hub.table import Table
from fairseq_tpu.hub.vocabulary_in import Vocabulary, import_vocabulary

_SHARED = "model.shared.weight"
_WITH_HEAD = WEIGHTS | {"decoder.output_projection": "lm_head"}


def _require_tag_first(job: Incoming, vocabulary: Vocabulary) -> None:
    """As M2M-100 and NLLB were trained. The printed flags frame a sentence in no other way."""
    tokenizer = vocabulary.tokenizer
    *before, last = tokenizer("").input_ids
    if (len(before), last) != (bool(vocabulary.languages), tokenizer.eos_token_id):
        is_legacy = getattr(tokenizer, "legacy_behaviour", False)
        fix = "; set legacy_behaviour to false in its tokenizer_config.json" if is_legacy else ""
        raise UsageError(
            f"the tokenizer of {job.name} frames a sentence with "
            f"{' '.join(tokenizer.convert_ids_to_tokens([*before, last]))}, where M2M-100 and NLLB "
            f"have the language's tag before it and </s> after it{fix}"
        )


class PreNorm(EncoderDecoder):
    architecture = "M2M100ForConditionalGeneration"
    table = Table(_WITH_HEAD, OPTIONS, layout(True, learned=False), {"pad_token_id": 1})

    def fits(self, job: Outgoing) -> bool:
        model = job.model
        return type(model) in (TransformerModel, TransformerModelBase) and self.has_layout(model)

    def bring_in(self, job: Incoming) -> Any:
        config = job.config
        if config.decoder_start_token_id != config.eos_token_id:
            raise UsageError(
                f"config.json has decoder_start_token_id = {config.decoder_start_token_id}, where "
                "M2M-100 and NLLB start their decoder with </s>"
            )
        if not config.tie_word_embeddings:  # Then nothing reads it.
            job.their_spares[_SHARED] = job.weights.pop(_SHARED)
        model = {
            "arch": "transformer",
            **self.table.our_options(config),
            **{f"{side}_normalize_before": True for side in SIDES},
            **{f"max_{x}_positions": config.max_position_embeddings for x in ("source", "target")},
            "share_all_embeddings": config.tie_word_embeddings,
        }
        vocabulary = import_vocabulary(job)
        _require_tag_first(job, vocabulary)
        translating.advise(job, vocabulary, model)
        task, pair = translating.task_of(vocabulary), translating.pair_of(vocabulary)
        dictionary = job.folder / "dict.txt"
        if vocabulary.languages:
            task["lang_dict"] = job.folder / tokenizer_files.LANGUAGES
            task |= {"lang_pairs": "-".join(pair), "fixed_dictionary": dictionary}
        else:
            task |= {"source_lang": pair[0], "target_lang": pair[1]}
            for side in pair:
                shutil.copyfile(dictionary, job.folder / f"dict.{side}.txt")
        return fairseq_config(job.folder, model | task)


class PostNorm(PreNorm):
    architecture = "FSMTForConditionalGeneration"
    table = Table(WEIGHTS, OPTIONS, layout(False, learned=False))
    imports = False

    def describe(self, job: Outgoing, weights: Weights) -> dict[str, Any]:
        ours, task = job.model, job.cfg.task
        rows, width = max(ours.max_positions()) + 2, ours.cfg.encoder.embed_dim
        pad = ours.encoder.padding_idx
        for side in SIDES:
            sines = SinusoidalPositionalEmbedding.get_embedding(rows, width, pad)
            weights[f"model.{side}.embed_positions.weight"] = sines
        return {
            "langs": [getattr(task, f"{side}_lang", None) or side for side in ("source", "target")],
            "src_vocab_size": len(ours.encoder.dictionary),
            "tgt_vocab_size": len(ours.decoder.dictionary),
            "tie_word_embeddings": bool(ours.cfg.share_all_embeddings),
        }


BRIDGES = [PreNorm(), PostNorm()]
