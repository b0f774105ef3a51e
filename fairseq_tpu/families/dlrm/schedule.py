"""`--lr-scheduler dlrm`: a linear warm-up, then a quadratic decay."""

from dataclasses import dataclass
from typing import Any, List

from fairseq.dataclass import FairseqDataclass
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.model import described

_FLOOR = 1e-7


@dataclass
class DlrmScheduleConfig(FairseqDataclass):
    lr_num_warmup_steps: int = described(0, "updates over which the learning rate rises")
    lr_decay_start_step: int = described(0, "the update at which it begins to fall")
    lr_num_decay_steps: int = described(0, "updates over which it falls; 0 keeps it")
    lr: List[float] = II("optimization.lr")


def rate_at(step: int, peak: float, warmup: int, start: int, length: int) -> float:
    """`step` counts from 1. Outside the warm-up and the decay, DLRM keeps the last rate."""
    if step < warmup:
        return peak * step / warmup
    if length and step >= start:
        return max(_FLOOR, peak * (max(1, length - (step - start)) / length) ** 2)
    return peak * (warmup - 1) / warmup if length and warmup > 1 else peak


@register_lr_scheduler("dlrm", dataclass=DlrmScheduleConfig)
class DlrmSchedule(FairseqLRScheduler):
    def __init__(self, cfg: DlrmScheduleConfig, optimizer: Any) -> None:
        super().__init__(cfg, optimizer)
        if cfg.lr_num_decay_steps and cfg.lr_decay_start_step < cfg.lr_num_warmup_steps:
            raise UsageError("--lr-decay-start-step must be at least --lr-num-warmup-steps")

    def step_update(self, num_updates: int) -> float:
        cfg = self.cfg
        steps = (cfg.lr_num_warmup_steps, cfg.lr_decay_start_step, cfg.lr_num_decay_steps)
        self.optimizer.set_lr(rate_at(num_updates + 1, cfg.lr[0], *steps))
        return self.optimizer.get_lr()
