"""An update. If it is always one batch on each device, it is one graph for each shape.

Otherwise one graph per shape adds up gradients, which stay on their replica in fp32, and one more
sums and applies them. So `--update-freq` needs no graph for any mix of shapes, and the replicas
exchange gradients once per update.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.feeding.groups import Group, Turn
from fairseq_tpu.job import XlaSettings
from fairseq_tpu.modules.layer_drop import draw_gates
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.forward import KNOB, Forward, Logged
from fairseq_tpu.step.logged import Template
from fairseq_tpu.step.optimizer import ACTIVE, RATES, OptimizerStep
from fairseq_tpu.step.rechecking import LayoutChanged, Recheck
from fairseq_tpu.xla import chance
from fairseq_tpu.xla.program import Traced

WHOLE_UPDATE, GRADIENT = "the update", "the gradient"
"""The names of the graphs that have a shape."""


@dataclass
class Report:
    """What an update has to tell."""

    tensors: list[Tensor]
    """Its tally, its gradient's norm, and then those of `logged`."""
    logged: list[tuple[Template, int, dict[str, Any]]]
    """For each turn: its template, how many tensors fill it, and what the task has added."""
    additions: list[dict[str, Any]]

    def logs(self) -> list[Any]:
        """Once the tensors are on the host: each batch's own logging output."""
        rest = iter(self.tensors[2:])
        return [
            own and {**own, **added}
            for template, count, added in self.logged
            for own in template.unpack(list(itertools.islice(rest, count)))
        ]


Around = Callable[[Callable[[], None]], dict[str, Any]]
"""Runs the work of one step amid the model's and the task's hooks. Returns entries for the log."""


