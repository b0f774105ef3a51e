"""How an array lies on the devices. The mesh is groups x devices per group; mostly a group is 1."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.sharding import PartitionSpec

ACROSS_GROUPS, WITHIN_GROUP = AXES = "across", "within"

Split: TypeAlias = int | tuple[Any, ...] | PartitionSpec | None
"""Whole on each device (None), one axis cut over all of them (its number), or for each axis which
of `AXES` cuts it."""


def spec_of(split: Split) -> PartitionSpec:
    axes = [*[None] * split, AXES] if isinstance(split, int) else list(split or ())
    while axes and axes[-1] is None:
        axes.pop()
    return PartitionSpec(*axes)


@dataclass(frozen=True)
class Placed:
    """A tensor that is to lie otherwise than those beside it."""

    tensor: Any
    split: Split
