"""The weights and optimizer state on the devices. The host's copies are for checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.optim.stock_state import read_state, write_state
from fairseq_tpu.training.job import XlaSettings
from fairseq_tpu.training.tables import Tables
from fairseq_tpu.xla.devices import Devices, Split


def even_split(shape: Sequence[int], parts: int) -> Split:
    """The first axis that divides evenly, or None to keep the tensor whole."""
    return next((axis for axis, size in enumerate(shape) if size % parts == 0 and parts > 1), None)


class Weights:
    """What a forward pass reads."""

    def __init__(self, static: StaticModel, devices: Devices, sharded: bool = False) -> None:
        self.devices = devices
        self.host_trained: list[Tensor] = list(static.trained())
        self.host_fixed = static.fixed()
        self.splits = [
            even_split(w.shape, devices.count) if sharded else None for w in self.host_trained
        ]
        self.trained = devices.upload(self.host_trained, self.splits)
        self.fixed = devices.upload(self.host_fixed)
        self.tables = Tables(static.tables, devices)

    def all(self) -> list[Tensor]:
        return self.trained + self.fixed + self.tables.tensors

    def whole_on_each_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In a trace: one replica's view of the trained and then the fixed tensors."""
        splits = self.splits + [None] * len(self.fixed)
        return [
            self.devices.enter(tensor if split is None else self.devices.lay_out(tensor))
            for tensor, split in zip(tensors, splits, strict=True)
        ]

    def copy_to_host(self) -> None:
        for weight, values in zip(
            self.host_trained, read(self.devices, self.trained, self.splits), strict=True
        ):
            weight.data = values
        self.tables.copy_to_host()


def read(devices: Devices, tensors: Sequence[Tensor], splits: Sequence[Split]) -> list[Tensor]:
    if devices.hosts > 1 or all(split is None for split in splits):
        return devices.download(tensors)
    return [devices.download_split(tensor) for tensor in tensors]


class OptimizerState:
    def __init__(self, weights: Weights, optimizer: Any, rule: Rule, settings: XlaSettings) -> None:
        self._weights, self._optimizer, self._rule = weights, optimizer, rule
        devices = weights.devices
        self.names: list[list[str]] = []
        """Each weight's slots, which follow one another in `slots`."""
        self.slots: list[Tensor] = []
        self.splits: list[Split] = []
        steps = []
        for weight in weights.host_trained:
            step, slots = read_state(optimizer, rule, weight)
            parts = devices.count if settings.shard_optimizer else 1
            splits = [even_split(slot.shape, parts) for slot in slots.values()]
            steps.append(step)
            self.names.append(list(slots))
            self.splits += splits
            self.slots += devices.upload(list(slots.values()), splits)
        (self.steps,) = devices.upload([torch.tensor(steps, dtype=torch.int32)])

    def by_weight(self, slots: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        rest = iter(slots)
        return [{name: next(rest) for name in names} for names in self.names]

    def copy_to_host(self) -> None:
        devices = self._weights.devices
        steps = devices.download([self.steps])[0].tolist()
        slots = self.by_weight(read(devices, self.slots, self.splits))
        for weight, step, own in zip(self._weights.host_trained, steps, slots, strict=True):
            write_state(self._optimizer, self._rule, weight, step, own)
