"""The end of an update: sum the gradients over the replicas, clip them, and step."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.job import XlaSettings
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.device_state import OptimizerState
from fairseq_tpu.step.forward import Forward

RATES, ACTIVE = "optimizer.rates", "optimizer.active"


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

    def inputs(self, active: np.ndarray) -> dict[str, Tensor]:
        rates = [rate for rule in self._rules for rate in rule.rates()]
        if active.tobytes() != self._active[0]:
            in_order = torch.from_numpy(active[self._weights.stacks.order])
            self._active = active.tobytes(), self._devices.upload([in_order])
        return {RATES: self._devices.upload([torch.tensor(rates)])[0], ACTIVE: self._active[1][0]}

    def tensors(self) -> list[Tensor]:
        """What a step overwrites."""
        return [*self._weights.trained, *self.state.slots, self.state.steps, *self._weights.copies]

    def take(self, outputs: list[Tensor]) -> list[Tensor]:
        """Keeps the new `tensors`, and returns the rest: first the tally, norm and scaled rate."""
        weights, state, rest = self._weights, self.state, iter(outputs)
        weights.trained = [next(rest) for _ in weights.trained]
        state.slots = [next(rest) for _ in state.slots]
        state.steps = next(rest)
        weights.copies = [next(rest) for _ in weights.copies]
        return list(rest)

    def finish_update(self) -> None:
        for rule in self._rules:
            rule.finish_update()

    def guard(self) -> Callable[[], str | None]:
        """For a trace, which freezes the optimizer's settings."""

        def settings() -> str:
            return repr([rule.settings() for rule in self._rules])

        traced = settings()
        return lambda: None if settings() == traced else "a setting of the optimizer"

    def trace(
        self, grads: list[Tensor], tally: Tensor, tensors: list[Tensor], inputs: dict[str, Tensor]
    ) -> list[Tensor]:
        """From each stack's gradient and the tally, both summed over the replicas."""
        devices, count = self._devices, len(grads)
        weights = tensors[:count]
        *slots, steps = tensors[count : count + len(self.state.slots) + 1]
        grads = list(map(devices.lay_out, grads, self.state.splits))
        sample_size = tally[:, self._size_column].sum()
        scale = 1 / torch.where(sample_size > 0, sample_size, 1.0)
        norm = torch.stack([(grad * scale).square().sum() for grad in grads]).sum().sqrt()
        if self._clip_norm > 0:
            scale = scale * (self._clip_norm / (norm + 1e-6)).clamp(max=1)

        active = inputs[ACTIVE] & (norm < float("inf"))
        starts = itertools.accumulate((len(rule.rates()) for rule in self._rules), initial=0)
        for rule, start in zip(self._rules, starts, strict=False):
            rule.begin(inputs[RATES][start:], (steps + 1).float(), active)
        rate = torch.where(active.any(), inputs[RATES][:1] * scale, 0.0)
        stepped = self._step(weights, [grad * scale for grad in grads], slots, active)
        splits = [*self._weights.stacks.splits, *self.state.stacks.splits]
        stepped = list(map(devices.lay_out, stepped, splits))
        copies = map(self._weights.gather, range(len(self._weights.copies)), stepped)
        told = map(devices.lay_out, (tally, norm[None], rate))
        return [*stepped, devices.lay_out(steps + active.int()), *copies, *told]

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
            if not rule.spares_idle_slots:
                new = {name: torch.where(chosen, new[name], old[name]) for name in old}
            new_slots += [new[name] for name in old]
        if whole:
            return new_weights + new_slots
        return stacks.join(new_weights) + state.stacks.join(new_slots)
