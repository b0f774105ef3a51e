"""fairseq's epoch iterator over a deal. An item is a group: one batch for each replica."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from fairseq.data.iterators import CountingIterator, EpochBatchIterating

from fairseq_tpu.batching.deal import Deal, Layout, deal_out
from fairseq_tpu.errors import UsageError
from fairseq_tpu.feeding.groups import Group, GroupMaker
from fairseq_tpu.feeding.loader import Loader
from fairseq_tpu.feeding.survey import Survey
from fairseq_tpu.options import GROUP

logger = logging.getLogger(__name__)

STATE_VERSION = 2
"""Version 2 adds `whole_rows` and `dealing` to a layout."""


class GroupIterator(EpochBatchIterating):
    """Serves one epoch; fairseq asks the trainer for the next."""

    def __init__(
        self,
        survey: Survey,
        layout: Layout,
        group_maker: GroupMaker,
        open_loader: Callable[[Callable[[int], Group], range], Loader],
        seed: int,
        epoch: int = 1,
        update_freq: int = 1,
        halfway: Callable[[], None] = lambda: None,
    ) -> None:
        """`halfway` is called once, when half of the steps that it serves are done."""
        self._halfway = halfway
        self._deals: dict[bool, Deal] = {}
        self.survey, self.layout, self.epoch = survey, layout, epoch
        self._maker, self._open_loader = group_maker, open_loader
        self._seed, self._update_freq = seed, update_freq
        self._shuffle = True
        self._history: list[dict[str, Any]] = []
        """The layouts that this epoch began under, and the steps done in each."""
        self._start = 0
        self._loader: Loader | None = None
        self._steps: CountingIterator | None = None

    def deal(self, shuffle: bool) -> Deal:
        shuffle = shuffle and self.survey.source.shuffled
        if shuffle not in self._deals:
            self._deals = {shuffle: self._deal(shuffle)}
        return self._deals[shuffle]

    def _deal(self, shuffle: bool) -> Deal:
        examples, lengths = self.survey.examples, self.survey.lengths
        seeds = [
            (self._seed, self.epoch, n) if shuffle else None for n in range(len(self._history) + 1)
        ]
        for past, seed in zip(self._history, seeds, strict=False):
            layout = Layout.from_plain_data(past["layout"])
            examples = deal_out(examples, lengths, layout, seed).examples_from(past["steps"])
        return deal_out(examples, lengths, self.layout, seeds[-1])

    def __len__(self) -> int:
        return len(self._steps if self._steps is not None else self.deal(self._shuffle))

    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    def next_epoch_itr(
        self,
        shuffle: bool = True,
        fix_batches_to_gpus: bool = False,
        set_dataset_epoch: bool = True,
    ) -> CountingIterator:
        if not (self._start or self._history):
            self._shuffle = shuffle
        deal = self.deal(self._shuffle)
        make = functools.partial(
            self._maker.group, self.survey.source, deal, seed=(self._seed, self.epoch)
        )
        self._loader = self._open_loader(make, range(self._start, len(deal)))
        groups = self._groups(self._loader, (len(deal) - self._start) // 2)
        self._steps = CountingIterator(groups, start=self._start, total=len(deal))
        return self._steps

    def _groups(self, loader: Loader, half: int) -> Iterator[Group]:
        for number, group in enumerate(loader):
            if number == half:
                self._halfway()
            yield group

    def end_of_epoch(self) -> bool:
        return self._steps is not None and not self._steps.has_next()

    @property
    def iterations_in_epoch(self) -> int:
        return self._start if self._steps is None else self._steps.n

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()

    @functools.cached_property
    def data_fingerprint(self) -> int:
        survey = self.survey
        checksum = zlib.crc32(np.ascontiguousarray(survey.examples).data, self._seed % 2**32)
        return zlib.crc32(np.ascontiguousarray(survey.lengths).data, checksum)

    def state_dict(self) -> dict[str, Any]:
        if self.end_of_epoch():
            return {
                "version": 2,
                "epoch": self.epoch + 1,
                "iterations_in_epoch": 0,
                "shuffle": True,
            }
        now = {"layout": self.layout.as_plain_data(), "steps": self.iterations_in_epoch}
        history = [*self._history, now]
        return {
            "version": 2,
            "epoch": self.epoch,
            "iterations_in_epoch": self.iterations_in_epoch,
            "shuffle": self._shuffle,
            GROUP: {
                "version": STATE_VERSION,
                "data": self.data_fingerprint,
                "history": history,
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict.get("iterations_in_epoch"):
            return
        ours = state_dict.get(GROUP)
        if ours and ours["version"] > STATE_VERSION:
            raise UsageError(
                "the checkpoint's place in the epoch was written by a newer fairseq_tpu; "
                "upgrade, or add --reset-dataloader"
            )
        if not ours or ours["data"] != self.data_fingerprint:
            cause = (
                "has other data or another seed" if ours else "comes from stock fairseq's batches"
            )
            logger.warning("the checkpoint %s, so epoch %d starts again", cause, self.epoch)
            return
        self._shuffle = state_dict["shuffle"]
        *self._history, last = ours["history"]
        before = Layout.from_plain_data(last["layout"])
        same = replace(before, dealing=self.layout.dealing) == self.layout
        goes_on = same and last["steps"] % self._update_freq == 0
        if self._history or before != self.layout or not goes_on:
            self._deals.clear()
        if goes_on:
            self.layout, self._start = before, last["steps"]
            return
        self._history.append(last)
        logger.warning(
            "the replicas, shapes or --update-freq have changed (from %d replicas of %s): the %d "
            "examples that epoch %d has not seen yet are dealt out anew",
            before.replicas,
            " ".join(map(str, before.shapes)),
            len(self.deal(self._shuffle).examples),
            self.epoch,
        )
