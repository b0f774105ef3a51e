"""The devices of all hosts: moving arrays to and from them, and running graphs on them."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding
from torch import Tensor

from fairseq_tpu.machine.chips import generation_of
from fairseq_tpu.xla.compile_cache import CompileCache
from fairseq_tpu.xla.composition import Composition
from fairseq_tpu.xla.diagnostics import METRICS
from fairseq_tpu.xla.hosts import Hosts
from fairseq_tpu.xla.modules import numpy_dtype
from fairseq_tpu.xla.splits import AXES, Split, spec_of

logger = logging.getLogger(__name__)

Array: TypeAlias = jax.Array
Run = Callable[[list[Any], int], list[Array]]
"""A compiled graph, which takes its arguments and a seed."""


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype.name)


def _as_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # NumPy does not know it.
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype(tensor.dtype))
    return tensor.detach().numpy()


def _as_tensor(array: Any) -> Tensor:
    values = np.array(array)  # A copy: on the CPU, a view would keep the array from being donated.
    if torch_dtype(values.dtype) == torch.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


class Devices:
    def __init__(self, cache: CompileCache | None = None, pod: Hosts | None = None) -> None:
        self.pod = pod or Hosts()
        self._all = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        self.count, self.host, self.hosts = len(self._all), jax.process_index(), jax.process_count()
        self.generation = generation_of(self._all[0].device_kind)
        self.expected_graphs = 0
        """How many the start of the job is known to need, for its progress."""
        self._cache = cache
        self._compiled: dict[str, Any] = {}
        self._latest: list[Array] = []
        self.form_groups(1)

    def form_groups(self, size: int) -> None:
        """Before anything lies on the devices."""
        self.group_size = size
        self.mesh = Mesh(np.array(self._all).reshape(-1, size), AXES)
        self._sharding = functools.cache(lambda split: NamedSharding(self.mesh, spec_of(split)))

    def _array(self, shape: Sequence[int], dtype: Any, split: Split, part: Any) -> Array:
        """`part` gives the values at an index, for each of this host's devices."""
        return jax.make_array_from_callback(tuple(shape), self._sharding(split), part, dtype)

    def upload(
        self, tensors: Sequence[Tensor], splits: Sequence[Split] | None = None
    ) -> list[Array]:
        """Copy whole tensors, which every host has, to the devices. This compiles nothing."""

        def copied(tensor: Tensor, split: Split) -> Array:
            # On the CPU, an array would otherwise share the tensor's memory.
            values = functools.cache(lambda: _as_numpy(tensor).copy())
            dtype = numpy_dtype(tensor.dtype)
            return self._array(tensor.shape, dtype, split, lambda index: values()[index])

        with METRICS.timing("TransferToDeviceTime"):
            return list(map(copied, tensors, splits or [None] * len(tensors)))

    def upload_rows(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Of nested tensors, give each device of this host one entry of the first axis."""

        def spread(rows: np.ndarray) -> Array:
            def row(index: tuple[slice, ...]) -> np.ndarray:
                return rows[None, (index[0].start or 0) % len(rows)]

            return self._array((self.count, *rows.shape[1:]), rows.dtype, 0, row)

        with METRICS.timing("TransferToDeviceTime"):
            return jax.tree.map(lambda tensor: spread(_as_numpy(tensor)), tensors)

    def require_same(self, what: str, tensors: Iterable[Tensor]) -> None:
        """Each host uploads only its own devices' part of what all are taken to have."""
        self.pod.require_same(what, map(_as_numpy, tensors))

    def zeros(self, shape: Sequence[int], split: Split) -> Array:
        part = self._sharding(split).shard_shape(tuple(shape))
        return self._array(shape, np.float32, split, lambda index: np.zeros(part, np.float32))

    def download(self, arrays: Any) -> Any:
        """Of nested arrays, each of which this host holds whole. Tensors stay as they are."""
        with METRICS.timing("TransferFromDeviceTime"):
            return jax.tree.map(lambda x: _as_tensor(x) if isinstance(x, jax.Array) else x, arrays)

    def download_rows(self, array: Array) -> Tensor:
        """The entries of the first axis that this host's devices hold."""
        pieces = sorted(array.addressable_shards, key=lambda piece: piece.index[0].start or 0)
        return torch.cat(self.download([piece.data for piece in pieces]))

    def wait(self) -> None:
        jax.block_until_ready([array for array in self._latest if not array.is_deleted()])

    def load(self, composition: Composition) -> Run:
        """Compile it, unless this process or the cache has its graph."""
        if composition.key not in self._compiled:
            with METRICS.timing("GraphTime"):
                self._compiled[composition.key] = self._compile(composition)
            self.pod.gather(None)  # A collective would not wait long for a host that compiles.
        compiled = self._compiled[composition.key]
        constants = self.upload(composition.bundled_constants())

        def run(arguments: list[Any], seed: int) -> list[Array]:
            with METRICS.timing("ExecuteTime"):
                given = (_as_numpy(x).copy() if isinstance(x, Tensor) else x for x in arguments)
                self._latest = compiled(*given, *constants, np.int64(seed))
            return self._latest

        return run

    def _compile(self, composition: Composition) -> Any:
        lowered = composition.jitted(self.mesh).lower(*composition.argument_types(self.mesh))
        entry = self._cache.entry_for(lowered, self._all) if self._cache else None
        if entry and (compiled := entry.load()) is not None:
            return compiled
        number = METRICS.counts["GraphTime"] + 1
        planned = f" of {self.expected_graphs}" * (number <= self.expected_graphs)
        logger.info("graph %d%s is being compiled: %s", number, planned, composition.name)
        with METRICS.timing("CompileTime"):
            compiled = lowered.compile()
        if entry:
            entry.store(compiled)
        return compiled
