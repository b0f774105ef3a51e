"""How training's text became ids: the measure for an exported tokenizer, and its first draft."""

import abc
import contextlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import sentencepiece
from fairseq.data.encoders import gpt2_bpe_utils
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub import merge_steps
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.bridge import Outgoing
from fairseq_tpu.hub.framing import Side
from fairseq_tpu.hub.loading import options_of

_STRANGE = "\N{SNOWMAN}"
_WORD_END = "\ufdd0"
"""Unicode keeps this one out of texts."""
_SUBWORD = re.compile(r"[▁Ġ].*|.+@@")
_ODD_SENTENCES = 0.02
"""The share of stored sentences that may split differently once they are joined again."""


class Splitter(abc.ABC):
    path: Path
    tokens: Collection[str]
    """All that it can make, as a dictionary spells them."""

    def __init__(self, dictionary: Any) -> None:
        self.dictionary = dictionary

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def backend(self) -> Any:
        """The same in the library `tokenizers`, as far as that can follow."""

    def hard_texts(self) -> list[str]:
        """Those that the task's own sentences are unlikely to hold."""
        return []

    def obstacle(self) -> str:
        """Why no conversion may follow it."""
        return ""

    def coverage(self) -> float:
        words = self.dictionary.symbols[self.dictionary.nspecial :]
        return sum(word in self.tokens for word in words) / len(words)

    def has_made(self, sentences: list[list[int]]) -> bool:
        known = [ids for ids in sentences if self.dictionary.unk() not in ids]
        odd = sum(self.encode(self.decode(ids)) != ids for ids in known)
        return self.coverage() > 0.5 and odd <= _ODD_SENTENCES * len(known)

    def _ids(self, tokens: list[str]) -> list[int]:
        return [self.dictionary.index(token) for token in tokens]


