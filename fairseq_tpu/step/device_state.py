"""The weights and optimizer state on the devices. The host's copies are for checkpoints."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.job import XlaSettings
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.optim.rules import Rule, Slots
from fairseq_tpu.optim.stock_state import read_state, write_state
from fairseq_tpu.step.stacks import Stacks, group_by_shape
from fairseq_tpu.xla.devices import Devices


class Weights:
    """What a forward pass reads."""

    def __init__(self, static: StaticModel, devices: Devices, sharded: bool = False) -> None:
        self.devices = devices
        self.host_trained: list[Tensor] = list(static.trained())
        self.host_fixed = static.fixed()
        shapes = [weight.shape for weight in self.host_trained]
        self.stacks = Stacks(shapes, group_by_shape(shapes), devices, sharded)
        self.trained = self.stacks.upload(self.host_trained)
        self.fixed = devices.upload(self.host_fixed)
        self.separate = static.separate

    def all(self) -> list[Tensor]:
        return self.trained + self.fixed + self.separate.tensors

    def whole_on_each_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In a trace: one replica's view of each trained and then each fixed tensor."""
        splits = self.stacks.splits + [None] * len(self.fixed)
        own = [
            self.devices.enter(tensor if split is None else self.devices.lay_out(tensor))
            for tensor, split in zip(tensors, splits, strict=True)
        ]
        count = len(self.trained)
        return [x.detach() for x in self.stacks.part(own[:count])] + own[count:]

    def copy_to_host(self) -> None:
        for weight, values in zip(
            self.host_trained, self.stacks.download(self.trained), strict=True
        ):
            weight.data = values
        self.separate.copy_to_host()


class OptimizerState:
    """Each slot is stacked as its weight is, and `steps` is in the stacks' order."""

    def __init__(self, weights: Weights, optimizer: Any, rule: Rule, settings: XlaSettings) -> None:
        self._weights, self._optimizer, self._rule = weights, optimizer, rule
        stored = [read_state(optimizer, rule, weight) for weight in weights.host_trained]
        self._names = [list(slots) for _, slots in stored]
        slots = [slot for _, own in stored for slot in own.values()]
        starts = list(itertools.accumulate(map(len, self._names), initial=0))
        groups = [
            [starts[index] + offset for index in group]
            for group in weights.stacks.groups
            for offset in range(len(self._names[group[0]]))
        ]
        shapes = [slot.shape for slot in slots]
        self.stacks = Stacks(shapes, groups, weights.devices, settings.shard_optimizer)
        self.slots = self.stacks.upload(slots)
        steps = [stored[index][0] for index in weights.stacks.order]
        (self.steps,) = weights.devices.upload([torch.tensor(steps, dtype=torch.int32)])

    def by_weight(self, slots: Sequence[Tensor]) -> list[Slots]:
        return _named(slots, self._names)

    def by_stack(self, slots: Sequence[Tensor]) -> list[Slots]:
        return _named(slots, [self._names[group[0]] for group in self._weights.stacks.groups])

    def copy_to_host(self) -> None:
        weights = self._weights
        (in_order,) = weights.devices.download([self.steps])
        steps = dict(zip(weights.stacks.order, in_order.tolist(), strict=True))
        slots = self.by_weight(self.stacks.download(self.slots))
        for index, weight in enumerate(weights.host_trained):
            write_state(self._optimizer, self._rule, weight, steps[index], slots[index])


def _named(slots: Sequence[Tensor], names: Sequence[list[str]]) -> list[Slots]:
    rest = iter(slots)
    return [{name: next(rest) for name in own} for own in names]
