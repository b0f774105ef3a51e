"""Without `--tpu`: fairseq's own modules, criterion, optimizer and update, fed by our loader."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from fairseq_tpu.config.job import uses_legacy_ddp
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.feeding.groups import Group, GroupMaker
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.patches import replaced
from fairseq_tpu.training import rawloss
from fairseq_tpu.training.base_trainer import BaseTrainer
from fairseq_tpu.training.replica_buffers import ReplicaBuffers

logger = logging.getLogger(__name__)


class ReferenceTrainer(BaseTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._our_loader = True
        self._pending: list[tuple[int, list[tuple[int, Any, Any]]]] = []
        """Per update, each batch's replica, loss and sample size."""
        ranks = self.data_parallel_world_size
        self._buffers = ReplicaBuffers(self.get_model(), self.get_criterion(), ranks, self.replicas)
        if self.options.parity:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def device_count(self) -> int:
        return self.data_parallel_world_size

    def group_maker(self, training: bool) -> GroupMaker:
        rank = self.data_parallel_rank
        return GroupMaker(self.data_parallel_world_size, range(rank, rank + 1), keep_samples=True)

    def get_train_iterator(
        self, epoch: int, combine: bool = True, load_dataset: bool = True, **options: Any
    ) -> Any:
        if load_dataset:
            self.load_train_data(epoch, combine)
        if self._our_loader:
            try:
                iterator = super().get_train_iterator(epoch, load_dataset=False)
                if self.data_parallel_world_size > 1:
                    self._keep_dummy_batch(iterator.survey)
                return iterator
            except UnsupportedError as error:
                if self.options.emulate_replicas or self.options.pack or self.options.input_shapes:
                    raise
                logger.warning("%s. This run uses fairseq's own loader.", error)
                self._our_loader = False
        self.epoch_iterator = Trainer.get_train_iterator(self, epoch, combine, False, **options)
        return self.epoch_iterator

    def _keep_dummy_batch(self, survey: Survey) -> None:
        """A rank without examples in a step still has to take part in it."""
        batch = Batch(survey.examples[:1], None)
        self.reset_dummy_batch(survey.source.collate(batch, survey.roomy_shape(batch), (0,)))

    def get_valid_iterator(self, subset: str, disable_iterator_cache: bool = False) -> Any:
        owner = BaseTrainer if self._our_loader else Trainer
        return owner.get_valid_iterator(self, subset, disable_iterator_cache)

    def _by_replica(self, groups: list[Any]) -> list[tuple[int, Any]]:
        if not self._our_loader:
            return [(self.data_parallel_rank, sample) for sample in groups]
        work = [pair for group in groups for pair in group.by_replica()]
        if self.data_parallel_world_size == 1:
            work = [pair for pair in work if pair[1] is not None]
        # fairseq discards a rank's statistics if its last batch is empty.
        return sorted(work, key=lambda pair: (pair[1] is not None, pair[0]))

    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Any:
        if "train_step" in vars(self.task):  # --amp repeats an update by calling us again.
            return super().train_step(samples, raise_oom)
        work = self._by_replica(samples)
        records: dict[int, tuple[int, Any, Any]] = {}
        before = self.get_num_updates()
        step = self._recording(self.task.train_step, [replica for replica, _ in work], records)
        with self.stopper.updating(), replaced(self.task, "train_step", step):
            output = super().train_step([sample for _, sample in work], raise_oom)
        if self.get_num_updates() > before and rawloss.is_due(self.options, before + 1):
            self._pending.append((before + 1, list(records.values())))
        return output

    def _for_stock_model(self, iterator: Any, sample: Any) -> Any:
        if not self._our_loader:
            return contextlib.nullcontext(sample)
        return iterator.survey.source.for_stock_model(sample)

    def _recording(
        self, train_step: Callable[..., Any], replicas: list[int], records: dict[int, Any]
    ) -> Callable[..., Any]:
        calls = 0

        def step(sample: Any, ignore_grad: bool = False, **kwargs: Any) -> Any:
            nonlocal calls
            place, calls = calls % len(replicas), calls + 1
            if place and replicas[place] != replicas[place - 1]:
                self._set_seed()  # Each GPU begins an update from the same seed.
            self.task.replica = replicas[place]  # For state that is no buffer.
            with (
                self._for_stock_model(self.train_iterator, sample) as plain,
                self._buffers.of(replicas[place]),
            ):
                loss, size, logged = train_step(sample=plain, ignore_grad=ignore_grad, **kwargs)
            if ignore_grad:
                return loss, 0, {key: value * 0 for key, value in logged.items()}
            detached = loss.detach() if torch.is_tensor(loss) else loss
            records[place] = replicas[place], detached, size
            return loss, size, logged

        return step

    def clip_grad_norm(self, clip_norm: float) -> Any:
        if uses_legacy_ddp(self.cfg) and self.replicas > self.data_parallel_world_size == 1:
            # As that backend would have, if the emulated replicas were processes.
            for weight in self.optimizer.params:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return super().clip_grad_norm(clip_norm)

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        self.stopper.stop_if_asked()
        if not isinstance(sample, Group):
            return super().valid_step(sample, raise_oom)
        valid_step, counts = self.task.valid_step, []
        if self.bleu is not None:
            valid_step = functools.partial(FairseqTask.valid_step, self.task)
            counts = self._all_bleu_counts()

        def step(sample: Any, *args: Any, **kwargs: Any) -> Any:
            with self._for_stock_model(self._valid_feed, sample) as plain:
                loss, size, logged = valid_step(plain, *args, **kwargs)
            while counts:
                logged |= {key: logged.get(key, 0) + n for key, n in counts.pop().items()}
            return loss, size, logged

        with replaced(self.task, "valid_step", step):
            for replica, batch in sample.by_replica():
                if batch is not None or self.data_parallel_world_size > 1:
                    with self._buffers.of(replica):
                        super().valid_step(batch, raise_oom)
        return None

    def _all_bleu_counts(self) -> list[dict[str, int]]:
        """Each rank's, for rank 0 to log: another may have only a dummy batch."""
        ranks, is_first = self.data_parallel_world_size, self._unscored is not None
        counts = [self.bleu_counts(self.data_parallel_rank, ranks)]
        if ranks > 1 and is_first:
            counts = distributed_utils.all_gather_list(counts[0], self.data_parallel_process_group)
        return counts * self.is_data_parallel_master

    def flush(self) -> None:
        if not self._pending:
            return
        sums = torch.zeros(len(self._pending), 2, self.replicas, dtype=torch.float64)
        for row, (_, records) in zip(sums, self._pending, strict=True):
            for replica, loss, size in records:
                row[:, replica] += torch.tensor([float(loss), float(size)], dtype=row.dtype)
        if self.data_parallel_world_size > 1:
            group = self.data_parallel_process_group
            sums = distributed_utils.all_reduce(sums.to(self.device), group)
        device = f"cuda:{torch.cuda.current_device()}" if self.cuda else "cpu"
        if self.is_data_parallel_master:
            for (losses, sizes), (update, _) in zip(sums.tolist(), self._pending, strict=True):
                rawloss.print_update(self.options, update, losses, sizes, device)
        self._pending.clear()
