"""From a fairseq dictionary and its tokenizer to a transformers tokenizer with the same ids."""

import shutil
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers
from fairseq.data import Dictionary
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Outgoing
from fairseq_tpu.saving.contents import plain_config

_PROBES = ("The quick brown fox, 12 times!", " Zwei  Männer ½ ﬁn\tà l'été ")


@dataclass(frozen=True)
class Framing:
    """The ids that the task puts around a text, and with which the decoder begins."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    between: tuple[int, ...]
    target_start: tuple[int, ...]
    languages: tuple[str | None, str | None] = (None, None)


def _tag(dictionary: Dictionary, language: str | None) -> tuple[int, ...]:
    tags = (f"[{language}]", f"__{language}__")
    return tuple(dictionary.index(tag) for tag in tags if tag in dictionary)


def _task_options(job: Outgoing) -> Namespace:
    """Unlike a config, it has only the attributes that the task has."""
    options = plain_config(job.cfg.task)
    return options if isinstance(options, Namespace) else Namespace(**options)


def framing_of(job: Outgoing) -> Framing:
    dictionary, task = job.task.source_dictionary, _task_options(job)
    bos, eos = (dictionary.bos(),), (dictionary.eos(),)
    pair = (getattr(task, "source_lang", None), getattr(task, "target_lang", None))
    first: tuple[int, ...]
    second: tuple[int, ...]
    if hasattr(task, "init_token"):
        first, second = (() if x is None else (x,) for x in (task.init_token, task.separator_token))
        return Framing(first, eos, eos + second, eos)
    if getattr(task, "lang_pairs", None):
        pairs = task.lang_pairs.split(",") if isinstance(task.lang_pairs, str) else task.lang_pairs
        source, target = pairs[0].split("-")
        pair = source, target
        print(f"the tokenizer and the generation config are set for {source}-{target}")
        tagged = {"src": source, "tgt": target}.get(str(task.encoder_langtok))
        first, second = _tag(dictionary, tagged), _tag(dictionary, target) * task.decoder_langtok
        if getattr(task, "lang_tok_replacing_bos_eos", False):
            return Framing((), first or eos, eos, second or eos, pair)
        return Framing(first, eos, eos, eos + second, pair)
    if hasattr(task, "source_lang"):
        before = bos * getattr(task, "prepend_bos", False)
        # Only mBART's task adds the tags that a dictionary has.
        first, second = (_tag(dictionary, own) * hasattr(task, "langs") for own in pair)
        return Framing(before, eos + first, eos, (second or eos) + before, pair)
    language = (getattr(task, "langs", None) or "").split(",")[0]
    if tag := _tag(dictionary, language):
        return Framing(bos, eos + tag, eos, tag + bos, (language, language))
    return Framing(bos, eos, eos + eos, eos + bos)


def _from_pieces(path: Path, dictionary: Dictionary) -> Any:
    """None if that would not split text as SentencePiece does."""
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    others = {piece.piece for piece in model.pieces} - scores.keys() - set(Dictionary().symbols)
    if others or not scores.keys() <= dictionary.indices.keys():
        return None
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        splitter: Any = models.BPE(dictionary.indices, merges, unk_token="<unk>", fuse_unk=True)
    else:
        least = min(scores.values())
        entries = [(symbol, scores.get(symbol, least)) for symbol in dictionary.symbols]
        splitter = models.Unigram(entries, dictionary.unk())
    tokenizer = tokenizers.Tokenizer(splitter)
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.Metaspace(),
    )
    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    for text in _PROBES:
        if tokenizer.encode(text).ids != [*map(dictionary.index, original.encode_as_pieces(text))]:
            return None
    return tokenizer


def _backend(source: Path | None, dictionary: Dictionary) -> Any:
    if source and files.has_hub_tokenizer(source):
        return files.hub_tokenizer(source, dictionary)
    pieces = source and files.pieces_in(source)
    if pieces and (tokenizer := _from_pieces(pieces, dictionary)):
        return tokenizer
    why = (
        f"transformers cannot split text as {pieces} and the dictionary do"
        if pieces
        else f"the data's folder has no {files.PIECES}, nor {files.NUMBERS} and {files.MERGES}"
    )
    print(f"the tokenizer takes text that is split into the dictionary's tokens already: {why}")
    tokenizer = tokenizers.Tokenizer(models.WordLevel(dictionary.indices, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _framed(backend: Any, dictionary: Dictionary, framing: Framing, longest: int) -> Any:
    before, between, after = (
        [f"#{place}" for place in ids] for ids in (framing.before, framing.between, framing.after)
    )
    added = range(backend.get_vocab_size(), len(dictionary))
    backend.add_special_tokens([dictionary[place] for place in added])
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *between, "$B", *after],
        special_tokens=[
            {"id": f"#{place}", "ids": [place], "tokens": [backend.id_to_token(place)]}
            for place in {*framing.before, *framing.between, *framing.after}
        ],
    )
    roles = dict(zip(("bos", "pad", "eos", "unk"), dictionary.symbols, strict=False))
    roles |= {"mask": "<mask>"} if "<mask>" in dictionary else {}
    tags = {*framing.before, *framing.after, *framing.target_start} - set(
        range(dictionary.nspecial)
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=longest,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=[backend.id_to_token(place) for place in sorted(tags)],
        **{f"{role}_token": token for role, token in roles.items()},
    )


def _original(job: Outgoing, source: Path, framing: Framing) -> Any:
    """The imported tokenizer in its own class, unless the job has framed its texts otherwise."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if job.is_as_imported:
        return tokenizer
    if hasattr(tokenizer, "src_lang") and None not in framing.languages:
        tokenizer.src_lang, tokenizer.tgt_lang = framing.languages
        tokenizer.init_kwargs |= dict(zip(("src_lang", "tgt_lang"), framing.languages, strict=True))
    words = tokenizer(_PROBES[0], add_special_tokens=False).input_ids
    agrees = tokenizer(_PROBES[0]).input_ids == [*framing.before, *words, *framing.after]
    if hasattr(_task_options(job), "init_token"):
        pair = [*framing.before, *words, *framing.between, *words, *framing.after]
        agrees = agrees and tokenizer(_PROBES[0], _PROBES[0]).input_ids == pair
    return tokenizer if agrees else None


def tokenizer_folder(job: Outgoing) -> Path | None:
    found = (x for x in job.sources if files.has_hub_tokenizer(x) or files.pieces_in(x))
    return next(found, None)


def export_tokenizer(
    job: Outgoing, dictionary: Dictionary, framing: Framing, longest: int, folder: Path
) -> None:
    source, tokenizer = tokenizer_folder(job), None
    if source and (source / files.ORIGINAL).is_dir():
        tokenizer = _original(job, source / files.ORIGINAL, framing)
    if tokenizer is None:
        tokenizer = _framed(_backend(source, dictionary), dictionary, framing, longest)
    tokenizer.save_pretrained(folder)
    if source and (pieces := files.pieces_in(source)):
        shutil.copyfile(pieces, folder / files.PIECES)
