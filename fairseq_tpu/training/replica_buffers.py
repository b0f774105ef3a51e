"""Under `--emulate-replicas`, each replica keeps what its own forward passes make of a buffer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.patches import replaced


class ReplicaBuffers:
    def __init__(self, model: Any, criterion: Any, ranks: int, replicas: int) -> None:
        self._owners, self._criterion = torch.nn.ModuleList([model, criterion]), criterion
        self._ranks, self._emulated = ranks, replicas > ranks
        self._own: dict[int, dict[str, Tensor]] = {}
        """By replica, the buffers that its forward passes have changed."""
        self._initial: dict[str, Tensor] = {}

    def _set(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._owners.get_buffer(name).data = value

    @contextlib.contextmanager
    def of(self, replica: int) -> Iterator[None]:
        """The model itself keeps those of this process's first replica."""
        stock, first = self._criterion.forward, replica < self._ranks

        def forward(*args: Any, **kwargs: Any) -> Any:
            before = {name: buffer.data for name, buffer in self._owners.named_buffers()}
            start = before if first else before | self._initial | self._own.get(replica, {})
            self._set({name: value.clone() for name, value in start.items()})
            result = stock(*args, **kwargs)
            after = {name: x.data for name, x in self._owners.named_buffers() if name in start}
            changed = {name: x for name, x in after.items() if not x.equal(start[name])}
            if first:
                self._initial = {name: before[name] for name in changed} | self._initial
            else:
                self._own.setdefault(replica, {}).update(changed)
                self._set(before)
            return result

        with replaced(self._criterion, "forward", forward if self._emulated else stock):
            yield
