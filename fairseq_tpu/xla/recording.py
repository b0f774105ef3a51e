"""Trace graphs as for a TPU, on tensors that hold no data, and keep them for another compiler."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fairseq_tpu.xla.devices import Devices, Split
from fairseq_tpu.xla.library import load_torch_xla
from fairseq_tpu.xla.program import Function, Policy, Program
from fairseq_tpu.xla.tracing import in_place, trace


class EmptyDevices(Devices):
    def __init__(self, count: int) -> None:
        os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(count))
        load_torch_xla().runtime.use_spmd()
        super().__init__()
        # The CPU client exists by now. From here on, torch_xla lowers operations as for a TPU.
        os.putenv("PJRT_DEVICE", "TPU")
        self.splits: dict[int, Split] = {}

    def placeholder(self, like: Tensor) -> Tensor:
        return self._xla.core.xla_builder.create_placeholder_tensor(like.shape, like.dtype)

    def _upload(
        self, tensors: Sequence[Tensor], splits: Sequence[Split], host_part: bool
    ) -> list[Tensor]:
        placeholders = [self.placeholder(tensor) for tensor in tensors]
        self.splits.update(zip(map(id, placeholders), splits, strict=True))
        return placeholders

    def note_splits(self, outputs: Sequence[Tensor], split: Split) -> None:
        self.splits.update(dict.fromkeys(map(id, outputs), split))

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, device="meta")


@dataclass
class Recorded:
    name: str
    hlo: bytes
    donated: list[int]
    """Which of the graph's parameters its outputs may overwrite."""


@dataclass
class RecordingPolicy(Policy):
    recorded: list[Recorded] = field(default_factory=list)

    def program(self, name: str, function: Function, devices: Devices) -> Program:
        return _RecordingProgram(name, function, devices, self)


class _RecordingProgram(Program):
    _devices: EmptyDevices
    _policy: RecordingPolicy

    def __call__(
        self,
        kept: list[Tensor],
        inputs: dict[str, Tensor],
        used_up: Sequence[Tensor] = (),
        seed: int = 0,
        variant: Hashable = None,
    ) -> list[Tensor]:
        """Records the graph. The outputs are `used_up` itself, and placeholders for the rest."""
        devices, native = self._devices, load_torch_xla()._XLAC

        def laid_out(tensor: Tensor) -> Tensor:
            return devices.lay_out(tensor, devices.splits.get(id(tensor)))

        state = [laid_out(tensor) for tensor in (*kept, *used_up)]
        outputs = trace(
            lambda: self.function(state, {name: laid_out(x) for name, x in inputs.items()})
        )
        self.note, outputs = getattr(outputs, "note", None), list(outputs)
        context = native.lowering.LoweringContext(self.name)
        built = in_place(outputs, used_up)
        context.build(built)
        donated = [context.tensor_parameter_id(tensor) for tensor in used_up]
        recorded = Recorded(
            self.name, native._get_xla_tensors_hlo_proto(built), [n for n in donated if n >= 0]
        )
        self._policy.recorded.append(recorded)
        return [*used_up, *map(devices.placeholder, outputs[len(used_up) :])]
