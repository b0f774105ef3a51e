"""Carry a criterion's own logging output from each device to the host, batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fairseq_tpu.operations.numbers import is_number
from fairseq_tpu.xla.tracing import is_traced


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
    def pack(cls, logged: Any, real: Tensor) -> "Logged":
        """In one device's trace. The tensors get a first axis, along which devices are joined."""
        leaves, structure = pytree.tree_flatten(logged)
        scalars = [real.float()]
        others: list[Tensor] = []
        for place, leaf in enumerate(leaves):
            if is_traced(leaf):
                dtype = torch.float32 if leaf.is_floating_point() else leaf.dtype
                leaves[place] = _Slot(dtype, is_number(leaf), leaf.dim() == 0)
                (others if leaf.dim() else scalars).append(
                    leaf.to(dtype if leaf.dim() else torch.float32)
                )
        return Logged(cls(leaves, structure), [x[None] for x in (torch.stack(scalars), *others)])

    def unpack(self, tensors: Sequence[Tensor]) -> list[Any]:
        """For each device, its logging output, or None if it had a stand-in batch."""
        outputs = []
        for vector, *others in zip(*tensors, strict=True):
            real, *scalars = vector
            rests = {True: iter(scalars), False: iter(others)}
            leaves = [_value(leaf, rests) for leaf in self.leaves]
            outputs.append(pytree.tree_unflatten(leaves, self.structure) if real else None)
        return outputs


class Logged(NamedTuple):
    """A micro-step's logging outputs, packed."""

    template: Template
    arrays: list[Any]

    def unpack(self) -> list[Any]:
        """Once the arrays are on the host."""
        return self.template.unpack(self.arrays)


def _value(leaf: Any, rests: dict[bool, Iterator[Tensor]]) -> Any:
    if not isinstance(leaf, _Slot):
        return leaf
    tensor = next(rests[leaf.is_scalar]).to(leaf.dtype)
    return tensor.item() if leaf.is_number else tensor
