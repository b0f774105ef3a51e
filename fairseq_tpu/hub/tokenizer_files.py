"""The files in which a folder keeps its tokenizer, and fairseq's form of GPT-2's BPE.

There, the symbols of a dictionary are not the tokens, but their numbers in `encoder.json`.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode

from fairseq_tpu.errors import needing_hub
from fairseq_tpu.text_files import read_lines

PIECES = "sentencepiece.model"
NUMBERS, MERGES = "encoder.json", "vocab.bpe"
ORIGINAL = "transformers"
"""A folder with an imported tokenizer, as it came."""
FILLER = "madeupword"


def pieces_in(folder: Path) -> Path | None:
    models = [folder / PIECES, *sorted(folder.glob("*.model"))]
    return next((path for path in models if path.exists()), None)


def has_hub_tokenizer(folder: Path) -> bool:
    return (folder / ORIGINAL).is_dir() or ((folder / NUMBERS).exists() and not pieces_in(folder))


def copy_tokenizer(source: Path, target: Path) -> None:
    if pieces := pieces_in(source):
        shutil.copyfile(pieces, target / PIECES)
    for name in (name for name in (NUMBERS, MERGES) if (source / name).exists()):
        shutil.copyfile(source / name, target / name)
    if (source / ORIGINAL).is_dir():
        shutil.copytree(source / ORIGINAL, target / ORIGINAL)


def write_gpt2(tokens: Sequence[str], merges: Sequence[Sequence[str]], folder: Path) -> list[str]:
    """Returns the tokens' symbols. Numbered as GPT-2 does, they are those of fairseq's releases."""
    words = (token for token in tokens if not token.startswith(FILLER))
    in_order = dict.fromkeys([*bytes_to_unicode().values(), *map("".join, merges), *words])
    numbers = {token: number for number, token in enumerate(in_order)}
    (folder / NUMBERS).write_text(json.dumps(numbers))
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (folder / MERGES).write_text("\n".join(lines), encoding="utf-8")
    return [str(numbers.get(token, token)) for token in tokens]


def hub_tokenizer(folder: Path, dictionary: Dictionary) -> Any:
    """One of the library `tokenizers`, whose ids are places in the dictionary."""
    with needing_hub():
        import tokenizers

    if (folder / ORIGINAL).is_dir():
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / ORIGINAL / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    numbers = json.loads((folder / NUMBERS).read_bytes())
    tokens = {str(number): token for token, number in numbers.items()}
    ids = {tokens.get(symbol, symbol): place for place, symbol in enumerate(dictionary.symbols)}
    pairs = (line.split(" ") for line in list(read_lines(folder / MERGES))[1:])
    merges = [(left, right) for left, right in pairs if {left, right, left + right} <= ids.keys()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
