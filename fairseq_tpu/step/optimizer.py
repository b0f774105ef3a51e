"""The end of an update: sum the gradients over the replicas, clip them, and step."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.config.job import XlaSettings
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.device_state import OptimizerState
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.xla.splits import Placed
from fairseq_tpu.xla.tracing import lay_out, watch


class Stepped(NamedTuple):
    """What a step overwrites."""

    weights: list[Any]
    slots: list[Any]
    steps: Any
    copies: list[Any]
    """The weights in bf16, for the forward pass."""


class StepInputs(NamedTuple):
    rates: Tensor
    active: Tensor
    """Which weights may change, in the stacks' order."""


class Outcome(NamedTuple):
    metric_sums: Any
    norm: Any
    rate: Any
    """The first learning rate times the gradient's scale, or 0 if the update is skipped."""


class OptimizerStep:
    def __init__(
        self, forward: Forward, rules: Sequence[Rule], settings: XlaSettings, clip_norm: float
    ) -> None:
        self._weights = forward.weights
        self._rules, self._clip_norm = rules, clip_norm
        self._size_column = forward.columns.index("sample_size")
        self.state = OptimizerState(self._weights, rules, settings)

    def inputs(self, active: np.ndarray) -> StepInputs:
        rates = torch.tensor([rate for rule in self._rules for rate in rule.rates()])
        return StepInputs(rates, torch.from_numpy(active[self._weights.stacks.order]))

    def stepped(self) -> Stepped:
        weights = self._weights
        return Stepped(weights.trained, self.state.slots, self.state.steps, weights.copies)

    def take(self, stepped: Stepped) -> None:
        self._weights.trained, self.state.slots, self.state.steps, self._weights.copies = stepped

    def finish_update(self) -> None:
        for rule in self._rules:
            rule.finish_update()

    def _settings(self) -> str:
        return repr([rule.settings() for rule in self._rules])

    def trace(
        self, grads: list[Tensor], metric_sums: Tensor, old: Stepped, inputs: StepInputs
    ) -> dict[str, Any]:
        """From each stack's gradient and the metric sums, both summed over the replicas."""
        traced = self._settings()
        watch(lambda: None if self._settings() == traced else "a setting of the optimizer")
        grads, metric_sums = lay_out((list(map(Placed, grads, self.state.splits)), metric_sums))
        sample_size = metric_sums[:, self._size_column].sum()
        scale = 1 / torch.where(sample_size > 0, sample_size, 1.0)
        norm = torch.stack([(grad * grad).sum() for grad in grads]).sum().sqrt() * scale
        if self._clip_norm > 0:
            scale = scale * (self._clip_norm / (norm + 1e-6)).clamp(max=1)

        active = inputs.active & (norm < float("inf"))
        starts = itertools.accumulate((len(rule.rates()) for rule in self._rules), initial=0)
        for rule, start in zip(self._rules, starts, strict=False):
            rule.begin(inputs.rates[start:], (old.steps + 1).float(), active)
        rate = torch.where(active.any(), inputs.rates[:1] * scale, 0.0)
        weights, slots = self._step(old.weights, [x * scale for x in grads], old.slots, active)
        new = Stepped(
            list(map(Placed, weights, self._weights.stacks.splits)),
            list(map(Placed, slots, self.state.stacks.splits)),
            old.steps + active.int(),
            [],
        )
        new, outcome = lay_out((new, Outcome(metric_sums, norm[None], rate)))
        copies = self._weights.gather(dict(enumerate(new.weights))) if old.copies else {}
        return {"stepped": new._replace(copies=list(copies.values())), "outcome": outcome}

    def _step(
        self, weights: list[Tensor], grads: list[Tensor], slots: list[Tensor], active: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """In a trace: the new stacks of weights, and those of slots."""
        stacks, state = self._weights.stacks, self.state
        whole, rules = all(rule.elementwise for rule in self._rules), state.rules
        if whole:
            named, rules = state.by_stack(slots), [rules[group[0]] for group in stacks.groups]
        else:
            weights, grads = stacks.part(weights), stacks.part(grads)
            named = state.by_weight(state.stacks.part(slots))
        new_weights, new_slots = [], []
        for rule, pick, weight, grad, old in zip(
            rules, stacks.pickers(whole), weights, grads, named, strict=True
        ):
            changed, new = rule.update(pick, weight, grad, old)
            chosen = pick(active)
            new_weights.append(torch.where(chosen, changed, weight))
            if not rule.spares_idle_slots:
                new = {name: torch.where(chosen, new[name], old[name]) for name in old}
            new_slots += [new[name] for name in old]
        if whole:
            return new_weights, new_slots
        return stacks.join(new_weights), state.stacks.join(new_slots)
