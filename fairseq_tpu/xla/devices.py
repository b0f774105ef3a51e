"""The devices of one SPMD job: starting them, and moving tensors to, from and between them."""

import functools
import importlib
import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.chips import count_tpu_chips
from fairseq_tpu.errors import UsageError
from fairseq_tpu.xla.library import load_torch_xla

logger = logging.getLogger(__name__)

Split = int | tuple[Any, ...] | None
"""How a tensor lies on the devices: whole on each (None), one axis cut over all of them (its
number), or a partition spec over `ACROSS_GROUPS` and `WITHIN_GROUP`."""

ACROSS_GROUPS, WITHIN_GROUP = "across", "within"


def on_devices(value: Any) -> bool:
    return getattr(value, "is_xla", False)


def _generation() -> str:
    """Only for a machine with chips: torch_xla may ask the cloud's metadata server."""
    try:
        return importlib.import_module("torch_xla._internal.tpu").get_tpu_type()
    except (OSError, KeyError):
        return ""


class Devices:
    """Every device of every host. The mesh is groups x devices per group; mostly a group is 1."""

    def __init__(self) -> None:
        self._xla = load_torch_xla()
        self._native = self._xla._XLAC
        runtime = self._xla.runtime
        self.kind: str = runtime.device_type()
        self.count: int = runtime.global_runtime_device_count()
        self.host: int = runtime.process_index()
        self.hosts: int = runtime.process_count()
        self.generation = _generation() if self.kind == "TPU" else ""
        self.device: torch.device = self._xla.device()
        self.form_groups(1)

    def form_groups(self, size: int) -> None:
        self.group_size = size
        self._specs: dict[tuple[Any, ...], Any] = {}
        if self.count > 1:
            grid = (self.count // size, size)
            self._mesh = self._xla.distributed.spmd.Mesh(
                np.arange(self.count), grid, (ACROSS_GROUPS, WITHIN_GROUP)
            )

    @staticmethod
    def partition(rank: int, split: Split) -> tuple[Any, ...]:
        if isinstance(split, tuple):
            return split + (None,) * (rank - len(split))
        return tuple((ACROSS_GROUPS, WITHIN_GROUP) if i == split else None for i in range(rank))

    def _spec(self, tensor: Tensor, split: Split, host_part: bool) -> Any:
        key = (tensor.shape, tensor.dtype, split, host_part)
        if key not in self._specs:
            partition = self.partition(tensor.dim(), split)
            spec = self._xla.distributed.spmd.ShardingSpec(self._mesh, partition, host_part)
            self._specs[key] = spec.xla_spec(tensor)
        return self._specs[key]

    def upload(
        self, tensors: Sequence[Tensor], splits: Sequence[Split] | None = None
    ) -> list[Tensor]:
        """Copy whole tensors to the devices. This compiles nothing."""
        return self._upload(tensors, splits or [None] * len(tensors), host_part=False)

    def upload_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Give each device of this host one entry of the first axis."""
        return self._upload(tensors, [0] * len(tensors), host_part=self.hosts > 1)

    def zeros(self, shape: Sequence[int], split: Split) -> Tensor:
        return self.upload([self._zeros(shape)], [split])[0]

    def zeros_on_each(self, shape: Sequence[int]) -> Tensor:
        """A tensor of `shape` for each device, stacked."""
        return self.upload_rows([self._zeros((self.count // self.hosts, *shape))])[0]

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape)

    def _upload(
        self, tensors: Sequence[Tensor], splits: Sequence[Split], host_part: bool
    ) -> list[Tensor]:
        tensors = [tensor.detach().contiguous() for tensor in tensors]
        specs = None
        if self.count > 1:
            # An explicit spec for whole tensors too: outputs have one, and it is in a graph's hash.
            specs = [
                self._spec(tensor, split, host_part) if tensor.dim() else None
                for tensor, split in zip(tensors, splits, strict=True)
            ]
        return self._native._xla_tensors_from_aten(
            tensors, [str(self.device)] * len(tensors), specs
        )

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Read tensors that lie whole on each device."""
        return self._native._xla_get_cpu_tensors(list(tensors))

    def download_split(self, tensor: Tensor) -> Tensor:
        """Read a tensor in pieces, which needs no graph. This host must hold all of them."""
        if self.count == 1:
            return self.download([tensor])[0]
        (pieces,) = self._pieces(tensor)
        (places,) = self._native._get_local_shard_replica_and_indices([tensor])
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for (piece, _), (_, place) in zip(pieces, places, strict=True):
            whole[place if place is Ellipsis else tuple(place)] = piece
        return whole

    def download_rows(self, tensor: Tensor) -> Tensor:
        """The entries of the first axis that this host's devices hold."""
        if self.count == 1:
            return self.download([tensor])[0]
        return torch.cat([piece for piece, _ in self._pieces(tensor)[0]])

    def _pieces(self, tensor: Tensor) -> Any:
        self.wait()  # Unlike a whole tensor's read, this one fails while a graph is computing it.
        return self._native._get_local_shards([tensor])

    def note_splits(self, outputs: Sequence[Tensor], split: Split) -> None:
        """How a graph's outputs lie. Tensors with data know that themselves."""

    def first_host_address(self) -> str:
        return self._xla.runtime.get_master_ip()

    def wait(self) -> None:
        self._native._xla_wait_device_ops([])

    def enter(self, tensor: Tensor, split: Split = None) -> Tensor:
        """In a trace: one device's part of `tensor`. What follows is that device's own program."""
        tensor = tensor.detach()
        if self.count == 1:
            return tensor
        # Not through torch_xla's wrappers, which look for JAX at each call.
        self._native._xla_mark_sharding(tensor, self._sharding(tensor, split))
        return self._native._spmd_full_to_shard_shape(tensor)

    def _sharding(self, tensor: Tensor, split: Split) -> Any:
        return self._mesh.get_op_sharding(self.partition(tensor.dim(), split))

    def leave(self, tensor: Tensor, split: Split = 0) -> Tensor:
        """In a trace: every device's `tensor`, joined along the axes that `split` names."""
        tensor = tensor.detach()
        if self.count == 1:
            return tensor
        partition = self.partition(tensor.dim(), split)
        parts = {
            None: 1,
            ACROSS_GROUPS: self.count // self.group_size,
            WITHIN_GROUP: self.group_size,
            (ACROSS_GROUPS, WITHIN_GROUP): self.count,
        }
        shape = [size * parts[axis] for size, axis in zip(tensor.shape, partition, strict=True)]
        manual = self._native.OpSharding([], [], [], self._xla.distributed.spmd.ShardingType.MANUAL)
        self._native._mark_manual_sharding(tensor, manual)
        sharding = self._sharding(tensor, split)
        return self._native._spmd_shard_to_full_shape(tensor, sharding, shape, tensor.dtype)

    def lay_out(self, tensor: Tensor, split: Split = None) -> Tensor:
        """In a trace: the same values, moved to lie as `split` says."""
        if self.count == 1:
            return tensor
        tensor = tensor.detach().clone()  # The annotation changes a tensor, and all its aliases.
        self._native._xla_annotate_custom_sharding(tensor, self._sharding(tensor, split))
        return tensor


def wants_tpu(chips: int) -> bool:
    """Whether to run on the chips. Only an explicit PJRT_DEVICE=CPU passes them over."""
    if not chips or os.environ.get("PJRT_DEVICE") == "CPU":
        return False
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UsageError(
            f"this machine has {chips} TPU chips, but libtpu is not installed. Install the `tpu` "
            "extra: `make install EXTRAS=dev,tpu` in a checkout, or `uv pip install '.[tpu]'`."
        )
    return True


@functools.cache
def open_devices(world_size: int = 0) -> Devices:
    """Start XLA, once per process. Without chips, there are `world_size` virtual devices."""
    chips = count_tpu_chips()
    on_tpu = wants_tpu(chips)
    os.environ["PJRT_DEVICE"] = "TPU" if on_tpu else "CPU"
    if not on_tpu:
        os.environ["CPU_NUM_DEVICES"] = str(world_size or 1)
        # XLA:CPU warns at each compile that its partitioner has a successor.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    xla = load_torch_xla()
    if on_tpu or world_size > 1:
        xla.runtime.use_spmd()
    devices = Devices()
    if on_tpu:
        found = f"{devices.count} TPU devices, on {devices.hosts} hosts"
        logger.info("running on %s", found, extra={"facts": {"devices": found}})
    else:
        found = f"XLA:CPU with {devices.count} virtual device{'s' * (devices.count > 1)}"
        logger.warning(
            "%s: running on %s. This checks a job; it is not fast.",
            f"PJRT_DEVICE=CPU passes over {chips} TPU chips" if chips else "no TPU found",
            found,
            extra={"facts": {"devices": found}},
        )
    return devices


def open_one_host(world_size: int, full_precision: bool) -> Devices:
    """For a command that prints as it goes."""
    devices = open_devices(world_size)
    if devices.hosts > 1:
        raise UsageError("this command runs on one host; give it a TPU that has only one")
    if world_size and world_size != devices.count:
        logger.warning("--distributed-world-size has no effect: all %d devices work", devices.count)
    if full_precision:
        use_full_precision()
    return devices


def use_full_precision() -> None:
    """By default a TPU rounds the inputs of an fp32 matmul to bf16."""
    load_torch_xla()._XLAC._xla_set_mat_mul_precision("highest")


def keep_compiled_graphs(devices: Devices, folder: str | None, precision: str) -> None:
    if folder is None or folder == "off":
        return
    logger.warning(
        "torch_xla 2.9 writes to --compile-cache, but fails to read it again (on XLA:CPU, and on "
        "TPUs by pytorch/xla issue 9094); expect every start to compile"
    )
    # A graph's key leaves out the matmul precision, and hosts must not write to the same file.
    path = os.path.join(folder, precision, f"host{devices.host}")
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot keep compiled graphs: {error}; set --compile-cache FOLDER or off"
        ) from None
    load_torch_xla().runtime.initialize_cache(path)
