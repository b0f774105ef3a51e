"""What one of fairseq's generators is asked to do: its options, and the sentences of a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq import search
from torch import Tensor

from fairseq_tpu.errors import UsageError

Hypothesis = dict[str, Any]
NOTHING = -1
"""In the place of a word: none is forced, or none has been written."""


@dataclass(frozen=True)
class Sentence:
    source: np.ndarray
    """Tokens without padding, or frames with that of the stock batch, which convolutions see."""
    length: int
    width: int
    """Of the stock batch."""
    first_word: int
    prefix: np.ndarray
    """Its row of the stock batch's prefixes, padding included."""
    seed: int


@dataclass(frozen=True)
class Rules:
    beam: int
    end: int
    pad: int
    unk: int
    unk_penalty: float
    temperature: float
    min_len: int
    max_len_a: float
    max_len_b: float
    positions: int
    """How many the decoders have."""
    length_penalty: float
    """0 leaves the scores as sums."""
    ngram: int
    sampling: bool
    top_k: int
    top_p: float

    @classmethod
    def of(cls, stock: Any) -> "Rules":
        blocker, sampling = stock.repeat_ngram_blocker, type(stock.search) is search.Sampling
        return cls(
            beam=stock.beam_size,
            end=stock.eos,
            pad=stock.pad,
            unk=stock.unk,
            unk_penalty=stock.unk_penalty,
            temperature=stock.temperature,
            min_len=stock.min_len,
            max_len_a=stock.max_len_a,
            max_len_b=stock.max_len_b,
            positions=stock.max_len,
            length_penalty=stock.len_penalty if stock.normalize_scores else 0,
            ngram=blocker.no_repeat_ngram_size if blocker else 0,
            sampling=sampling,
            top_k=stock.search.sampling_topk if sampling else -1,
            top_p=stock.search.sampling_topp if sampling else -1,
        )

    def steps_for(self, width: int) -> int:
        """The most that a sentence takes, with the one for its end."""
        return min(int(self.max_len_a * width + self.max_len_b) + 1, self.positions)

    def sentences(
        self, sample: Any, prefix_tokens: Tensor | None, bos_token: int | None
    ) -> list[Sentence]:
        sources = sample["net_input"]["src_tokens"].numpy()
        rows, width = sources.shape[:2]
        if self.min_len >= self.steps_for(width):
            raise UsageError(
                f"--min-len is {self.min_len}, but --max-len-a, --max-len-b and the model allow "
                f"only {self.steps_for(width) - 1} words for a source of {width}"
            )
        if sources.dtype.kind == "f":
            lengths = sample["net_input"]["src_lengths"].tolist()
        else:
            sources = [row[row != self.pad] for row in sources]
            lengths = list(map(len, sources))
        prefixes = np.zeros((rows, 0), int) if prefix_tokens is None else prefix_tokens.numpy()
        seeds = torch.randint(2**62, (rows,)).tolist() if self.sampling else [0] * rows
        first_word = self.end if bos_token is None else bos_token
        return [
            Sentence(source, length, width, first_word, prefix, seed)
            for source, length, prefix, seed in zip(sources, lengths, prefixes, seeds, strict=True)
        ]


def hypothesis(words: np.ndarray, scores: np.ndarray, score: np.ndarray) -> Hypothesis:
    return {
        "tokens": torch.from_numpy(words.astype(np.int64)),
        "score": torch.from_numpy(np.asarray(score, np.float32)),
        "positional_scores": torch.from_numpy(scores.copy()),
        "attention": None,
        "alignment": torch.empty(0),
    }


def tags_in_output(generator: Any, dictionary: Any) -> set[int]:
    """Those that `fairseq-generate` strips before it scores. mBART ends each sentence with one."""
    stripped = getattr(generator, "symbols_to_strip_from_output", None) or {generator.eos}
    return set(stripped) - {dictionary.eos()}
