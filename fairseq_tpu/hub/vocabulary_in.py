"""From a transformers tokenizer to a fairseq dictionary with the same ids."""

import base64
import json
import re
import shutil
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from fairseq.data import Dictionary, encoders
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from sentencepiece import sentencepiece_model_pb2
from transformers.utils import cached_file

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Incoming

PROBES = ("The quick brown fox, 12 times!", "Zwei  Männer ½ \ufb01n\tà l'été")


@dataclass
class Vocabulary:
    tokenizer: Any
    languages: list[str]
    has_mask: bool
    tag_style: str
    """For `--lang-tok-style`."""
    flags: dict[str, Any]
    """With which fairseq's commands split raw text."""

    def require_mask(self, name: str) -> None:
        if not self.has_mask:
            raise UsageError(f"{name} has no embedding for <mask>, which fairseq's task appends")


def load_tokenizer(name: str | Path, config: Any = None) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)


def write_dictionary(symbols: Iterable[str], path: Path) -> None:
    """Without the four that every dictionary begins with."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")


def _tokens(job: Incoming, tokenizer: Any) -> list[str]:
    """One for each of the model's embeddings."""
    ids = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    by_id = {place: token for token, place in ids.items()}
    tokens = [by_id.get(n, f"{files.FILLER}{n:04}") for n in range(job.config.vocab_size)]
    roles = ("bos", "pad", "eos", "unk")
    for place, (role, symbol) in enumerate(zip(roles, Dictionary().symbols, strict=True)):
        token_id = getattr(tokenizer, f"{role}_token_id")  # mBART-50's gives <s> no role.
        if token_id not in (place, None) or tokens[place] != symbol:
            raise UsageError(
                f"the tokenizer of {job.name} has {role}_token_id = {token_id}, which has no "
                f"counterpart: a fairseq dictionary has {symbol} at {place}"
            )
    if len(by_id) < 8:  # transformers makes up an empty one.
        raise UsageError(f"{job.name} has no tokenizer; save it beside the model")
    return tokens[len(roles) :]


def charsmap_of(described: dict[str, Any]) -> bytes | None:
    """SentencePiece's normalisation, in the JSON of a tokenizer."""
    found = re.search(r'"precompiled_charsmap": "(.+?)"', json.dumps(described["normalizer"]))
    return base64.b64decode(found[1]) if found else None


def _language(token: str) -> str | None:
    return token if files.BARE_TAG.fullmatch(token) else files.language_of(token)


def _languages(tokens: list[str]) -> dict[int, str]:
    """mBART's, by their places: the tags before `<mask>`, and any that were added after it."""
    end = tokens.index("<mask>") if "<mask>" in tokens else len(tokens)
    found = {n: tokens[n] for n in range(end, len(tokens)) if files.BARE_TAG.fullmatch(tokens[n])}
    while language := _language(tokens[end - 1]):
        found[end := end - 1] = language
    return dict(sorted(found.items()))


def _tags(tokenizer: Any, tokens: list[str]) -> dict[int, str]:
    """M2M-100's and NLLB's, by their places, wherever those are."""
    special = {*tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    found = ((place, _language(token)) for place, token in enumerate(tokens) if token in special)
    return {place: language for place, language in found if language}


def _write_pieces(job: Incoming, described: dict[str, Any] | None, words: set[str]) -> None:
    """transformers no longer saves SentencePiece's own file, which fairseq's --bpe needs."""
    for name in (files.PIECES, "sentencepiece.bpe.model"):
        if path := cached_file(job.name, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, job.folder / files.PIECES)
            return
    if described and described["model"]["type"] == "Unigram":
        model = sentencepiece_model_pb2.ModelProto()
        model.pieces.add(piece="<unk>", type=model.SentencePiece.UNKNOWN)
        for piece, score in described["model"]["vocab"]:
            if piece in words:
                model.pieces.add(piece=piece, score=score)
        model.normalizer_spec.precompiled_charsmap = charsmap_of(described) or b""
        (job.folder / files.PIECES).write_bytes(model.SerializeToString())


def _bpe_flags(job: Incoming, tokenizer: Any) -> dict[str, Any]:
    """There are none where fairseq's --bpe would split text otherwise."""
    folder = job.folder
    pieces, numbers, merges = folder / files.PIECES, folder / files.NUMBERS, folder / files.MERGES
    if numbers.exists():
        flags = {"bpe": "gpt2", "gpt2_encoder_json": numbers, "gpt2_vocab_bpe": merges}
    elif pieces.exists():
        flags = {"bpe": "sentencepiece", "sentencepiece_model": pieces}
    else:
        return {}
    bpe = encoders.build_bpe(Namespace(**{name: str(value) for name, value in flags.items()}))
    dictionary = Dictionary.load(str(folder / "dict.txt"))
    ids = [dictionary.index(token) for token in bpe.encode(PROBES[0]).split()]
    return flags if ids == tokenizer(PROBES[0], add_special_tokens=False).input_ids else {}


def import_vocabulary(job: Incoming) -> Vocabulary:
    """Writes `dict.txt`. A task appends mBART's tags and a `<mask>` that would be at its end."""
    folder = job.folder
    try:
        tokenizer = load_tokenizer(job.name)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"the tokenizer of {job.name} does not load ({error}); download its files again"
        ) from None
    tokens = _tokens(job, tokenizer)
    has_mask, last, is_m2m = "<mask>" in tokens, len(tokens) - 1, job.config.model_type == "m2m_100"
    languages = _languages(tokens) if job.config.model_type == "mbart" else {}
    languages = _tags(tokenizer, tokens) if is_m2m else languages
    words = {x for place, x in enumerate(tokens) if place not in languages and x != "<mask>"}
    style = "mbart" if has_mask and not is_m2m else "multilingual"
    for place, language in languages.items():
        tokens[place] = get_lang_tok(language, style)
    if tokens[last] == "<mask>" and not is_m2m:
        del tokens[min(languages, default=last) :]
    tokenizer.save_pretrained(folder / files.ORIGINAL)
    described = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else None
    if described and (described["decoder"] or {}).get("type") == "ByteLevel":
        in_order = [token for token in tokens if token in words]
        symbols = files.write_gpt2(in_order, described["model"]["merges"], folder)
        numbered = dict(zip(in_order, symbols, strict=True))
        tokens = [numbered.get(token, token) for token in tokens]
    else:
        _write_pieces(job, described, words)
    # A line of the file cannot hold these, and fairseq knows a token by its place alone.
    spelt = (re.sub(r"[\r\n]", lambda end: ascii(end[0]), token) for token in tokens)
    write_dictionary(spelt, folder / "dict.txt")
    flags = _bpe_flags(job, tokenizer)
    return Vocabulary(tokenizer, list(languages.values()), has_mask, style, flags)
