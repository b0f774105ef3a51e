"""A rewritten model whose weights lie on the devices, for graphs that only read them."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.family import make_static
from fairseq_tpu.modules.static_model import Settings, StaticModel
from fairseq_tpu.step.device_state import ModelState, Spread, Weights
from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.program import Named, Policy, Program

GATHER = "gathering"
"""The name of a graph."""


def rewritten(model: Any, bf16: bool, longest: int) -> StaticModel:
    return make_static(model, Settings(torch.bfloat16 if bf16 else torch.float32, longest))


def upload_by_rows(devices: Devices, arrays: dict[str, np.ndarray]) -> dict[str, Array]:
    """Each device gets an equal part of the first axis."""
    tensors = [
        torch.from_numpy(x.astype(np.int32) if x.dtype == np.int64 else x) for x in arrays.values()
    ]
    devices.require_same("input", tensors)
    return dict(zip(arrays, devices.upload(tensors, [0] * len(tensors)), strict=True))


@dataclass
class Resident:
    static: StaticModel
    weights: Weights
    _gather: Program | None = None

    @classmethod
    def upload(cls, static: StaticModel, devices: Devices) -> "Resident":
        devices.require_same("weights", static.original.parameters())
        narrow = static.settings.dtype == torch.bfloat16
        weights = Weights(static, devices, Spread.COPIED if narrow else Spread.WHOLE)
        weights.trained = weights.copies or weights.trained  # Only an optimizer would need fp32.
        return cls(static, weights)

    def gathered(self, policy: Policy) -> "Resident":
        """With a whole copy of each sharded weight on each device."""
        weights, whole = self.weights, copy.copy(self.weights)
        sharded = [place for place, split in enumerate(weights.splits) if split is not None]
        if not sharded:
            return self

        def gather(stacks: dict[int, Tensor]) -> Named:
            return {"whole": weights.gather(stacks)}

        self._gather = self._gather or policy.program(GATHER, gather, weights.devices)
        copies = self._gather({"stacks": {n: weights.trained[n] for n in sharded}})["whole"]
        whole.trained = [copies.get(place, weight) for place, weight in enumerate(weights.trained)]
        whole.splits = [None] * len(weights.splits)
        return Resident(self.static, whole)

    @contextlib.contextmanager
    def on_one_device(self, state: ModelState, inputs: dict[str, Tensor]) -> Iterator[Any]:
        """In a trace: the model, with `state` for `weights.state()`."""
        static, weights = self.static, self.weights
        static.original.eval()
        tensors = weights.on_one_device(weights.whole(weights.buffers(state)))
        originals = weights.host_trained + weights.host_fixed
        with static.given(originals, tensors, inputs), static.autocast(), torch.no_grad():
            yield static.root
