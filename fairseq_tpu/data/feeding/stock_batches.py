"""Ask the task's own batch iterator which examples each GPU would get at each step."""

import copy
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import FairseqTask, fairseq_task

from fairseq_tpu.config.job import lookup
from fairseq_tpu.data.batching.steps import StockSteps
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.patches import replaced


@dataclass(frozen=True)
class Batching:
    """The flags that decide fairseq's batches, and their order."""

    max_tokens: int | None
    batch_size: int | None
    row_multiple: int
    replicas: int
    seed: int
    training: bool = False
    shuffle: bool = False
    grouped_shuffling: bool = False
    fix_batches_to_gpus: bool = False
    skip_remainder_batch: bool = False

    @classmethod
    def for_validation(cls, cfg: Any, replicas: int) -> "Batching":
        data = cfg.dataset
        sizes = data.max_tokens_valid, data.batch_size_valid, data.required_batch_size_multiple
        return cls(*sizes, replicas, cfg.common.seed)

    @classmethod
    def for_training(cls, cfg: Any, replicas: int, epoch: int) -> "Batching":
        """`epoch` is the one in which fairseq would have made its iterator. An old checkpoint's
        config may lack the later flags."""
        data = cfg.dataset
        return cls(
            *(data.max_tokens, data.batch_size, data.required_batch_size_multiple, replicas),
            cfg.common.seed + epoch * bool(lookup(data, "update_ordered_indices_seed")),
            True,
            epoch > data.curriculum,
            bool(lookup(data, "grouped_shuffling")),
            bool(lookup(cfg, "distributed_training.fix_batches_to_gpus")),
            bool(lookup(cfg, "optimization.skip_remainder_batch")),
        )

    def as_plain_data(self) -> dict[str, Any]:
        return asdict(self)

    def cuts_like(self, other: "Batching") -> bool:
        """Whether a batch of either is within the limits of both."""
        sizes = ("max_tokens", "batch_size", "row_multiple")
        return all(getattr(self, name) == getattr(other, name) for name in sizes)


def keeps_iterator(cfg: Any, task: Any, survey: Survey) -> bool:
    """Whether fairseq makes the training batches once, and only shuffles them for each epoch."""
    return (
        type(task).get_batch_iterator is FairseqTask.get_batch_iterator
        and task.can_reuse_epoch_itr(survey.source.dataset)
        and not (cfg.dataset.update_epoch_batch_itr or task.has_sharded_data(survey.name))
    )


def _iterator(
    task: Any, survey: Survey, batching: Batching, epoch: int, cached: bool, rank: int = 0
) -> Any:
    dataset, longest = survey.source.dataset, batching.max_tokens if batching.training else None
    # The survey has already said which examples are too long.
    with replaced(fairseq_task.logger, "warning", lambda *unused: None):
        iterator = task.get_batch_iterator(
            dataset=dataset,
            max_tokens=batching.max_tokens,
            max_sentences=batching.batch_size,
            max_positions=utils.resolve_max_positions(survey.model_positions, longest),
            ignore_invalid_inputs=True,
            required_batch_size_multiple=batching.row_multiple,
            seed=batching.seed,
            num_shards=batching.replicas,
            shard_id=rank,
            epoch=epoch,
            disable_iterator_cache=not cached,
            skip_remainder_batch=batching.skip_remainder_batch,
            grouped_shuffling=batching.grouped_shuffling,
        )
        getattr(iterator, "frozen_batches", None)  # A task may leave the batching until now.
    return copy.copy(iterator)


def _in_order(iterator: Any, batching: Batching, epoch: int, shuffle: bool) -> list[Any]:
    """Each rank's first batch, then each rank's second, and so on."""

    def of_rank(rank: int) -> list[Any]:
        iterator.shard_id = rank
        return iterator.ordered_batches(epoch, batching.fix_batches_to_gpus, shuffle)

    iterator.dataset = _Numbers()
    if not (iterator.grouped_shuffling or batching.fix_batches_to_gpus):
        iterator.num_shards = 1  # The ranks only take turns on one list.
    steps = zip(*map(of_rank, range(iterator.num_shards)), strict=True)
    return list(itertools.chain.from_iterable(steps))


class _Numbers:
    """A data set whose examples are their own numbers."""

    def __getitem__(self, index: int) -> int:
        return index

    def prefetch(self, examples: Any) -> None:
        """The source has fetched them all, and a rank would drop those of the others."""


def _by_iterating(iterator: Any, batching: Batching) -> list[Any]:
    """One rank's batches, from an iterator of a class that we do not know."""
    vars(iterator).update(dataset=_Numbers(), collate_fn=list, num_workers=0, buffer_size=0)
    with torch.random.fork_rng(devices=[]):
        return list(iterator.next_epoch_itr(batching.shuffle, batching.fix_batches_to_gpus))


def stock_steps(
    task: Any, survey: Survey, batching: Batching, epoch: int, cached: bool = False
) -> StockSteps:
    """`cached` lets the task keep its iterator, which then ignores any other flags."""
    iterator = _iterator(task, survey, batching, epoch, cached)
    if type(iterator) is not EpochBatchIterator:
        each = (
            _iterator(task, survey, batching, epoch, False, n) for n in range(batching.replicas)
        )
        ranks = itertools.zip_longest(*(_by_iterating(x, batching) for x in each), fillvalue=[])
        return StockSteps(list(itertools.chain.from_iterable(ranks)), batching.replicas)
    shuffle = batching.shuffle and survey.source.shuffled and not iterator.disable_shuffling
    batches = _in_order(iterator, batching, epoch, shuffle)
    if len(survey.unusable):
        batches = [np.asarray(x)[~np.isin(x, survey.unusable)] for x in batches]
        batches = [batch for batch in batches if len(batch)]
    steps = StockSteps(batches, batching.replicas)
    if iterator.skip_remainder_batch:
        steps = replace(steps, in_order=batches[: (len(steps) - 1) * batching.replicas])
    return steps


def batched_anew(
    task: Any, survey: Survey, batching: Batching, epoch: int, examples: np.ndarray
) -> StockSteps:
    """Some of an epoch's examples, batched as if the data set had no others."""
    iterator = _iterator(task, survey, batching, epoch, cached=False)
    in_order = np.concatenate(iterator.frozen_batches)
    iterator._frozen_batches = survey.source.dataset.batch_by_size(
        in_order[np.isin(in_order, examples)],
        max_tokens=batching.max_tokens,
        max_sentences=batching.batch_size,
        required_batch_size_multiple=batching.row_multiple,
    )
    iterator.grouped_shuffling = False  # It would drop the last few.
    shuffle = batching.shuffle and survey.source.shuffled
    return StockSteps(_in_order(iterator, batching, epoch, shuffle), batching.replicas)
