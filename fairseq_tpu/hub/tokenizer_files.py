"""The files in which a folder keeps its tokenizer, and fairseq's form of GPT-2's BPE.

There, the symbols of a dictionary are not the tokens, but their numbers in `encoder.json`.
"""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode

from fairseq_tpu.errors import UsageError, needing_hub
from fairseq_tpu.files.text_files import read_lines

PIECES = "sentencepiece.model"
NUMBERS, MERGES = "encoder.json", "vocab.bpe"
ORIGINAL = "transformers"
"""A folder with an imported tokenizer, as it came."""
FILLER = "madeupword"
MODEL, LANGUAGES = "model.pt", "langs.txt"
FINE_TUNING = "fine_tuning_flags"
"""In a model folder's description: its architecture and task, without languages and paths."""
TAG = re.compile(r"\[([^\W_]\w*)\]|__([^\W_]\w*)__")
"""A language's tag, in fairseq's two styles."""
BARE_TAG = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
"""The same in transformers' mBART and NLLB, such as de_DE and deu_Latn."""


def language_of(tag: str) -> str | None:
    found = TAG.fullmatch(tag)
    return found[1] or found[2] if found else None


def is_filler(symbol: str) -> bool:
    """It stands for a row that no token uses."""
    return symbol.startswith(FILLER)


def write_languages(languages: Sequence[str], folder: Path) -> None:
    (folder / LANGUAGES).write_text("".join(f"{x}\n" for x in languages), encoding="utf-8")


def original_json(folder: Path) -> Path:
    """M2M-100's tokenizer has no such file: it runs SentencePiece itself."""
    return folder / ORIGINAL / "tokenizer.json"


def pieces_in(folder: Path) -> Path | None:
    models = [folder / PIECES, *sorted(folder.glob("*.model"))]
    return next((path for path in models if path.exists()), None)


def has_hub_tokenizer(folder: Path) -> bool:
    return original_json(folder).exists() or ((folder / NUMBERS).exists() and not pieces_in(folder))


def copy_tokenizer(source: Path, target: Path) -> None:
    if pieces := pieces_in(source):
        shutil.copyfile(pieces, target / PIECES)
    for name in (name for name in (NUMBERS, MERGES) if (source / name).exists()):
        shutil.copyfile(source / name, target / name)
    if (source / ORIGINAL).is_dir():
        shutil.copytree(source / ORIGINAL, target / ORIGINAL)


def write_gpt2(tokens: Sequence[str], merges: Sequence[Sequence[str]], folder: Path) -> list[str]:
    """Returns the tokens' symbols. Numbered as GPT-2 does, they are those of fairseq's releases."""
    words = (token for token in tokens if not is_filler(token))
    in_order = dict.fromkeys([*bytes_to_unicode().values(), *map("".join, merges), *words])
    numbers = {token: number for number, token in enumerate(in_order)}
    (folder / NUMBERS).write_text(json.dumps(numbers))
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (folder / MERGES).write_text("\n".join(lines), encoding="utf-8")
    return [str(numbers.get(token, token)) for token in tokens]


def read_merges(path: Path) -> list[tuple[str, str]]:
    pairs = (line.split(" ") for line in list(read_lines(path))[1:])
    return [(left, right) for left, right in pairs]


def gpt2_tokens(numbers: Path, dictionary: Dictionary) -> list[str]:
    """The token that each of the dictionary's symbols stands for."""
    tokens = {str(number): token for token, number in json.loads(numbers.read_bytes()).items()}
    return [tokens.get(symbol, symbol) for symbol in dictionary.symbols]


def byte_pairs(ids: dict[str, int], merges: list[tuple[str, str]]) -> Any:
    with needing_hub():
        import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _original(folder: Path) -> Any:
    with needing_hub():
        import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(original_json(folder)))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def has_original(folder: Path, dictionary: Dictionary) -> bool:
    """Whether an imported tokenizer lies there, and its ids are places in the dictionary."""
    if not original_json(folder).exists():
        return False
    numbers, ids = folder / NUMBERS, _original(folder).get_vocab()
    tokens = gpt2_tokens(numbers, dictionary) if numbers.exists() else dictionary.symbols
    # A task may put tags of its own before <mask>.
    places = [(ids[x], place) for place, x in enumerate(tokens) if x in ids and x != "<mask>"]
    words = sum(not language_of(token) for token in tokens)
    return len(places) > words / 2 and all(its == ours for its, ours in places)


def hub_tokenizer(folder: Path, dictionary: Dictionary) -> Any:
    """One of the library `tokenizers`, whose ids are places in the dictionary.

    A token that the dictionary lacks has an id beyond its end.
    """
    if has_original(folder, dictionary):
        return _original(folder)
    if not (folder / NUMBERS).exists():
        raise UsageError(
            f"the dictionary does not have the ids of the tokenizer in {ORIGINAL}/ beside it; "
            "use the dict.txt that `fairseq-tpu import` wrote, or remove that folder"
        )
    ids = {token: place for place, token in enumerate(gpt2_tokens(folder / NUMBERS, dictionary))}
    missing = (token for token in json.loads((folder / NUMBERS).read_bytes()) if token not in ids)
    ids |= {token: place for place, token in enumerate(missing, len(dictionary))}
    return byte_pairs(ids, read_merges(folder / MERGES))