class Updater:
    def __init__(
        self,
        forward: Forward,
        rules: Sequence[Rule],
        settings: XlaSettings,
        clip_norm: float,
        seed: int,
    ) -> None:
        self.forward, self.weights, self.devices = forward, forward.weights, forward.devices
        self._seed = seed
        self._zero_for_missing = settings.flat_gradients or (
            settings.legacy_ddp and forward.replicas > 1
        )
        self.optimizer = OptimizerStep(forward, rules, settings, clip_norm)
        self._one_graph = settings.one_graph
        weights, devices = self.weights, self.devices
        self._first = dict(
            zip((False, True), devices.upload([torch.zeros(1), torch.ones(1)]), strict=True)
        )
        self._gated = np.array(
            [
                [id(w) in gate.parameters for w in weights.host_trained]
                for gate in forward.static.gates
            ],
            bool,
        ).reshape(-1, weights.stacks.count)
        self._whole = forward.policy.program(WHOLE_UPDATE, self._trace_update, devices)
        self._gradient = forward.policy.program(GRADIENT, self._trace_gradient, devices)
        self._step = forward.policy.program("the optimizer", self._trace_step, devices)
        self._recheck: Recheck | None = None
        self._lay_out_again: Callable[[Group], Group] = lambda group: group
        self._carries = not any(weight._backward_hooks for weight in weights.host_trained)
        """Whether the loss may add the gradient so far to its own, which saves memory."""

    def watch(self, recheck: Recheck, lay_out_again: Callable[[Group], Group]) -> None:
        """`lay_out_again` gives a step in the present layout."""
        self._recheck, self._lay_out_again = recheck, lay_out_again
        self._whole.on_change = self._gradient.on_change = recheck.after_trace

    @functools.cached_property
    def sums(self) -> list[Tensor]:
        """Of each stack's gradient, and then the tally."""
        weights, devices, forward = self.weights, self.devices, self.forward
        # A sharded weight's gradient is summed at once, or each device would hold all of it.
        return [
            devices.zeros(shape, split) if split is not None else devices.zeros_on_each(shape)
            for shape, split in zip(weights.stacks.shapes, weights.splits, strict=True)
        ] + [devices.zeros_on_each((forward.lanes, len(forward.columns)))]

    def update(
        self, groups: Sequence[Group], rehearsal: bool = False, around: Around | None = None
    ) -> Report:
        """A rehearsal runs the same graphs and changes no weight."""
        static, number = self.forward.static, self.forward.num_updates
        generator = torch.Generator().manual_seed(self._seed + number) if static.gates else None
        active = np.full(self.weights.stacks.count, self._zero_for_missing)
        turns: list[tuple[Turn, list[Tensor], Logged | None]] = []
        additions: list[dict[str, Any]] = []
        told: list[Tensor] = []

        def run(
            step: int, group: Group, knobs: Turn, dropped: Any, restore: Callable[[], None]
        ) -> None:
            at_once = self._one_graph and len(groups) == len(group.turns) == 1
            for place, (turn, replicas) in enumerate(zip(group.turns, group.samples, strict=True)):
                restore()
                # fairseq's replicas all draw from one seed. Regrouped examples have no replica.
                regrouped = place and group.kind is not None and group.kind.regroups
                seed = self._seed_of(number, step, *[place] * bool(regrouped))
                if at_once:
                    may_change = self.optimizer.inputs((active | ~dropped) & (not rehearsal))
                    outputs, logged = self._run_whole(turn | knobs | may_change, seed, rehearsal)
                    told.extend(outputs[:3])
                    turns.append((turn, outputs[3:], logged))
                    return
                inputs = {**turn, **knobs, KNOB + "first": self._first[not turns]}
                turns.append((turn, *self._accumulate(inputs, seed, replicas, rehearsal)))
                # Like fairseq, leave a weight alone if it got no gradient.
                active[self._gradient.note.reached & ~dropped] = True

        def work(step: int, group: Group) -> None:
            if self._recheck is not None:
                self._recheck.before_step()
            shared, begun = (*self._knobs(generator), self.forward.restorer(True)), len(turns)
            try:
                run(step, self._lay_out_again(group), *shared)
            except LayoutChanged:
                if len(turns) > begun:
                    raise
                run(step, self._lay_out_again(group), *shared)

        for step, group in enumerate(groups):
            own = functools.partial(work, step, group)
            added = around(own) if around else own() or {}
            additions += [added] * (len(turns) - len(additions))
        if not told:
            inputs = self.optimizer.inputs(active & (not rehearsal))
            told = self.optimizer.take(self._step(self.sums, inputs, self.optimizer.tensors()))
        tally, norm, rate = told
        report = Report([tally, norm], [], additions)
        for (turn, gradients, logged), added in zip(turns, additions, strict=True):
            if gradients:
                self.weights.separate.update(turn, gradients, rate)
            if logged:
                report.tensors += logged[1]
                report.logged.append((logged[0], len(logged[1]), added))
        if not rehearsal:
            self.optimizer.finish_update()
        return report

    def _seed_of(self, *numbers: int) -> int:
        entropy = np.random.SeedSequence([self._seed % 2**63, *numbers])
        return int(entropy.generate_state(1, np.uint64)[0]) >> 2

    def _knobs(self, generator: torch.Generator | None) -> tuple[Turn, Any]:
        """A step's knobs, and which weights are in layers that every replica drops."""
        if generator is None:
            return self.forward.knobs(), np.False_
        gates = draw_gates(self.forward.static.gates, generator, self.forward.replicas)
        of_lanes = np.resize(gates, (self.forward.lanes, gates.shape[1]))
        return self.forward.knobs(gates=of_lanes), self._gated[~gates.any(axis=0)].any(axis=0)

    def _run_whole(
        self, inputs: Turn, seed: int, rehearsal: bool
    ) -> tuple[list[Tensor], Logged | None]:
        forward, weights = self.forward, self.weights
        outputs = self._whole(
            weights.all()[len(weights.trained) :],
            inputs,
            used_up=self.optimizer.tensors(),
            seed=seed,
            variant=forward.static.phase(forward.num_updates),
        )
        logged = forward.take_further(outputs, self._whole.note, None if rehearsal else 0)
        return self.optimizer.take(outputs), logged

    def _trace_update(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        forward, devices, stacks = self.forward, self.devices, self.weights.stacks
        count = len(self.weights.all()) - len(stacks.groups)
        others, stepped, inputs = state[:count], state[count:], dict(inputs)
        settings = {name: inputs.pop(name) for name in (RATES, ACTIVE)}
        trained = stepped[: len(stacks.groups)]
        with forward.on_one_replica(trained + others, inputs, training=True) as own:
            scores = forward.score(own)
            grads = _gradients(scores["loss"], own.trained)
        grads, of_lookups = grads[: stacks.count], grads[stacks.count :]
        reached = [grads[index] is not None for index in stacks.order]
        if not (all(reached) or self._zero_for_missing):
            settings[ACTIVE] = settings[ACTIVE] & devices.upload([torch.tensor(reached)])[0]

        def summed(part: Tensor) -> Tensor:
            return devices.leave(part[None]).sum(dim=0)

        totals = [
            torch.zeros_like(stack) if part is None else summed(part)
            for stack, part in zip(trained, stacks.join(grads), strict=True)
        ]
        outputs = self.optimizer.trace(totals, summed(forward.tally(scores)[0]), stepped, settings)
        of_model, of_optimizer = own.outdated, self.optimizer.guard()
        own.outdated = lambda: of_optimizer() or (of_model() if of_model else None)
        return own.finish(outputs + [devices.leave(grad[None]) for grad in of_lookups])

    def _trace_step(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        splits = [*self.weights.splits, None]
        *grads, tally = (
            total.sum(dim=0) if split is None else total
            for total, split in zip(state, splits, strict=False)
        )
        outputs = self.optimizer.trace(grads, tally, state[len(splits) :], inputs)
        return Traced(outputs, None, self.optimizer.guard())

    def _accumulate(
        self, inputs: Turn, seed: int, replicas: Any, rehearsal: bool
    ) -> tuple[list[Tensor], Logged | None]:
        """Returns the gradient of what was looked up in separate weights, and the logs."""
        forward, turn = self.forward, self.forward.turn_of(replicas)
        outputs = self._gradient(
            self.weights.all(turn),
            inputs,
            used_up=self.sums,
            seed=seed,
            variant=forward.static.phase(forward.num_updates),
        )
        logged = forward.take_further(outputs, self._gradient.note, None if rehearsal else turn)
        count = len(self.sums)
        self.sums = outputs[:count]
        return outputs[count:], logged

    def _trace_gradient(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        forward, devices, stacks = self.forward, self.devices, self.weights.stacks
        count, splits = len(self.weights.all()), [*self.weights.splits, None]
        with forward.on_one_replica(state[:count], inputs, training=True) as own:
            trained, batch = own.trained, own.batch
            so_far = [
                torch.where(batch["first"] > 0, 0.0, devices.enter(total, 0))
                if split is None
                else torch.where(inputs[KNOB + "first"] > 0, 0.0, total)
                for total, split in zip(state[count:], splits, strict=True)
            ]
            places = {
                id(trained[index]): place
                for place, (index, *others) in enumerate(stacks.groups)
                if not others and splits[place] is None
                if self._carries and trained[index].requires_grad
            }
            offered = forward.static.running_sums
            offered.update({weight: so_far[place][0] for weight, place in places.items()})
            scores = forward.score(own)
            grads = _gradients(scores["loss"], trained)
        taken = {place for weight, place in places.items() if weight not in offered}
        if taken and (len(taken) > 1 or scores["loss"].grad_fn is not forward.static.carrier):
            # The objective has gone on from that loss, and might scale the sum with it.
            self._carries = False
            chance.restart()
            return self._trace_gradient(state, inputs)
        grads, of_lookups = grads[: stacks.count], grads[stacks.count :]
        own.note.reached = np.array([grad is not None for grad in grads])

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
        return own.finish(added + [devices.leave(grad[None]) for grad in of_lookups])


def _gradients(loss: Tensor, tensors: list[Tensor]) -> list[Any]:
    wanted = [tensor for tensor in tensors if tensor.requires_grad and loss.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, allow_unused=True) if wanted else ())
    return [next(found) if x.requires_grad and wanted else None for x in tensors]
