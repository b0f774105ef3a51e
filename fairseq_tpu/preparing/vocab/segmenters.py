"""A SentencePiece vocabulary that can be edited, in either of the forms that a folder has it in.

`sentencepiece.model` is for fairseq's `--bpe`, and `tokenizer.json` is what an imported model's
text is prepared with. A folder with both gets each edit in both.
"""

import abc
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.merge_steps import halves

SPACE = "▁"
NewPieces = Mapping[str, Sequence[str]]
"""Each with the pieces that it joins, which come before it. A character joins none."""


class Segmenter(abc.ABC):
    is_bpe: bool
    scores: dict[str, float]
    """Of the ordinary pieces. Higher is likelier, or is merged earlier."""
    reserved: set[str]
    """All other tokens, such as bytes and markers. They are never dropped."""

    @abc.abstractmethod
    def normalize(self, text: str) -> str: ...

    @abc.abstractmethod
    def split(self, lines: list[str]) -> list[list[str]]: ...

    @abc.abstractmethod
    def _rank(self, left: str, right: str) -> float:
        """BPE merges the pair with the lowest first, and none with an infinite one."""

    @abc.abstractmethod
    def _rebuild(self) -> None:
        """`scores` has changed."""

    def add(self, pieces: NewPieces) -> None:
        lowest = min(self.scores.values())
        for number, (piece, parts) in enumerate(pieces.items(), 1):
            if piece in self.scores or piece in self.reserved:
                continue
            if self.is_bpe:  # After all of the old merges.
                self.scores[piece] = lowest - number
            elif parts:  # It beats its parts, by a margin of its own so that no two splits tie.
                margin = 2 - math.log(number) / math.log(len(pieces) + 1)
                self.scores[piece] = sum(self.scores.get(x, lowest) for x in parts) + margin
            else:
                self.scores[piece] = lowest
        self._rebuild()

    def keep(self, pieces: Collection[str]) -> None:
        self.scores = {piece: score for piece, score in self.scores.items() if piece in pieces}
        self._rebuild()

    def needed_for(self, piece: str) -> Iterator[str]:
        """Its characters, and the pieces through which BPE gets from those to it."""
        parts = list(piece)
        yield from parts
        while self.is_bpe and len(parts) > 1:
            rank, place = min((self._rank(*pair), n) for n, pair in enumerate(pairwise(parts)))
            if rank == math.inf:
                return
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
            yield parts[place]


class PiecesModel(Segmenter):
    def __init__(self, path: Path) -> None:
        self._model = model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
        spec = model.trainer_spec
        if spec.model_type not in (spec.BPE, spec.UNIGRAM):
            raise UsageError(f"{path} splits into words or characters; it must be BPE or unigram")
        self.is_bpe = spec.model_type == spec.BPE
        self.scores = {x.piece: x.score for x in model.pieces if x.type == x.NORMAL}
        self.reserved = {x.piece for x in model.pieces if x.type != x.NORMAL}
        self.charsmap = model.normalizer_spec.precompiled_charsmap or None
        self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text)

    def split(self, lines: list[str]) -> list[list[str]]:
        return self._processor.encode(lines, out_type=str)

    def _rank(self, left: str, right: str) -> float:
        return -self.scores.get(left + right, -math.inf)

    def _rebuild(self) -> None:
        model, new = self._model, dict(self.scores)
        old = [(x.piece, x.score, x.type) for x in model.pieces]
        del model.pieces[:]
        for piece, score, kind in old:
            if kind != model.SentencePiece.NORMAL or new.pop(piece, None) is not None:
                model.pieces.add(piece=piece, score=score, type=kind)
        for piece, score in new.items():
            model.pieces.add(piece=piece, score=score)
        model.trainer_spec.vocab_size = len(model.pieces)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.serialized())

    def serialized(self) -> bytes:
        return self._model.SerializeToString()


