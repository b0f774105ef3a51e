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
        return min(
            shape.slots, round_up(math.ceil(expected + 6 * math.sqrt(expected * self._run)), 8)
        )

    def items(self, batch: Batch) -> list[dict[str, Any]]:
        # It would give the last few examples the masks that they had in the epoch before.
        LRUCacheDataset.__getitem__.cache_clear()
        return super().items(batch)

    def bulk_reader(self) -> BulkReader | None:
        return masked_reader(self.dataset)

    def pad_in_bulk(self, batches: Sequence[Batch], shape: Shape) -> Stacked | None:
        if (stacked := super().pad_in_bulk(batches, shape)) is None:
            return None
        targets, room = stacked.arrays["target"].reshape(len(batches), -1), self.capacity(shape)
        masked = [np.flatnonzero(target != self.pad_index) for target in targets]
        if max(map(len, masked)) > room:
            return None
        pairs = zip(targets, masked, strict=True)
        stacked.arrays["masked_places"] = np.stack(
            [pad_to(places, (room,), 0) for places in masked]
        )
        stacked.arrays["masked_targets"] = np.stack(
            [pad_to(target[places], (room,), self.pad_index) for target, places in pairs]
        )
        return stacked

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        (arrays,) = super().pad(sample, batch, shape)
        targets, room = arrays["target"].ravel(), self.capacity(shape)
        masked = np.flatnonzero(targets != self.pad_index)
        micro_steps = []
        # More than `room` is all but impossible. Then the batch runs again, for the rest of them.
        for start in range(0, max(1, len(masked)), room):
            places = masked[start : start + room]
            listed = np.full_like(targets, self.pad_index)
            listed[places] = targets[places]
            micro_steps.append(
                {
                    **arrays,
                    "target": listed.reshape(arrays["target"].shape),
                    "masked_places": pad_to(places, (room,), 0),
                    "masked_targets": pad_to(targets[places], (room,), self.pad_index),
                }
            )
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
