"""wav2vec 2.0's negatives and Gumbel noise, as a function of one seed per batch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.modules import gumbel_vector_quantizer

from fairseq_tpu.families.speech.backbone import stream
from fairseq_tpu.patches import replaced

_NEGATIVES, _CODES, _GUMBEL = range(2, 5)


@contextlib.contextmanager
def seeded(wav2vec: Any, seed: int, gumbel_too: bool) -> Iterator[None]:
    """Has the stock model arrive at the same `Draws`."""

    def from_stream(purpose: int, draw: Callable[..., Any]) -> Callable[..., Any]:
        return stream(seed, purpose)(draw)

    def gumbel_on_host(logits: torch.Tensor, **options: Any) -> torch.Tensor:
        return from_stream(_GUMBEL, F.gumbel_softmax)(logits.cpu(), **options).to(logits.device)

    draws = [(wav2vec, "sample_negatives", _NEGATIVES)]
    if wav2vec.quantizer is not None:
        draws.append((wav2vec.quantizer, "sample_from_codebook", _CODES))
    with contextlib.ExitStack() as stack:
        for owner, name, purpose in draws:
            stack.enter_context(replaced(owner, name, from_stream(purpose, getattr(owner, name))))
        if gumbel_too:
            functions = SimpleNamespace(gumbel_softmax=gumbel_on_host)
            stack.enter_context(replaced(gumbel_vector_quantizer, "F", functions))
        yield


@dataclass(frozen=True)
class Draws:
    wav2vec: Any
    seed: int

    def negatives(self, rows: int, masked: int, pool: int) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's masked frame and its negative, both counted through all rows."""
        within_clip, crossing = self.wav2vec.n_negatives, self.wav2vec.cross_sample_negatives
        if not within_clip + crossing:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        with stream(self.seed, _NEGATIVES):
            _, chosen = self.wav2vec.sample_negatives(torch.zeros(rows, pool, 1), masked)
        return np.arange(rows * masked).repeat(within_clip + crossing), chosen.numpy().ravel()

    def codebook_negatives(self, rows: int, masked: int) -> np.ndarray:
        """[row, masked frame, negative, group]: entries of each group's codebook."""
        quantizer, count = self.wav2vec.quantizer, self.wav2vec.codebook_negatives
        digits = (quantizer.num_vars,) * quantizer.groups
        with stream(self.seed, _CODES):
            words = torch.randint(0, quantizer.num_vars**quantizer.groups, (count, rows, masked))
        return np.stack(np.unravel_index(words.permute(1, 2, 0).numpy(), digits), axis=-1)

    def gumbel_noise(self, rows: int, frames: int) -> np.ndarray:
        quantizer = self.wav2vec.quantizer
        with stream(self.seed, _GUMBEL):
            waits = torch.empty(rows, frames, quantizer.groups, quantizer.num_vars).exponential_()
        return -waits.log().numpy()