class TokenizerJson(Segmenter):
    def __init__(self, path: Path) -> None:
        # Through the library, which brings the file's older forms up to date.
        self._tokenizer = Tokenizer.from_file(str(path))
        self._described = described = json.loads(self._tokenizer.to_str())
        model = described["model"]
        if model["type"] not in ("BPE", "Unigram"):
            raise UsageError(f"{path} has a {model['type']} model; it must be BPE or Unigram")
        self.is_bpe, self.ids = model["type"] == "BPE", self._tokenizer.get_vocab()
        self.reserved = {token["content"] for token in described["added_tokens"]}
        self.reserved |= {"<s>", "<pad>", "</s>", "<unk>"}
        if model.get("byte_fallback"):
            self.reserved |= {f"<0x{byte:02X}>" for byte in range(256)} & self.ids.keys()
        self._ranks = {tuple(pair): n for n, pair in enumerate(model.get("merges", ()))}
        scores = dict.fromkeys(model["vocab"], 0.0) if self.is_bpe else dict(model["vocab"])
        for pair, rank in reversed(self._ranks.items()):
            scores["".join(pair)] = -rank
        self.scores = {x: score for x, score in scores.items() if x not in self.reserved}
        self._known = set(self.scores)
        self._load()

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def split(self, lines: list[str]) -> list[list[str]]:
        return [x.tokens for x in self._tokenizer.encode_batch(lines, add_special_tokens=False)]

    def _rank(self, left: str, right: str) -> float:
        return self._ranks.get((left, right), math.inf)

    def _rebuild(self) -> None:
        scores, new = self.scores, self.scores.keys() - self._known
        if self.is_bpe:
            merges = defaultdict(list)
            for pair, rank in self._ranks.items():
                if all(x in scores for x in (*pair, "".join(pair))):
                    merges[rank].append(pair)
            # A new piece may also be half of an old one.
            for piece in scores if new else ():
                for pair in halves(piece, scores):
                    if not new.isdisjoint((piece, *pair)):
                        merges[round(-scores[piece])].append(pair)
            self._ranks = {pair: rank for rank in sorted(merges) for pair in merges[rank]}
        self._known = set(scores)
        self._load()

    def _load(self) -> None:
        """With ids that serve only until `numbered` gives the dictionary's."""
        described = self.numbered([*sorted(self.reserved), *self.scores], ())
        self._tokenizer = Tokenizer.from_str(json.dumps(described | {"post_processor": None}))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def numbered(self, tokens: Sequence[str], tags: Iterable[str]) -> dict[str, Any]:
        """The file's content, in which each token's id is its place."""
        described, ids = self._described, {token: n for n, token in enumerate(tokens)}
        if self.is_bpe:
            merges = [x for x in self._ranks if all(y in ids for y in (*x, "".join(x)))]
            model: dict[str, Any] = {"vocab": ids, "merges": merges}
        else:
            lowest = min(self.scores.values())
            vocab = [(x, self.scores.get(x, 0.0 if x in self.reserved else lowest)) for x in tokens]
            model = {"vocab": vocab, "unk_id": ids["<unk>"]}
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = {tag: {"content": tag, **plain, "special": True} for tag in tags}
        added |= {token["content"]: token for token in described["added_tokens"]}
        return described | {
            "model": described["model"] | model,
            "added_tokens": [x | {"id": ids[name]} for name, x in added.items() if name in ids],
            "post_processor": _renumbered(described["post_processor"], ids),
        }


def _renumbered(processor: dict[str, Any] | None, ids: Mapping[str, int]) -> dict[str, Any] | None:
    """Only a template names tags. The others name `<s>` and `</s>`, which never move."""
    if not processor or "special_tokens" not in processor:
        return processor
    tokens = processor["special_tokens"].items()
    moved = {name: x | {"ids": [ids[token] for token in x["tokens"]]} for name, x in tokens}
    return processor | {"special_tokens": moved}
