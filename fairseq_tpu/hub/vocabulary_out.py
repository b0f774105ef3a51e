"""A transformers tokenizer that gives a raw text the ids and tags that the task gives it.

Each class of transformers that might do is saved, loaded as a user would, and tried on the task's
own sentences. The first that gets all of them right is exported.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, processors
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as _FIFTY

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Outgoing, TokenizerFlags
from fairseq_tpu.hub.framing import Side, framing_of, languages_of
from fairseq_tpu.hub.splitters import Imported, Pieces, Splitter, Words, splitter_of
from fairseq_tpu.hub.vocabulary_in import PROBES, charsmap_of, load_tokenizer, write_dictionary

TARGET = "target"
"""The folder of the targets' tokenizer, where the sources' does not do for them."""
_SYMBOL = re.compile(r"<(/?s|pad|unk|mask|0x\w\w)>")


@dataclass(frozen=True)
class DecoderStart:
    first: int | None
    """What the decoder is given."""
    forced: tuple[int, ...]
    """What it writes before the text."""


@dataclass(frozen=True)
class _Texts:
    """One side of the task, with raw texts and the ids that each must get."""

    side: Side
    splitter: Splitter
    ids: dict[str, list[int]]
    tags: list[int]
    longest: int
    splits_symbols: bool

    @classmethod
    def of(cls, job: Outgoing, side: Side, longest: int) -> "_Texts":
        splitter, dictionary = splitter_of(job, side), side.dictionary
        known = ([x for x in ids if x >= dictionary.nspecial] for ids in side.sentences)
        decoded = [splitter.decode(ids) for ids in known]
        # transformers reads a literal <s> as that symbol. It can be told not to, but then
        # nobody could write <mask>.
        literal = "<mask>" not in dictionary and any(map(_SYMBOL.search, decoded))
        texts = [text for text in decoded if literal or not _SYMBOL.search(text)]
        texts += [text for text in (*PROBES, *splitter.hard_texts()) if not _SYMBOL.search(text)]
        spellings = (x for name in languages_of(job.task) for x in (f"[{name}]", f"__{name}__"))
        around = {*map(dictionary.index, spellings), *side.frame.before, *side.frame.after}
        tags = sorted(tag for tag in around if tag >= dictionary.nspecial)
        encoded = {text: splitter.encode(text) for text in texts if text}
        return cls(side, splitter, encoded, tags, longest, literal)

    @property
    def tag(self) -> int | None:
        """That of its language."""
        frame = self.side.frame
        return next((x for x in (*frame.before, *frame.after) if x in self.tags), None)

    def mistake(self, tokenizer: Any, argument: str = "text") -> str | None:
        """A text that it gets wrong."""
        frame, texts = self.side.frame, list(self.ids)
        found = tokenizer(**{argument: texts}).input_ids
        for text, ids in zip(texts, found, strict=True):
            if ids != [*frame.before, *self.ids[text], *frame.after]:
                return text
        mask = self.side.dictionary.indices.get("<mask>")
        if mask and tokenizer.mask_token_id != mask:
            return "<mask>"
        if frame.between is not None:
            text, ids = next(iter(self.ids.items()))
            pair = [*frame.before, *ids, *frame.between, *ids, *frame.after]
            if tokenizer(text, text).input_ids != pair:
                return text
        return None

    def is_read_back(self, tokenizer: Any) -> bool:
        frame, unknown = self.side.frame, self.side.dictionary.unk()
        known = [ids for ids in self.ids.values() if unknown not in ids][:20]
        framed = [[*frame.before, *ids, *frame.after] for ids in known]
        read = [tokenizer.decode(ids, skip_special_tokens=True).split() for ids in framed]
        return read == [self.splitter.decode(ids).split() for ids in known]


def _settings(texts: _Texts, names: list[str]) -> dict[str, Any]:
    """`names` has the tokenizer's spelling of each id."""
    mask = AddedToken("<mask>", lstrip=True, normalized=False, special=True)
    return {
        **{f"{role}_token": names[n] for n, role in enumerate(("bos", "pad", "eos", "unk"))},
        "mask_token": mask if "<mask>" in texts.side.dictionary else None,
        "extra_special_tokens": [names[tag] for tag in texts.tags],
        "model_max_length": texts.longest,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": texts.splits_symbols,
    }


