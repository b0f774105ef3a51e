"""The task and flags with which an imported model gets its sentences framed as it was trained."""

from typing import Any

import transformers

from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Incoming
from fairseq_tpu.hub.table import as_flags
from fairseq_tpu.hub.vocabulary_in import Vocabulary

SEVERAL_PAIRS = "translation_multi_simple_epoch"


def _search_options(job: Incoming) -> dict[str, Any]:
    """Theirs count the decoder's first token."""
    try:
        search = transformers.GenerationConfig.from_pretrained(job.name)
    except OSError:
        return {}
    search.save_pretrained(job.folder / files.ORIGINAL)
    return {
        "beam": search.num_beams,
        "lenpen": search.length_penalty,
        "min_len": search.min_length and search.min_length - 1,
        "max_len_b": search.max_length and search.max_length - 2,
        "no_repeat_ngram_size": search.no_repeat_ngram_size or None,
    }


def task_of(vocabulary: Vocabulary) -> dict[str, Any]:
    """The task that puts a language's tag where their tokenizer does."""
    if not vocabulary.languages:
        return {"task": "translation"}
    tokenizer = vocabulary.tokenizer
    frame = tokenizer("").input_ids
    if frame[-1] != tokenizer.eos_token_id and vocabulary.tag_style == "mbart":
        bos = frame[0] == tokenizer.bos_token_id
        return {"task": "translation_from_pretrained_bart", "prepend_bos": bos}
    return {
        "task": SEVERAL_PAIRS,
        "lang_tok_style": vocabulary.tag_style,
        "encoder_langtok": "src",
        "decoder_langtok": True,
    }


def pair_of(vocabulary: Vocabulary) -> tuple[str, str]:
    """The languages that their tokenizer is set for, or else the first."""
    if not (languages := vocabulary.languages):
        return "source", "target"
    names = (getattr(vocabulary.tokenizer, f"{side}_lang", None) or "" for side in ("src", "tgt"))
    source, target = (name.strip("[]_") for name in names)
    source = source if source in languages else languages[0]
    others = (name for name in (target, *languages) if name in languages and name != source)
    return source, next(others, source)


def advise(job: Incoming, vocabulary: Vocabulary, model: dict[str, Any]) -> None:
    """How to fine-tune the model, and how to generate with it."""
    task, (source, target) = task_of(vocabulary), pair_of(vocabulary)
    several, checkpoint = task["task"] == SEVERAL_PAIRS, job.folder / files.MODEL
    job.description[files.FINE_TUNING] = as_flags(model | task)
    pair: dict[str, Any] = {"source_lang": source, "target_lang": target}
    if vocabulary.languages:
        files.write_languages(vocabulary.languages, job.folder)
    if several:
        task["lang_dict"] = job.folder / files.LANGUAGES
        pair |= {"lang_pairs": f"{source}-{target}", "fixed_dictionary": job.folder / "dict.txt"}
    elif vocabulary.languages:
        task["langs"] = ",".join(vocabulary.languages)
    purpose = "to fine-tune it" + ", with your --lang-pairs" * several
    job.advise(purpose, {"finetune_from_model": checkpoint} | model | task)
    purpose = "to generate with it" + ", with your own languages" * bool(vocabulary.languages)
    if not vocabulary.flags:
        purpose += ", from a folder of `prepare --vocab-from`"
    generating = {"path": checkpoint} | task | pair | vocabulary.flags | _search_options(job)
    job.advise(purpose, generating)
