"""A graph as JAX runs it: traced modules, and the moves between them.

Its arrays have numbers. A module runs either on each device's part of them, under `shard_map`, or
on the whole arrays, which XLA then shares out.
"""

import functools
import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor

from fairseq_tpu.xla.modules import Module, Type, type_of

Values = dict[int, jax.Array]
Part = tuple[int, PartitionSpec]
"""An array's number, and how it is cut among the devices."""


@dataclass(frozen=True)
class Move:
    source: int
    result: Part

    def run(self, values: Values, mesh: Mesh) -> None:
        number, spec = self.result
        sharding = NamedSharding(mesh, spec)
        values[number] = jax.lax.with_sharding_constraint(values[self.source], sharding)


@dataclass(frozen=True)
class OnWholeArrays:
    module: Module
    operands: tuple[int, ...]
    results: tuple[int, ...]

    def run(self, values: Values, mesh: Mesh) -> None:
        found = self.module(*(values[number] for number in self.operands))
        values.update(zip(self.results, found, strict=True))


@dataclass(frozen=True)
class OnEachDevice:
    branches: tuple[tuple[Module, tuple[Part, ...]], ...]
    choice: Part | None
    """With several branches, each device's entry of this array says which one it takes."""
    results: tuple[Part, ...]

    def run(self, values: Values, mesh: Mesh) -> None:
        wanted = [part for _, operands in self.branches for part in operands]
        parts = list(dict.fromkeys(wanted + ([self.choice] if self.choice else [])))

        def on_one_device(*arrays: jax.Array) -> list[jax.Array]:
            held = dict(zip(parts, arrays, strict=True))
            calls = [
                functools.partial(module, *(held[part] for part in operands))
                for module, operands in self.branches
            ]
            return jax.lax.switch(held[self.choice][0], calls) if self.choice else calls[0]()

        # Unchecked, since a replica's buffers are called whole although they may differ.
        found = jax.shard_map(
            on_one_device,
            mesh=mesh,
            in_specs=tuple(spec for _, spec in parts),
            out_specs=[spec for _, spec in self.results],
            check_vma=False,
        )(*(values[number] for number, _ in parts))
        values.update(zip((number for number, _ in self.results), found, strict=True))


@dataclass
class Composition:
    name: str
    arguments: list[tuple[Type, PartitionSpec]] = field(default_factory=list)
    """They are the first arrays."""
    donated: int = 0
    """So many of the first outputs overwrite the first arguments."""
    constants: dict[int, Tensor] = field(default_factory=dict)
    """Python numbers and host tensors that the trace picked up. They enter as arguments, so that
    another value needs no compile, and no compiled graph can hold a stale one."""
    seeds: dict[int, int] = field(default_factory=dict)
    """For each array that is a seed, its stream."""
    steps: list[Move | OnWholeArrays | OnEachDevice] = field(default_factory=list)
    outputs: list[Part] = field(default_factory=list)

    @functools.cached_property
    def key(self) -> str:
        """The same for compositions that one compiled graph can run."""
        constants = {number: type_of(x) for number, x in self.constants.items()}
        parts = (self.arguments, self.donated, constants, self.seeds, self.steps, self.outputs)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @functools.cached_property
    def _bundles(self) -> list[list[int]]:
        """Running a graph costs the host by the argument, so the scalars of a type are one."""
        bundles: dict[Any, list[int]] = defaultdict(list)
        for number, constant in self.constants.items():
            bundles[number if constant.dim() else constant.dtype].append(number)
        return list(bundles.values())

    def bundled_constants(self) -> list[Tensor]:
        return [torch.stack([self.constants[n] for n in bundle]) for bundle in self._bundles]

    def difference(self, other: "Composition") -> str | None:
        if self.key != other.key:
            return "its operations are not the same"
        for old, new in zip(self.constants.values(), other.constants.values(), strict=True):
            if not torch.allclose(old, new, rtol=0, atol=0, equal_nan=True):
                if old.numel() > 1:
                    return f"a captured tensor of shape {list(old.shape)} has other values"
                return f"the captured value {old.item():.8g} is now {new.item():.8g}"
        return None

    def argument_types(self, mesh: Mesh) -> list[jax.ShapeDtypeStruct]:
        """The arguments, the bundles of constants, and the seed."""
        types = [*map(type_of, self.bundled_constants()), type_of(torch.tensor(0))]
        return [
            jax.ShapeDtypeStruct(*kind, sharding=NamedSharding(mesh, spec))
            for kind, spec in (*self.arguments, *((kind, PartitionSpec()) for kind in types))
        ]

    def jitted(self, mesh: Mesh) -> Any:
        def run(*arrays: jax.Array) -> list[jax.Array]:
            values = dict(enumerate(arrays[: len(self.arguments)]))
            *bundles, seed = arrays[len(self.arguments) :]
            for numbers, bundle in zip(self._bundles, bundles, strict=True):
                values.update(zip(numbers, jax.numpy.unstack(bundle), strict=True))
            values.update({number: seed + stream for number, stream in self.seeds.items()})
            for step in self.steps:
                step.run(values, mesh)
            return [values[number] for number, _ in self.outputs]

        run.__name__ = re.sub(r"\W+", "_", self.name)  # As a profile will show it.
        return jax.jit(
            run,
            in_shardings=tuple(kind.sharding for kind in self.argument_types(mesh)),
            out_shardings=[NamedSharding(mesh, spec) for _, spec in self.outputs],
            donate_argnums=tuple(range(self.donated)),
            keep_unused=True,  # Or an argument that is only overwritten would not be reused.
        )
