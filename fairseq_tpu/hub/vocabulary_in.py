"""From a transformers tokenizer to a fairseq dictionary with the same ids."""

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from fairseq.data import Dictionary
from transformers.utils import cached_file

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Incoming

_LANGUAGE = re.compile(r"[a-z]{2}_[A-Z]{2}|\[(\w+)\]")


@dataclass
class Vocabulary:
    tokenizer: Any
    languages: list[str]
    has_mask: bool
    flags: dict[str, Any]
    """With which fairseq's commands split raw text."""

    def require_mask(self, name: str) -> None:
        if not self.has_mask:
            raise UsageError(f"{name} has no embedding for <mask>, which fairseq's task appends")


def write_dictionary(symbols: Iterable[str], path: Path) -> None:
    """Without the four that every dictionary begins with."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")


def _tokens(job: Incoming, tokenizer: Any) -> list[str]:
    """One for each of the model's embeddings."""
    by_id = {place: token for token, place in tokenizer.get_vocab().items()}
    tokens = [by_id.get(n, f"{files.FILLER}{n:04}") for n in range(job.config.vocab_size)]
    roles = ("bos", "pad", "eos", "unk")
    for place, (role, symbol) in enumerate(zip(roles, Dictionary().symbols, strict=True)):
        if (own := getattr(tokenizer, f"{role}_token_id")) != place or tokens[place] != symbol:
            raise UsageError(
                f"the tokenizer of {job.name} has {role}_token_id = {own}, which has no "
                f"counterpart: a fairseq dictionary has {symbol} at {place}"
            )
    if len(by_id) < 8:  # transformers makes up an empty one.
        raise UsageError(f"{job.name} has no tokenizer; save it beside the model")
    return tokens[len(roles) :]


def import_vocabulary(job: Incoming) -> Vocabulary:
    """Writes `dict.txt`, without the language tags and the `<mask>` that a task appends."""
    folder = job.folder
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.name, trust_remote_code=False)
    except ValueError as error:
        raise UsageError(
            f"the tokenizer of {job.name} does not load ({error}); download its files again"
        ) from None
    tokens = _tokens(job, tokenizer)
    languages: list[str] = []
    has_mask = "<mask>" in tokens
    if tokens[-1] == "<mask>":
        tokens.pop()
        while job.config.model_type == "mbart" and (tag := _LANGUAGE.fullmatch(tokens[-1])):
            languages.insert(0, tag[1] or tokens[-1])
            tokens.pop()
    tokenizer.save_pretrained(folder / files.ORIGINAL)
    described, flags = json.loads(tokenizer.backend_tokenizer.to_str()), {}
    if (described["decoder"] or {}).get("type") == "ByteLevel":
        words = [token for token in tokens if token != "<mask>"]
        symbols = files.write_gpt2(words, described["model"]["merges"], folder)
        numbered = dict(zip(words, symbols, strict=True))
        tokens = [numbered.get(token, token) for token in tokens]
        flags = {
            "bpe": "gpt2",
            "gpt2_encoder_json": folder / files.NUMBERS,
            "gpt2_vocab_bpe": folder / files.MERGES,
        }
    for name in ("sentencepiece.bpe.model", files.PIECES):
        if path := cached_file(job.name, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, folder / files.PIECES)
            flags = {"bpe": "sentencepiece", "sentencepiece_model": folder / files.PIECES}
    # A line of the file cannot hold these, and fairseq knows a token by its place alone.
    spelt = (re.sub(r"[\r\n]", lambda end: ascii(end[0]), token) for token in tokens)
    write_dictionary(spelt, folder / "dict.txt")
    return Vocabulary(tokenizer, languages, has_mask, flags)