class Words(Splitter):
    """For text that is split already, as `fairseq-preprocess` takes it."""

    def encode(self, text: str) -> list[int]:
        return self._ids(text.split())

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.dictionary[place] for place in ids)

    def backend(self) -> Any:
        tokenizer = Tokenizer(models.WordLevel(self.dictionary.indices, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return tokenizer


class Imported(Splitter):
    def __init__(self, dictionary: Any, folder: Path) -> None:
        super().__init__(dictionary)
        self.path = folder / files.ORIGINAL
        self._tokenizer = files.hub_tokenizer(folder, dictionary)

    def coverage(self) -> float:
        return 1.0

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [place if place < len(self.dictionary) else self.dictionary.unk() for place in ids]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def backend(self) -> Any:
        described, mask = self._tokenizer.to_str(), self._tokenizer.token_to_id("<mask>")
        if mask in range(len(self.dictionary)):  # A new language's tag may have taken its place.
            described = described.replace('"<mask>"', json.dumps(self.dictionary[mask]))
        return Tokenizer.from_str(described)


class Gpt2(Splitter):
    def __init__(self, dictionary: Any, numbers: Path, merges: Path) -> None:
        super().__init__(dictionary)
        self.path, self._merges = numbers, merges
        self._bpe = gpt2_bpe_utils.get_encoder(numbers, merges)
        self.tokens = set(map(str, self._bpe.decoder))

    def encode(self, text: str) -> list[int]:
        return self._ids([str(number) for number in self._bpe.encode(text)])

    def decode(self, ids: list[int]) -> str:
        symbols = (self.dictionary[place] for place in ids)
        return self._bpe.decode([int(x) if x in self.tokens else x for x in symbols])

    def hard_texts(self) -> list[str]:
        missing = sorted(int(token) for token in self.tokens if token not in self.dictionary)
        return [self._bpe.decode([number]) for number in missing[:: len(missing) // 100 + 1]]

    def backend(self) -> Any:
        tokens = files.gpt2_tokens(self.path, self.dictionary)
        ids = {token: place for place, token in enumerate(tokens)}
        merges = files.read_merges(self._merges)
        alphabet = gpt2_bpe_utils.bytes_to_unicode().values()
        if {*alphabet, *map("".join, merges)} <= ids.keys():
            return files.byte_pairs(ids, merges)
        spelling = normalizers.ByteLevel()
        steps = [
            merge_steps.replace(rf"(?:{self._bpe.pat.pattern})\K", _WORD_END),
            spelling,
            normalizers.Replace(spelling.normalize_str(_WORD_END), "\n"),
            *merge_steps.merging(merges),
            normalizers.Replace("\n ", ""),
        ]
        tokenizer = merge_steps.looking_up(ids, steps)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer


class Pieces(Splitter):
    def __init__(self, dictionary: Any, path: Path) -> None:
        super().__init__(dictionary)
        self.path = path
        self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self._model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
        pieces = self._model.pieces
        self.tokens = {x.piece for x in pieces if x.type not in (x.CONTROL, x.UNKNOWN)}
        self._scores = {x.piece: x.score for x in pieces if x.type == x.NORMAL}
        self._whole = [x.piece for x in pieces if x.type == x.USER_DEFINED]
        self._letters = {piece for piece in self.tokens if len(piece) == 1}
        self._missing = sorted(self.tokens - dictionary.indices.keys())
        # SentencePiece spells out what it does not know, and `fairseq-preprocess` counts that.
        self._foreign = [x for x in dictionary.symbols if self._letters.isdisjoint(x)]

    def encode(self, text: str) -> list[int]:
        return self._ids(self._processor.encode(text, out_type=str))

    def decode(self, ids: list[int]) -> str:
        return self._processor.decode_pieces([self.dictionary[place] for place in ids])

    def hard_texts(self) -> list[str]:
        rare = [*self._missing[:: len(self._missing) // 100 + 1], *self._foreign, *self._whole]
        return [_STRANGE + piece.replace("▁", " ").rstrip() for piece in rare]

    def obstacle(self) -> str:
        lacking = f", since the dictionary lacks {len(self._missing)} pieces of {self.path}"
        return lacking * bool(self._missing)

    def _normalizing(self) -> list[Any]:
        spec = self._model.normalizer_spec
        steps: list[Any] = []
        if spec.precompiled_charsmap:
            steps = [normalizers.Precompiled(spec.precompiled_charsmap)]
            # Unlike SentencePiece, that step does not compose a letter with several marks. NFC
            # does, but also sorts marks, which matters only if some are pieces.
            if "nfkc" in spec.name and not any(map(unicodedata.combining, self._letters)):
                steps = [normalizers.NFC(), *steps, normalizers.NFC()]
        if spec.remove_extra_whitespaces:
            steps += [merge_steps.replace(" +", " "), merge_steps.replace(r"\A | \z", "")]
        steps += [normalizers.Prepend("▁")] * spec.add_dummy_prefix
        return [*steps, normalizers.Replace(" ", "▁")]

    def _merges(self) -> list[tuple[str, str]]:
        in_order = sorted(self._scores, key=lambda piece: -self._scores[piece])
        return [pair for piece in in_order for pair in merge_steps.halves(piece, self._scores)]

    def backend(self) -> Any:
        spec, dictionary, steps = self._model.trainer_spec, self.dictionary, self._normalizing()
        if spec.model_type == spec.UNIGRAM:
            scores = self._scores | dict.fromkeys(self._whole, 0.0)
            least = min(self._scores.values())
            entries = [(symbol, scores.get(symbol, least - 10)) for symbol in dictionary.symbols]
            tokenizer = Tokenizer(models.Unigram(entries, dictionary.unk(), spec.byte_fallback))
        elif self._missing or self._whole or self._foreign:
            unknown = f"[^ {re.escape(''.join(sorted(self._letters)))}]"
            steps += merge_steps.merging(self._merges(), self._whole)
            steps += [merge_steps.replace(rf"(?<= {unknown}) (?={unknown} )", "")]
            tokenizer = merge_steps.looking_up(dictionary.indices, steps)
        else:
            options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": spec.byte_fallback}
            tokenizer = Tokenizer(models.BPE(dictionary.indices, self._merges(), **options))
        if tokenizer.pre_tokenizer is None:
            tokenizer.normalizer = normalizers.Sequence(steps)
            by_words = spec.split_by_whitespace and not spec.allow_whitespace_only_pieces
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "never", by_words)
        bytes_first = [decoders.ByteFallback()] * spec.byte_fallback
        tokenizer.decoder = decoders.Sequence([*bytes_first, decoders.Metaspace()])
        return tokenizer


def _candidates(job: Outgoing, dictionary: Any) -> Iterator[Splitter]:
    named = options_of(job.cfg.bpe) if job.cfg.get("bpe") else {}
    pieces = [Path(named.get("sentencepiece_model") or "")]
    gpt2 = [tuple(Path(named.get(f"gpt2_{x}") or "") for x in ("encoder_json", "vocab_bpe"))]
    for folder in job.folders:
        if files.has_original(folder, dictionary):
            yield Imported(dictionary, folder)
        pieces += sorted(folder.glob("*.model"))
        gpt2.append((folder / files.NUMBERS, folder / files.MERGES))
    for path in filter(Path.is_file, dict.fromkeys(pieces)):
        with contextlib.suppress(OSError, RuntimeError):  # Other programs call files .model too.
            yield Pieces(dictionary, path)
    for numbers, merges in dict.fromkeys(gpt2):
        if numbers.is_file() and merges.is_file():
            try:
                yield Gpt2(dictionary, numbers, merges)
            except json.JSONDecodeError:
                raise UsageError(f"{numbers} is damaged; copy it again") from None


def _has_subwords(dictionary: Any) -> bool:
    words = dictionary.symbols[dictionary.nspecial :]
    marked = sum(bool(_SUBWORD.fullmatch(word)) for word in words)
    return marked > 0.05 * len(words) or sum(map(str.isdigit, words)) > max(256, 0.9 * len(words))


def splitter_of(job: Outgoing, side: Side) -> Splitter:
    """The tokenizer in the job's folders that has made this side's data."""
    dictionary = side.dictionary
    if job.flags.pretokenized:
        return Words(dictionary)
    found = sorted(_candidates(job, dictionary), key=lambda splitter: -splitter.coverage())
    if right := next((x for x in found if x.has_made(side.sentences)), None):
        return right
    if not found and not _has_subwords(dictionary):
        return Words(dictionary)
    if found:
        problem = f"{found[0].path} is not the tokenizer that made the data and its dictionary"
    else:
        problem = f"the dictionary is of subwords, and {job.folders[0]} lacks their tokenizer"
    raise UsageError(
        f"{problem}. Put its {files.PIECES}, or {files.NUMBERS} and {files.MERGES}, there; or add "
        "--pretokenized, and split each text yourself as you did for fairseq-preprocess."
    )
