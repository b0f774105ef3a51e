"""The graph that sums the gradients over the replicas, clips them, and steps."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.job import XlaSettings
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.device_state import OptimizerState
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.xla.program import Traced


class OptimizerStep:
    def __init__(
        self, forward: Forward, rules: Sequence[Rule], settings: XlaSettings, clip_norm: float
    ) -> None:
        self._weights, self._devices = forward.weights, forward.devices
        self._rules, self._clip_norm = rules, clip_norm
        self._size_column = forward.columns.index("sample_size")
        self.state = OptimizerState(self._weights, rules, settings)
        self._active: tuple[bytes, list[Tensor]] = (b"", [])
        """Which weights the last update changed, on the host and on the devices."""
        self._program = forward.policy.program("the optimizer", self._trace, self._devices)

    def apply(self, sums: list[Tensor], active: np.ndarray) -> list[Tensor]:
        """From each stack's gradient and the tally: their tally, the norm, and the scaled rate."""
        weights, state = self._weights, self.state
        rates = [rate for rule in self._rules for rate in rule.rates()]
        if active.tobytes() != self._active[0]:
            in_order = torch.from_numpy(active[weights.stacks.order])
            self._active = active.tobytes(), self._devices.upload([in_order])
        outputs = self._program(
            sums,
            {"rates": self._devices.upload([torch.tensor(rates)])[0], "active": self._active[1][0]},
            used_up=[*weights.trained, *state.slots, state.steps],
        )
        count = len(weights.trained)
        weights.trained, (*state.slots, state.steps) = outputs[:count], outputs[count:-3]
        return outputs[-3:]

    def finish_update(self) -> None:
        for rule in self._rules:
            rule.finish_update()

    def _settings(self) -> str:
        return repr([rule.settings() for rule in self._rules])

    def _trace(self, tensors: list[Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
        devices, splits = self._devices, self._weights.stacks.splits
        count = len(splits)
        tally = tensors[count].sum(dim=0)
        weights, (*slots, steps) = tensors[count + 1 : 2 * count + 1], tensors[2 * count + 1 :]
        grads = [
            total.sum(dim=0) if split is None else total
            for total, split in zip(tensors, splits, strict=False)
        ]
        sample_size = tally[:, self._size_column].sum()
        scale = 1 / torch.where(sample_size > 0, sample_size, 1.0)
        norm = torch.stack([(grad * scale).square().sum() for grad in grads]).sum().sqrt()
        if self._clip_norm > 0:
            scale = scale * (self._clip_norm / (norm + 1e-6)).clamp(max=1)

        active = inputs["active"] & (norm < float("inf"))
        starts = itertools.accumulate((len(rule.rates()) for rule in self._rules), initial=0)
        for rule, start in zip(self._rules, starts, strict=False):
            rule.begin(inputs["rates"][start:], (steps + 1).float(), active)
        rate = torch.where(active.any(), inputs["rates"][:1] * scale, 0.0)
        outputs = [
            *self._step(weights, [grad * scale for grad in grads], slots, active),
            steps + active.int(),
            tally,
            norm[None],
            rate,
        ]
        places = [*splits, *self.state.stacks.splits, None, None, None, None]
        settings = self._settings()
        return Traced(
            [devices.lay_out(*pair) for pair in zip(outputs, places, strict=True)],
            None,
            lambda: None if self._settings() == settings else "a setting of the optimizer",
        )

    def _step(
        self, weights: list[Tensor], grads: list[Tensor], slots: list[Tensor], active: Tensor
    ) -> list[Tensor]:
        """In a trace: the new stacks of weights, and then of slots."""
        stacks, state = self._weights.stacks, self.state
        whole, rules = all(rule.elementwise for rule in self._rules), state.rules
        if whole:
            named, rules = state.by_stack(slots), [rules[group[0]] for group in stacks.groups]
        else:
            weights, grads = stacks.part(weights), stacks.part(grads)
            named = state.by_weight(state.stacks.part(slots))
        new_weights, new_slots = [], []
        for rule, own, weight, grad, old in zip(
            rules, stacks.pickers(whole), weights, grads, named, strict=True
        ):
            changed, new = rule.update(own, weight, grad, old)
            chosen = own(active)
            new_weights.append(torch.where(chosen, changed, weight))
            new_slots += [torch.where(chosen, new[name], old[name]) for name in old]
        if whole:
            return new_weights + new_slots
        return stacks.join(new_weights) + state.stacks.join(new_slots)
