"""What is left of a training epoch, and how a checkpoint says so.

An epoch's history lists the rules that it has run under, and the steps done under each. Rules are
fairseq's `Batching` or our own `CustomBatching`, and either gives the same steps again at any
time. So no checkpoint lists examples.
"""

import functools
import logging
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from fairseq_tpu.data.batching.custom_batches import CustomBatching, make_custom_steps
from fairseq_tpu.data.batching.steps import Steps, StockSteps
from fairseq_tpu.data.feeding.stock_batches import (
    Batching,
    batched_anew,
    keeps_iterator,
    stock_steps,
)
from fairseq_tpu.data.feeding.survey import Survey, Surveyor

logger = logging.getLogger(__name__)

Rules = Batching | CustomBatching
Stretch = tuple[Rules, int]
"""And the number of steps that were done."""


def _stored(rules: Rules, steps: int) -> dict[str, Any]:
    key = "batching" if isinstance(rules, Batching) else "layout"
    return {key: rules.as_plain_data(), "steps": steps}


def _restored(stored: dict[str, Any]) -> Stretch:
    if "batching" in stored:
        return Batching(**stored["batching"]), stored["steps"]
    return CustomBatching.from_plain_data(stored["layout"]), stored["steps"]


class Schedule:
    def __init__(
        self,
        surveyor: Surveyor,
        survey: Survey,
        epoch: int,
        custom_batching: CustomBatching | None = None,
    ) -> None:
        """Without a `custom_batching`, the batches are fairseq's."""
        self._surveyor, self.survey, self.epoch = surveyor, survey, epoch
        self._cfg, self._task = surveyor.cfg, surveyor.task
        self.update_freq: int = self._cfg.optimization.update_freq[:epoch][-1]
        self.shuffle: bool = epoch > self._cfg.dataset.curriculum
        self.keeps_batches = keeps_iterator(self._cfg, self._task, survey)
        """Whether every epoch has these batches, in another order."""
        self._batching = self._batching_of(self._cfg, surveyor.replicas)
        self.rules: Rules = custom_batching or self._batching
        self._history: list[Stretch] = []
        self.start = 0
        """The first of `steps` that is yet to be done."""

    def _batching_of(self, cfg: Any, replicas: int) -> Batching:
        return Batching.for_training(cfg, replicas, 1 if self.keeps_batches else self.epoch)

    def _under(self, rules: Rules, number: int, done: tuple[Steps, Stretch] | None) -> Steps:
        """The steps of the epoch's stretch `number`, which follows the one that is `done`."""
        task, survey, epoch = self._task, self.survey, self.epoch
        if isinstance(rules, CustomBatching):
            examples = survey.examples if done is None else done[0].examples_from(done[1][1])
            if done is not None and isinstance(done[0], StockSteps):  # Its limit may be higher.
                examples = examples[np.isin(examples, survey.examples)]
            shuffle = self.shuffle and survey.source.shuffled
            seed = (self._cfg.common.seed, epoch, number) if shuffle else None
            return make_custom_steps(examples, survey.lengths, rules, seed)
        if done is None:
            cached = self.keeps_batches and rules == self._batching
            return stock_steps(task, survey, rules, epoch, cached)
        steps, (before, count) = done
        if (
            isinstance(steps, StockSteps)
            and isinstance(before, Batching)
            and rules.cuts_like(before)
        ):
            return StockSteps(steps.batches_from(count), rules.replicas)
        return batched_anew(task, survey, rules, epoch, steps.examples_from(count))

    def _steps_after(self, history: list[Stretch], rules: Rules) -> Steps:
        done = None
        for number, stretch in enumerate(history):
            done = self._under(stretch[0], number, done), stretch
        return self._under(rules, len(history), done)

    @functools.cached_property
    def steps(self) -> Steps:
        return self._steps_after(self._history, self.rules)

    @functools.cached_property
    def whole_epoch(self) -> Steps:
        """What the present rules make of it, had they held from its start."""
        return self._steps_after([], self.rules) if self._history else self.steps

    def count_stocks_steps(self) -> int:
        with self._surveyor.sampled_like_stock(self.survey) as survey:
            return len(stock_steps(self._task, survey, self._batching, self.epoch))

    @functools.cached_property
    def fingerprint(self) -> int:
        survey, seed = self.survey, self._cfg.common.seed % 2**32
        checksum = zlib.crc32(np.ascontiguousarray(survey.examples).data, seed)
        return zlib.crc32(np.ascontiguousarray(survey.lengths).data, checksum)

    def stocks_position(self, done: int) -> int:
        """The step at which fairseq, with these flags, has no more left to do than we have."""
        return max(0, len(self.whole_epoch) - len(self.steps) + done)

    def state_after(self, done: int) -> dict[str, Any]:
        history = [*self._history, (self.rules, done)]
        return {"data": self.fingerprint, "history": [_stored(*stretch) for stretch in history]}

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)

    def _sample_as(self, rules: Rules) -> None:
        """An epoch keeps the sample of the data that its first rules drew."""
        survey = self._surveyor.resampled(self.survey, isinstance(rules, CustomBatching))
        if survey is not self.survey:
            self.survey = survey
            self._forget("fingerprint", "steps", "whole_epoch")

    def resume(self, state: dict[str, Any], shuffle: bool) -> None:
        history = list(map(_restored, state["history"]))
        self._sample_as(history[0][0])
        if state["data"] != self.fingerprint:
            self._start_again("has other data or another seed")
            return
        if shuffle != self.shuffle:
            self.shuffle = shuffle
            self._forget("steps", "whole_epoch")
        self._go_on_after(history)

    def resume_stock(self, cfg: Any, steps: int) -> None:
        """fairseq counts the batches of one rank. Like fairseq, we take the seed for the same."""
        batching = self._batching_of(cfg, cfg.distributed_training.distributed_world_size or 1)
        batching = replace(batching, seed=self._batching.seed)
        self._sample_as(batching)
        self._go_on_after([(batching, steps)])

    def _start_again(self, cause: str) -> None:
        logger.warning("the checkpoint %s, so epoch %d starts again", cause, self.epoch)
        self._sample_as(self.rules)

    def _go_on_after(self, history: list[Stretch]) -> None:
        *earlier, (rules, done) = history
        present = self.rules
        if isinstance(rules, CustomBatching) and isinstance(present, CustomBatching):
            present = replace(present, version=rules.version)
        known = not earlier and rules == self.rules
        steps = self.steps if known else self._steps_after(earlier, rules)
        if done >= len(steps):
            self._start_again(f"is at step {done}, of the {len(steps)} that this data has")
            return
        self._forget("whole_epoch")
        if rules == present and done % self.update_freq == 0:
            self._history, self.rules, self.start, self.steps = earlier, rules, done, steps
            return
        self._history = history
        self.steps = self._under(self.rules, len(history), (steps, (rules, done)))
        logger.warning(
            "the replicas, the batches or --update-freq have changed (from %d replicas): the %d "
            "examples that epoch %d has not seen yet are batched anew",
            rules.replicas,
            len(self.steps.examples_from(0)),
            self.epoch,
        )