def _original(source: _Texts, target: _Texts) -> Iterator[Any]:
    if not isinstance(source.splitter, Imported | Pieces):
        return
    if not (path := source.splitter.path.with_name(files.ORIGINAL)).is_dir():
        return
    tokenizer = load_tokenizer(path)
    tags = [tokenizer.convert_ids_to_tokens(x.tag) for x in (source, target) if x.tag]
    if isinstance(tokenizer, transformers.M2M100Tokenizer):
        tags = [files.language_of(tag) for tag in tags]
    if hasattr(tokenizer, "src_lang") and len(tags) == 2 and None not in tags:
        # That class cannot be loaded with a source language that was added to it.
        if isinstance(tokenizer, transformers.MBart50Tokenizer) and tags[0] not in _FIFTY:
            return
        tokenizer.src_lang, tokenizer.tgt_lang = tags
        tokenizer.init_kwargs |= {"src_lang": tags[0], "tgt_lang": tags[1]}
    yield tokenizer


def _templated(texts: _Texts, backend: Any, names: list[str]) -> Any:
    """Any frame, but the same for sources and targets."""
    frame, eos = texts.side.frame, texts.side.dictionary.eos()
    parts = (frame.before, (eos, eos) if frame.between is None else frame.between, frame.after)
    before, between, after = ([f"#{place}" for place in ids] for ids in parts)
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *between, "$B", *after],
        special_tokens=[
            {"id": f"#{place}", "ids": [place], "tokens": [names[place]]}
            for place in {place for ids in parts for place in ids}
        ],
    )
    return transformers.TokenizersBackend(tokenizer_object=backend, **_settings(texts, names))


def _tagging(source: _Texts, target: _Texts, backend: Any, names: list[str]) -> Iterator[Any]:
    """The classes that give sources and targets a tag each, before the text or after it."""
    described, tag_is_last = json.loads(backend.to_str()), not source.side.frame.before
    model = described["model"]
    if not (source.tag and target.tag) or model["type"] not in ("BPE", "Unigram"):
        return
    if model["type"] == "BPE":
        kind = transformers.NllbTokenizer
        options = {"merges": list(map(tuple, model["merges"])), "legacy_behaviour": tag_is_last}
        options["vocab"] = {name: place for place, name in enumerate(names)}
    else:
        kind = transformers.MBartTokenizer if tag_is_last else transformers.MBart50Tokenizer
        if not tag_is_last:  # That class knows its languages by name.
            names = [x.strip("[]_") if n in source.tags else x for n, x in enumerate(names)]
            if not {names[source.tag], names[target.tag]} <= set(_FIFTY):
                return
        scores = [score for _, score in model["vocab"]] + [0.0] * len(names)
        options = {"vocab": list(zip(names, scores, strict=False))}
    options["_spm_precompiled_charsmap"] = charsmap_of(described)
    languages = {"src_lang": names[source.tag], "tgt_lang": names[target.tag]}
    yield kind(**options, **languages, **_settings(source, names))


def _with_sentencepiece(source: _Texts, target: _Texts, scratch: Path) -> Iterator[Any]:
    """The classes that run SentencePiece itself, and look its pieces up in any dictionary."""
    if not isinstance(source.splitter, Pieces) or not isinstance(target.splitter, Pieces):
        return
    dictionary = source.side.dictionary
    settings, models = _settings(source, dictionary.symbols), (source.splitter, target.splitter)
    if source.side.frame.before:
        write_dictionary(dictionary.symbols[dictionary.nspecial :], scratch / "dict.txt")
        settings["mask_token"] = "<mask>"
        yield transformers.BartphoTokenizer(str(models[0].path), scratch / "dict.txt", **settings)
        return
    paths = [scratch / f"{name}.json" for name in ("source", "target")]
    for path, model in zip(paths, models, strict=True):
        path.write_text(json.dumps(model.dictionary.indices))
    separate = dictionary != target.side.dictionary
    names = [*(str(model.path) for model in models), *map(str, paths[: 1 + separate])]
    yield transformers.MarianTokenizer(*names, separate_vocabs=separate, **settings)


