"""What wav2vec 2.0 leaves to chance, as a function of one seed per batch.

For XLA the draws are made on the host, ahead of the update. Without `--tpu` the stock model makes
them itself, and `seeded` has it arrive at the same ones.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.data import data_utils
from fairseq.models.wav2vec import wav2vec2 as stock
from fairseq.modules import gumbel_vector_quantizer

from fairseq_tpu.patches import replaced

_MASKS, _NEGATIVES, _CODES, _GUMBEL = range(1, 5)


@contextlib.contextmanager
def _stream(seed: int, purpose: int) -> Iterator[None]:
    own = int(np.random.SeedSequence([seed, purpose]).generate_state(1)[0])
    with data_utils.numpy_seed(own), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(own)
        yield


@contextlib.contextmanager
def seeded(wav2vec: Any, seed: int, gumbel_too: bool) -> Iterator[None]:
    def from_stream(purpose: int, draw: Callable[..., Any]) -> Callable[..., Any]:
        return _stream(seed, purpose)(draw)

    def gumbel_on_host(logits: torch.Tensor, **options: Any) -> torch.Tensor:
        return from_stream(_GUMBEL, F.gumbel_softmax)(logits.cpu(), **options).to(logits.device)

    draws = [(wav2vec, "apply_mask", _MASKS), (wav2vec, "sample_negatives", _NEGATIVES)]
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

    def masks(self, frames: np.ndarray, extent: int, padded: bool) -> tuple[np.ndarray, np.ndarray]:
        """[row, frame] and [row, channel], for rows of `frames` in a batch of `extent`."""
        model, rows = self.wav2vec, len(frames)
        width = len(model.mask_emb)

        def channels() -> np.ndarray:
            if model.mask_channel_prob <= 0:
                return np.zeros((rows, width), bool)
            return stock.compute_mask_indices(
                (rows, width),
                None,
                model.mask_channel_prob,
                model.mask_channel_length,
                model.mask_channel_selection,
                model.mask_channel_other,
                no_overlap=model.no_mask_channel_overlap,
                min_space=model.mask_channel_min_space,
            )

        def spans() -> np.ndarray:
            if model.mask_prob <= 0:
                return np.zeros((rows, extent), bool)
            return stock.compute_mask_indices(
                (rows, extent),
                torch.from_numpy(np.arange(extent) >= frames[:, None]) if padded else None,
                model.mask_prob,
                model.mask_length,
                model.mask_selection,
                model.mask_other,
                min_masks=2,
                no_overlap=model.no_mask_overlap,
                min_space=model.mask_min_space,
                require_same_masks=model.cfg.require_same_masks,
                mask_dropout=model.cfg.mask_dropout,
            )

        with _stream(self.seed, _MASKS):
            return (
                (channels(), spans())[::-1] if model.mask_channel_before else (spans(), channels())
            )

    def negatives(self, rows: int, masked: int, pool: int) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's masked frame and its negative, both counted through all rows."""
        own, crossing = self.wav2vec.n_negatives, self.wav2vec.cross_sample_negatives
        if not own + crossing:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        with _stream(self.seed, _NEGATIVES):
            _, chosen = self.wav2vec.sample_negatives(torch.zeros(rows, pool, 1), masked)
        return np.arange(rows * masked).repeat(own + crossing), chosen.numpy().ravel()

    def codebook_negatives(self, rows: int, masked: int) -> np.ndarray:
        """[row, masked frame, negative, group]: entries of each group's codebook."""
        quantizer, count = self.wav2vec.quantizer, self.wav2vec.codebook_negatives
        digits = (quantizer.num_vars,) * quantizer.groups
        with _stream(self.seed, _CODES):
            words = torch.randint(0, quantizer.num_vars**quantizer.groups, (count, rows, masked))
        return np.stack(np.unravel_index(words.permute(1, 2, 0).numpy(), digits), axis=-1)

    def gumbel_noise(self, rows: int, frames: int) -> np.ndarray:
        quantizer = self.wav2vec.quantizer
        with _stream(self.seed, _GUMBEL):
            waits = torch.empty(rows, frames, quantizer.groups, quantizer.num_vars).exponential_()
        return -waits.log().numpy()
