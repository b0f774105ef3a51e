"""An update: one graph per shape adds up gradients, and one more applies their sum.

Gradients stay on their replica, in fp32, until the second graph sums them. So `--update-freq`
needs no graph for any mix of shapes, and there is one all-reduce per update.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.feeding.groups import Group, Turn
from fairseq_tpu.job import XlaSettings
from fairseq_tpu.modules.layer_drop import draw_gates
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.device_state import OptimizerState
from fairseq_tpu.step.forward import KNOB, Forward
from fairseq_tpu.xla.tracing import draw_from_stream

Report = tuple[Tensor, Tensor]
"""An update's tally and gradient norm, still on the device."""


class Updater:
    def __init__(
        self,
        forward: Forward,
        optimizer: Any,
        rule: Rule,
        settings: XlaSettings,
        clip_norm: float,
        seed: int,
    ) -> None:
        self.forward, self.weights, self.devices = forward, forward.weights, forward.devices
        self._clip_norm, self._seed = clip_norm, seed
        self._rule = rule
        self._zero_for_missing = settings.legacy_ddp and forward.replicas > 1
        self.state = OptimizerState(self.weights, optimizer, self._rule, settings)
        weights, devices = self.weights, self.devices
        # A sharded weight's gradient is summed at once, or each device would hold all of it.
        self._sums = [
            devices.zeros(shape, split) if split is not None else devices.zeros_on_each(shape)
            for shape, split in zip(weights.stacks.shapes, weights.stacks.splits, strict=True)
        ]
        self._tally = devices.zeros_on_each((forward.replicas, len(forward.columns)))
        self._first = dict(
            zip((False, True), devices.upload([torch.zeros(1), torch.ones(1)]), strict=True)
        )
        self._active: tuple[bytes, Any] = (b"", None)
        """Which weights the last update changed, on the host and on the devices."""
        self._reached: dict[Hashable, np.ndarray] = {}
        """Per phase of the model, which weights get a gradient at all."""
        self._gated = np.array(
            [
                [id(w) in gate.parameters for w in weights.host_trained]
                for gate in forward.static.gates
            ],
            bool,
        ).reshape(-1, weights.stacks.count)
        self.accumulation = forward.policy.program("the gradient", self._trace_gradient, devices)
        self.application = forward.policy.program("the optimizer", self._trace_optimizer, devices)
        self._carries = True
        """Whether the loss may add the gradient so far to its own, which saves memory."""

    def update(self, groups: Sequence[Group], rehearsal: bool = False) -> Report:
        """A rehearsal runs the same graphs and changes no weight."""
        static, number = self.forward.static, self.forward.num_updates
        generator = torch.Generator().manual_seed(self._seed + number) if static.gates else None
        active = np.full(self.weights.stacks.count, self._zero_for_missing)
        first = True
        lookups: list[tuple[Turn, list[Tensor]]] = []
        for step, group in enumerate(groups):
            knobs, dropped = self._knobs(generator)
            entropy = np.random.SeedSequence([self._seed % 2**63, number, step])
            seed = int(entropy.generate_state(1, np.uint64)[0]) >> 2
            for turn in group.turns:
                inputs = {**turn, **knobs, KNOB + "first": self._first[first]}
                if gradients := self._accumulate(inputs, seed):
                    lookups.append((turn, gradients))
                first = False
            # Like fairseq, leave a weight alone if it got no gradient.
            active |= self._reached[static.phase(number)] & ~dropped
        tally, norm, rate = self._apply(active & (not rehearsal))
        for turn, gradients in lookups:
            self.weights.separate.update(turn, gradients, rate)
        if not rehearsal:
            self._rule.finish_update()
        return tally, norm

    def _knobs(self, generator: torch.Generator | None) -> tuple[Turn, Any]:
        """A step's knobs, and which weights are in layers that every replica drops."""
        if generator is None:
            return self.forward.knobs(), np.False_
        gates = draw_gates(self.forward.static.gates, generator, self.forward.replicas)
        return self.forward.knobs(gates=gates), self._gated[~gates.any(axis=0)].any(axis=0)

    def _accumulate(self, inputs: Turn, seed: int) -> list[Tensor]:
        """Returns the gradient of what was looked up in separate weights, which is not added up."""
        outputs = self.accumulation(
            self.weights.all(),
            inputs,
            used_up=[*self._sums, self._tally],
            seed=seed,
            variant=self.forward.static.phase(self.forward.num_updates),
        )
        count = len(self._sums) + 1
        *self._sums, self._tally = outputs[:count]
        return outputs[count:]

    def _trace_gradient(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        forward, devices, stacks = self.forward, self.devices, self.weights.stacks
        count, splits = len(self.weights.all()), [*stacks.splits, None]
        with forward.on_one_replica(state[:count], inputs, training=True) as (trained, batch):
            so_far = [
                torch.where(batch["first"] > 0, 0.0, devices.enter(total, 0))
                if split is None
                else torch.where(inputs[KNOB + "first"] > 0, 0.0, total)
                for total, split in zip(state[count:], splits, strict=True)
            ]
            places = {id(trained[index]): place for index, place in stacks.whole_and_alone()}
            places = places if self._carries else {}
            offered = forward.static.running_sums
            offered.update({weight: so_far[place][0] for weight, place in places.items()})
            scores = forward.score(batch)
            grads = torch.autograd.grad(scores["loss"], trained, allow_unused=True)
        taken = {place for weight, place in places.items() if weight not in offered}
        if taken and (len(taken) > 1 or scores["loss"].grad_fn is not forward.static.carrier):
            # The objective has gone on from that loss, and might scale the sum with it.
            self._carries = False
            draw_from_stream(0)
            return self._trace_gradient(state, inputs)
        grads, of_lookups = grads[: stacks.count], grads[stacks.count :]
        phase = forward.static.phase(forward.num_updates)
        self._reached[phase] = np.array([grad is not None for grad in grads])

        def add(place: int, part: Any) -> Tensor:
            total, split = so_far[place], splits[place]
            if place in taken:
                return devices.leave(part[None])
            if split is None:
                return devices.leave(total if part is None else total + part)
            if part is not None:
                total = total + devices.lay_out(devices.leave(part[None]).sum(dim=0), split)
            return devices.lay_out(total, split)

        added = [add(*pair) for pair in enumerate([*stacks.join(grads), forward.tally(scores)])]
        return added + [devices.leave(grad[None]) for grad in of_lookups]

    def _apply(self, active: np.ndarray) -> list[Tensor]:
        weights, state = self.weights, self.state
        (rates,) = self.devices.upload([torch.tensor(self._rule.rates())])
        if active.tobytes() != self._active[0]:
            in_order = torch.from_numpy(active[weights.stacks.order])
            self._active = active.tobytes(), self.devices.upload([in_order])[0]
        outputs = self.application(
            [*self._sums, self._tally],
            {"rates": rates, "active": self._active[1]},
            used_up=[*weights.trained, *state.slots, state.steps],
        )
        count = len(weights.trained)
        weights.trained, (*state.slots, state.steps) = outputs[:count], outputs[count:-3]
        return outputs[-3:]

    def _trace_optimizer(self, tensors: list[Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
        stacks, slot_stacks = self.weights.stacks, self.state.stacks
        devices, count, splits = self.devices, len(self._sums), stacks.splits
        tally = tensors[count].sum(dim=0)
        weights, (*slots, steps) = tensors[count + 1 : 2 * count + 1], tensors[2 * count + 1 :]
        grads = [
            total.sum(dim=0) if split is None else total
            for total, split in zip(tensors, splits, strict=False)
        ]
        sample_size = tally[:, self.forward.columns.index("sample_size")].sum()
        scale = 1 / torch.where(sample_size > 0, sample_size, 1.0)
        norm = torch.stack([(grad * scale).square().sum() for grad in grads]).sum().sqrt()
        if self._clip_norm > 0:
            scale = scale * (self._clip_norm / (norm + 1e-6)).clamp(max=1)

        active = inputs["active"] & (norm < float("inf"))
        self._rule.begin(inputs["rates"], (steps + 1).float(), active)
        rate = torch.where(active.any(), inputs["rates"][:1] * scale, 0.0)
        outputs = [
            *self._step(weights, [grad * scale for grad in grads], slots, active),
            steps + active.int(),
            tally,
            norm[None],
            rate,
        ]
        places = [*splits, *slot_stacks.splits, None, None, None, None]
        return [devices.lay_out(*pair) for pair in zip(outputs, places, strict=True)]

    def _step(
        self, weights: list[Tensor], grads: list[Tensor], slots: list[Tensor], active: Tensor
    ) -> list[Tensor]:
        """In a trace: the new stacks of weights, and then of slots."""
        stacks, state, whole = self.weights.stacks, self.state, self._rule.elementwise
        if whole:
            named = state.by_stack(slots)
        else:
            weights, grads = stacks.part(weights), stacks.part(grads)
            named = state.by_weight(state.stacks.part(slots))
        new_weights, new_slots = [], []
        for own, weight, grad, old in zip(
            stacks.pickers(whole), weights, grads, named, strict=True
        ):
            changed, new = self._rule.update(own, weight, grad, old)
            chosen = own(active)
            new_weights.append(torch.where(chosen, changed, weight))
            new_slots += [torch.where(chosen, new[name], old[name]) for name in old]
        if whole:
            return new_weights + new_slots
        return stacks.join(new_weights) + state.stacks.join(new_slots)
