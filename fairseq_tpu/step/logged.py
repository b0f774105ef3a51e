"""Carry a criterion's own logging output from each device to the host, batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fairseq_tpu.modules.numbers import is_number
from fairseq_tpu.xla.devices import Devices, on_devices


@dataclass(frozen=True)
class _Slot:
    dtype: torch.dtype
    is_number: bool
    is_scalar: bool


@dataclass(frozen=True)
class Template:
    """A logging output without its tensors. Its scalars travel as one vector."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def pack(cls, logged: Any, real: Tensor, devices: Devices) -> tuple["Template", list[Tensor]]:
        """In a trace."""
        leaves, structure = pytree.tree_flatten(logged)
        scalars = [real.float()]
        others: list[Tensor] = []
        for place, leaf in enumerate(leaves):
            if on_devices(leaf):
                dtype = torch.float32 if leaf.is_floating_point() else leaf.dtype
                leaves[place] = _Slot(dtype, is_number(leaf), leaf.dim() == 0)
                (others if leaf.dim() else scalars).append(
                    leaf.to(dtype if leaf.dim() else torch.float32)
                )
        tensors = [devices.lay_out(devices.leave(x[None])) for x in (torch.stack(scalars), *others)]
        return cls(leaves, structure), tensors

    def unpack(self, tensors: Sequence[Tensor]) -> list[Any]:
        """For each device, its logging output, or None if it had a stand-in batch."""
        outputs = []
        for vector, *others in zip(*tensors, strict=True):
            real, *scalars = vector
            rests = {True: iter(scalars), False: iter(others)}
            leaves = [_value(leaf, rests) for leaf in self.leaves]
            outputs.append(pytree.tree_unflatten(leaves, self.structure) if real else None)
        return outputs


def _value(leaf: Any, rests: dict[bool, Iterator[Tensor]]) -> Any:
    if not isinstance(leaf, _Slot):
        return leaf
    tensor = next(rests[leaf.is_scalar]).to(leaf.dtype)
    return tensor.item() if leaf.is_number else tensor