def _candidates(source: _Texts, target: _Texts, scratch: Path) -> Iterator[Any]:
    yield from _original(source, target)
    backend, dictionary = source.splitter.backend(), source.side.dictionary
    backend.add_special_tokens(dictionary.symbols[backend.get_vocab_size() :])
    names = [backend.id_to_token(place) for place in range(len(dictionary))]
    yield _templated(source, backend, names)
    yield from _tagging(source, target, backend, names)
    yield from _with_sentencepiece(source, target, scratch)


def _write(source: _Texts, target: _Texts | None, config: Any, folder: Path) -> bool:
    """Returns whether the tokenizer does for the targets too."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch, best, mistakes, both = Path(name), None, [], False
        for number, made in enumerate(_candidates(source, target or source, scratch)):
            made.save_pretrained(saved := scratch / str(number))
            tokenizer = load_tokenizer(saved, config)
            if (mistake := source.mistake(tokenizer)) is not None:
                mistakes.append(mistake)
                continue
            both = target is None or (
                target.mistake(tokenizer, "text_target") is None and target.is_read_back(tokenizer)
            )
            best = saved if both else best or saved
            if both:
                break
        if best is None:
            raise UsageError(
                f"no tokenizer of transformers gives {mistakes[0][:80]!r} the ids that training "
                f"gave it{source.splitter.obstacle()}; add --pretokenized, and split each text "
                "yourself as you did for fairseq-preprocess"
            )
        shutil.copytree(best, folder, dirs_exist_ok=True)
    splitter = source.splitter
    if pieces := files.pieces_in(splitter.path.parent) if isinstance(splitter, Imported) else None:
        shutil.copyfile(pieces, folder / files.PIECES)
    elif isinstance(splitter, Pieces):
        shutil.copyfile(splitter.path, folder / files.PIECES)
    return both


def _as_imported(original: Path, folder: Path) -> DecoderStart:
    tokenizer = load_tokenizer(original)
    tokenizer.save_pretrained(folder)
    if pieces := files.pieces_in(original.parent):
        shutil.copyfile(pieces, folder / files.PIECES)
    if isinstance(tokenizer, transformers.M2M100Tokenizer):  # It has no default for this.
        tokenizer.tgt_lang = tokenizer.tgt_lang or tokenizer.src_lang
    *before, last = tokenizer(text_target="").input_ids
    return DecoderStart(last, tuple(x for x in before if x != tokenizer.eos_token_id))


def export_tokenizer(
    job: Outgoing, config: Any, limits: tuple[int, int | None], folder: Path
) -> DecoderStart:
    """`config` is of the model's class, since transformers chooses a tokenizer by that too.

    The second of `limits` is None if the model writes no text.
    """
    original = job.folders[0] / files.ORIGINAL
    if job.is_as_imported and original.is_dir():
        if job.flags != TokenizerFlags():
            raise UsageError(
                "this model goes out with the tokenizer that it came with; drop --source-lang, "
                "--target-lang and --pretokenized"
            )
        return _as_imported(original, folder)
    framing = framing_of(job, generates=limits[1] is not None)
    source = _Texts.of(job, framing.source, limits[0])
    target = _Texts.of(job, framing.target, limits[1] or 0) if framing.target else None
    does_both = _write(source, target, config, folder)
    if target and (not does_both or target.side.dictionary != source.side.dictionary):
        (folder / TARGET).mkdir()
        _write(target, None, config, folder / TARGET)
    if not does_both:
        print(
            "no tokenizer of transformers treats both sides as this task does; encode and decode "
            f"targets with the one in {TARGET}/"
        )
    if isinstance(source.splitter, Words):
        print("like fairseq-preprocess, the tokenizer splits a text at its spaces alone")
    count = sum(len(texts.side.sentences) for texts in (source, target) if texts)
    tried = f"{count:,} of the task's sentences" if count else "test sentences"
    print(f"the tokenizer gives {tried} the ids and tags of training")
    return DecoderStart(framing.decoder_start, target.side.frame.before if target else ())
