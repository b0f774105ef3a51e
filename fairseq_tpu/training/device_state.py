"""The weights and optimizer state on the devices. The host's copies are for checkpoints."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.optim.stock_state import read_state, write_state
from fairseq_tpu.training.job import XlaSettings
from fairseq_tpu.training.tables import Tables
from fairseq_tpu.xla.devices import Devices

_MOST_STACKED = 2**18
"""1 MiB in fp32."""


class Stacks:
    """How a list of tensors lies on the devices: small ones of one shape are stacked.

    Running a graph costs the host by the tensor. Large ones stay apart, since the gradients of a
    stack must all exist before any is added up.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], devices: Devices, sharded: bool) -> None:
        self._devices, self.count = devices, len(shapes)
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, shape in enumerate(shapes):
            groups[tuple(shape) if math.prod(shape) <= _MOST_STACKED else index].append(index)
        self._groups = list(groups.values())
        self.shapes: list[tuple[int, ...]] = []
        self.splits: list[int | None] = []
        """The first axis of each that divides evenly among the devices, if it is sharded."""
        for group in self._groups:
            own, stacked = shapes[group[0]], len(group) > 1
            self.shapes.append((len(group), *own) if stacked else tuple(own))
            even = (axis + stacked for axis, size in enumerate(own) if size % devices.count == 0)
            self.splits.append(next(even, None) if sharded and devices.count > 1 else None)

    def join(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        """A missing tensor counts as zeros, and a stack of nothing but those is missing."""
        joined = []
        for group in self._groups:
            members = [tensors[index] for index in group]
            some = next((member for member in members if member is not None), None)
            if some is not None and len(group) > 1:
                some = torch.stack([torch.zeros_like(some) if x is None else x for x in members])
            joined.append(some)
        return joined

    def part(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        tensors: dict[int, Tensor] = {}
        for group, stack in zip(self._groups, stacks, strict=True):
            tensors.update(zip(group, stack.unbind() if len(group) > 1 else [stack], strict=True))
        return [tensors[index] for index in range(self.count)]

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._devices.upload(self.join([x.detach() for x in tensors]), self.splits)

    def download(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        devices = self._devices
        if devices.hosts > 1 or all(split is None for split in self.splits):
            whole = devices.download(stacks)
        else:
            whole = [devices.download_split(stack) for stack in stacks]
        return [x.clone() if x._is_view() else x for x in self.part(whole)]


class Weights:
    """What a forward pass reads."""

    def __init__(self, static: StaticModel, devices: Devices, sharded: bool = False) -> None:
        self.devices = devices
        self.host_trained: list[Tensor] = list(static.trained())
        self.host_fixed = static.fixed()
        self.stacks = Stacks([weight.shape for weight in self.host_trained], devices, sharded)
        self.trained = self.stacks.upload(self.host_trained)
        self.fixed = devices.upload(self.host_fixed)
        self.tables = Tables(static.tables, devices)

    def all(self) -> list[Tensor]:
        return self.trained + self.fixed + self.tables.tensors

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
        self.tables.copy_to_host()


class OptimizerState:
    def __init__(self, weights: Weights, optimizer: Any, rule: Rule, settings: XlaSettings) -> None:
        self._weights, self._optimizer, self._rule = weights, optimizer, rule
        stored = [read_state(optimizer, rule, weight) for weight in weights.host_trained]
        self._names = [list(slots) for _, slots in stored]
        slots = [slot for _, own in stored for slot in own.values()]
        self.stacks = Stacks(
            [slot.shape for slot in slots], weights.devices, settings.shard_optimizer
        )
        self.slots = self.stacks.upload(slots)
        (self.steps,) = weights.devices.upload(
            [torch.tensor([n for n, _ in stored], dtype=torch.int32)]
        )

    def by_weight(self, slots: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        rest = iter(slots)
        return [{name: next(rest) for name in names} for names in self._names]

    def copy_to_host(self) -> None:
        steps = self._weights.devices.download([self.steps])[0].tolist()
        slots = self.by_weight(self.stacks.download(self.slots))
        for weight, step, own in zip(self._weights.host_trained, steps, slots, strict=True):
            write_state(self._optimizer, self._rule, weight, step, own)
