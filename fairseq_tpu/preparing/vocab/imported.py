"""An imported tokenizer's files, with the ids of another dictionary."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import transformers
from fairseq.data import Dictionary

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.encoder_decoder import GENERATION
from fairseq_tpu.hub.merge_steps import halves
from fairseq_tpu.hub.vocabulary_in import load_tokenizer
from fairseq_tpu.preparing.vocab.segmenters import PiecesModel, Segmenter, TokenizerJson

_CONFIG, _WORDS, _PIECES = "tokenizer_config.json", "vocab.json", "sentencepiece.bpe.model"


def is_m2m100(folder: Path) -> bool:
    return (folder / files.ORIGINAL / _PIECES).exists() and not files.original_json(folder).exists()


def open_to_new_languages(folder: Path, symbols: Sequence[str], tags: Sequence[str]) -> None:
    """`M2M100Tokenizer` has its languages built in. `NllbTokenizer` frames alike, and takes any."""
    original, model = folder / files.ORIGINAL, PiecesModel(folder / files.PIECES)
    old, search = load_tokenizer(original), original / GENERATION
    for path in set(original.iterdir()) - {search}:
        path.unlink()
    if not model.is_bpe:  # An export then makes a tokenizer from SentencePiece's file.
        shutil.rmtree(original)
        return
    pieces = {x for x in symbols if x in model.scores}
    in_order = sorted(pieces, key=lambda piece: (-model.scores[piece], piece))
    transformers.NllbTokenizer(
        vocab={x: n for n, x in enumerate(symbols)},
        merges=[pair for piece in in_order for pair in halves(piece, pieces)],
        _spm_precompiled_charsmap=model.charsmap,
        extra_special_tokens=list(tags),
        src_lang=old.get_lang_token(old.src_lang),
        mask_token=None,
        model_max_length=old.model_max_length,
    ).save_pretrained(original)
    print(
        "M2M100Tokenizer takes no new language, so this model now has NllbTokenizer. That one "
        "keeps a space at the end of a line as a piece, and reads a tag within a text as that tag."
    )


def spellings(tokenizer: TokenizerJson, symbols: Sequence[str]) -> dict[str, str]:
    """Their token for each symbol. They write `[de_DE]` without the brackets."""
    # A task may have put a tag of its own in the place of <mask>.
    known = ((n, x) for x, n in tokenizer.ids.items() if n < len(symbols) and x != "<mask>")
    return {symbols[place]: token for place, token in known}


def spell_new_tags(tags: Sequence[str], names: dict[str, str]) -> None:
    """As the old ones are spelt. A tokenizer would find a bare `cs` inside of words."""
    bare = next((names[x] for x in tags if x in names and names[x] == files.language_of(x)), None)
    for tag in (tag for tag in tags if bare and tag not in names):
        names[tag] = files.language_of(tag) or tag
        if not files.BARE_TAG.fullmatch(names[tag]):
            raise UsageError(
                f"name the language {names[tag]!r} in this model's style, as in {bare}"
            )


def _move_ids(path: Path, places: Mapping[int, int]) -> None:
    """Of a generation config, which may force or forbid tokens."""
    search = json.loads(path.read_bytes())
    for key in search:
        if key.endswith("_token_id") and isinstance(search[key], int):
            search[key] = places.get(search[key])
        elif key.endswith(("_token_id", "suppress_tokens")) and search[key]:
            search[key] = [places[x] for x in search[key] if x in places]
        elif key == "bad_words_ids" and search[key]:
            words = (word for word in search[key] if set(word) <= places.keys())
            search[key] = [[places[x] for x in word] for word in words] or None
    path.write_text(json.dumps(search, indent=2))


def renumber(
    folder: Path,
    tokenizer: Segmenter,
    names: Mapping[str, str],
    tags: Sequence[str],
    old: Dictionary,
    new: Dictionary,
) -> None:
    """From the ids of `old` to those of `new`. `names` has their spelling of our symbols."""
    tokens = [names.get(symbol, symbol) for symbol in new.symbols]
    while files.is_filler(tokens[-1]):
        tokens.pop()
    tags = [names.get(tag, tag) for tag in tags]
    original, ids = folder / files.ORIGINAL, {token: n for n, token in enumerate(tokens)}
    config = json.loads((original / _CONFIG).read_bytes())
    if isinstance(tokenizer, TokenizerJson):
        files.original_json(folder).write_text(json.dumps(tokenizer.numbered(tokens, tags)))
        special = [*(config.get("extra_special_tokens") or ()), *tags]
        config["extra_special_tokens"] = list(dict.fromkeys(special))
    else:  # M2M-100's tags follow its words.
        words = {token: ids[token] for token in tokens[: ids[tags[0]]]}
        (original / _WORDS).write_text(json.dumps(words))
        shutil.copyfile(folder / files.PIECES, original / _PIECES)
    added = [x for x in config.pop("added_tokens_decoder", {}).values() if x["content"] in ids]
    if added:
        config["added_tokens_decoder"] = {ids[x["content"]]: x for x in added}
    (original / "added_tokens.json").unlink(missing_ok=True)
    (original / _CONFIG).write_text(json.dumps(config))
    if (original / GENERATION).exists():
        places = {n: new.indices[symbol] for n, symbol in enumerate(old.symbols) if symbol in new}
        _move_ids(original / GENERATION, places)
    # Each class builds its tokenizer anew as it loads, and `prepare` must split as that one does.
    loaded = load_tokenizer(original)
    if loaded.convert_tokens_to_ids(tokens) != list(range(len(tokens))):
        raise UsageError(f"transformers' {type(loaded).__name__} cannot take another vocabulary")
    loaded.save_pretrained(original)
