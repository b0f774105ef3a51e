"""How a list of tensors lies on the devices: small ones of one shape are stacked.

Running a graph costs the host by the tensor. Large ones stay apart: the gradients of a stack must
all exist before any is added up, which costs the device memory and one more pass over them.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.downloads import SplitDownloads

_MOST_STACKED = 2**14
"""64 KiB in fp32."""


def group_by_shape(
    shapes: Sequence[Sequence[int]], kinds: Sequence[Hashable] = ()
) -> list[list[int]]:
    """The indices in each stack. Tensors of different `kinds` share none."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        kind = kinds[index] if kinds else 0
        groups[(kind, *shape) if math.prod(shape) <= _MOST_STACKED else index].append(index)
    return list(groups.values())


def _entries(start: int, shape: tuple[int, ...], stacked: bool, values: Tensor) -> Tensor:
    if not stacked:
        return values[start]
    return values[start : start + shape[0]].reshape(-1, *[1] * (len(shape) - 1))


class Stacks:
    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        groups: list[list[int]],
        devices: Devices,
        sharded: bool,
    ) -> None:
        self._devices, self.count, self.groups = devices, len(shapes), groups
        self._downloads = SplitDownloads(devices)
        self.order = [index for group in groups for index in group]
        """The tensors' indices, stack by stack."""
        self.shapes: list[tuple[int, ...]] = []
        self.splits: list[int | None] = []
        """The first axis of each that divides evenly among the devices, if it is sharded."""
        for group in groups:
            shape, stacked = shapes[group[0]], len(group) > 1
            self.shapes.append((len(group), *shape) if stacked else tuple(shape))
            even = (axis + stacked for axis, size in enumerate(shape) if size % devices.count == 0)
            self.splits.append(next(even, None) if sharded and devices.count > 1 else None)

    def join(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        """A missing tensor counts as zeros, and a stack of nothing but those is missing."""
        joined = []
        for group in self.groups:
            members = [tensors[index] for index in group]
            some = next((member for member in members if member is not None), None)
            if some is not None and len(group) > 1:
                some = torch.stack([torch.zeros_like(some) if x is None else x for x in members])
            joined.append(some)
        return joined

    def part(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        tensors: dict[int, Tensor] = {}
        for group, stack in zip(self.groups, stacks, strict=True):
            tensors.update(zip(group, stack.unbind() if len(group) > 1 else [stack], strict=True))
        return [tensors[index] for index in range(self.count)]

    def pickers(self, whole: bool) -> list[Callable[[Tensor], Tensor]]:
        """For each whole stack, or else each tensor: what takes its entries from a vector in
        `order`, shaped to broadcast against it."""
        if not whole:
            places = sorted(range(self.count), key=self.order.__getitem__)
            return [functools.partial(_entries, place, (), False) for place in places]
        starts = itertools.accumulate(map(len, self.groups), initial=0)
        return [
            functools.partial(_entries, start, shape, len(group) > 1)
            for start, shape, group in zip(starts, self.shapes, self.groups, strict=False)
        ]

    def upload(self, tensors: Sequence[Tensor]) -> list[Array]:
        return self._devices.upload(self.join([x.detach() for x in tensors]), self.splits)

    def download(self, stacks: Sequence[Array]) -> list[Tensor]:
        whole = list(map(self._downloads, stacks))
        return [x.clone() if x._is_view() else x for x in self.part(whole)]
