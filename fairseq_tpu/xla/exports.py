"""Lower graphs for a TPU without one, and without data, to be compiled in another process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fairseq_tpu.xla.composition import Composition
from fairseq_tpu.xla.devices import Array, Devices, Run
from fairseq_tpu.xla.runtime import configure
from fairseq_tpu.xla.splits import AXES, Split


@dataclass
class Exported:
    name: str
    content: bytes
    options: dict[str, int]
    """For `compile_exported`."""


class ExportingDevices(Devices):
    """Their arrays are only shapes, and a graph that runs is noted in `exported`."""

    def __init__(self, count: int, platform: str) -> None:
        configure(count)
        super().__init__()
        self._platform = platform
        self.exported: list[Exported] = []

    def _array(self, shape: Sequence[int], dtype: Any, split: Split, part: Any) -> Any:
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=self._sharding(split))

    def load(self, composition: Composition) -> Run:
        jitted, types = composition.jitted(self.mesh), composition.argument_types(self.mesh)
        exported = jax.export.export(jitted, platforms=[self._platform])(*types)
        options = {"donated": composition.donated, "group_size": self.group_size}
        entry = Exported(composition.name, bytes(exported.serialize()), options)

        def run(arguments: list[Any], seed: int) -> list[Array]:
            self.exported.append(entry)
            outputs = zip(exported.out_avals, composition.outputs, strict=True)
            return [self._array(x.shape, x.dtype, spec, None) for x, (_, spec) in outputs]

        return run


@jax.enable_x64(True)
def compile_exported(content: bytes, devices: Sequence[Any], donated: int, group_size: int) -> Any:
    exported = jax.export.deserialize(bytearray(content))
    mesh = Mesh(np.array(devices).reshape(-1, group_size), AXES)
    types = [
        jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)
        for kind, sharding in zip(exported.in_avals, exported.in_shardings_jax(mesh), strict=True)
    ]
    outputs = list(exported.out_shardings_jax(mesh))
    options = {"donate_argnums": tuple(range(donated)), "keep_unused": True}
    jitted = jax.jit(exported.call, out_shardings=outputs, **options)
    return jitted.lower(*types).compile()


def devices_of_slice(name: str, options: dict[str, Any]) -> Sequence[Any]:
    """libtpu's stand-ins for the chips of a slice, for which it can compile."""
    from jax.experimental import topologies

    return topologies.get_topology_desc(name, "tpu", **options).devices
