"""`masked_lm`: a batch also lists its masked positions, so that only they meet the vocabulary."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from fairseq.data import LRUCacheDataset
from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape, round_up
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.bulk import BulkReader
from fairseq_tpu.data.sources.source import Arrays, Sample, Stacked
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.masked_lm.masking import masked_reader


class MaskedSource(TokenSource):
    def __init__(self, dataset: Any, dictionary: Any, share: float, run: float = 1) -> None:
        """About `share` of the tokens are masked, in runs of about `run`."""
        super().__init__(dataset, dictionary)
        self._share, self._run = share, run

    def capacity(self, shape: Shape) -> int:
        expected = shape.slots * self._share
        most = math.ceil(expected + 6 * math.sqrt(expected * self._run))
        return min(shape.slots, round_up(most, 8))

    def items(self, batch: Batch) -> list[dict[str, Any]]:
        # It would give the last few examples the masks that they had in the epoch before.
        LRUCacheDataset.__getitem__.cache_clear()
        return super().items(batch)

    def bulk_reader(self) -> BulkReader | None:
        return masked_reader(self.dataset)

    def _listed(self, targets: np.ndarray, places: np.ndarray, room: int) -> Arrays:
        return {
            "masked_places": pad_to(places, (room,), 0),
            "masked_targets": pad_to(targets[places], (room,), self.pad_index),
        }

    def pad_in_bulk(self, batches: Sequence[Batch], shape: Shape) -> Stacked | None:
        if (stacked := super().pad_in_bulk(batches, shape)) is None:
            return None
        targets, room = stacked.arrays["target"].reshape(len(batches), -1), self.capacity(shape)
        masked = [np.flatnonzero(target != self.pad_index) for target in targets]
        if max(map(len, masked)) > room:
            return None
        lists = [self._listed(*pair, room) for pair in zip(targets, masked, strict=True)]
        for name in lists[0]:
            stacked.arrays[name] = np.stack([listed[name] for listed in lists])
        return stacked

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        (arrays,) = super().pad(sample, batch, shape)
        targets, room = arrays["target"].ravel(), self.capacity(shape)
        masked = np.flatnonzero(targets != self.pad_index)
        micro_steps = []
        # More than `room` is all but impossible. Then the batch runs again, for the rest of them.
        for start in range(0, max(1, len(masked)), room):
            places = masked[start : start + room]
            target = np.full(arrays["target"].shape, self.pad_index, targets.dtype)
            target.flat[places] = targets[places]
            micro_steps.append({**arrays, "target": target, **self._listed(targets, places, room)})
        return micro_steps


class TpuMaskedLMTask(MaskedLMTask):
    @property
    def args(self) -> Any:
        """Stock reads this for --mask-whole-words, to build the BPE, but never sets it."""
        root = self.cfg._get_parent()
        if root is None or not root.bpe:
            raise UsageError("--mask-whole-words needs --bpe, to know where a word begins")
        return root.bpe


def masked_source(task: Any, dataset: Any, model: Any, training: bool) -> MaskedSource:
    cfg = task.cfg
    run = (cfg.mask_multiple_length + cfg.mask_stdev) * (3 if cfg.mask_whole_words else 1)
    # Negative lengths count as 0, so a spread adds to the share.
    share = cfg.mask_prob * (1 + 0.4 * cfg.mask_stdev / cfg.mask_multiple_length)
    return MaskedSource(dataset, task.dictionary, share, run)
