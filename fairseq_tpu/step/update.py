"""An update. If it is always one batch on each device, it is one graph.

Otherwise one graph adds up gradients, which stay on their replica in fp32, and one more sums and
applies them. So `--update-freq` needs no graph for any mix of shapes, and the replicas exchange
gradients once per update.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.config.job import XlaSettings
from fairseq_tpu.data.feeding.groups import Group, MicroBatch
from fairseq_tpu.modules.layer_drop import draw_gates
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.branches import Branches, Run
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.step.forward import Forward, Knobs
from fairseq_tpu.step.gradients import Gradients, Sums
from fairseq_tpu.step.logged import Logged
from fairseq_tpu.step.optimizer import OptimizerStep, Outcome, StepInputs, Stepped
from fairseq_tpu.step.rechecking import LayoutChanged, Recheck
from fairseq_tpu.xla.program import Named
from fairseq_tpu.xla.tracing import tracing_device

WHOLE_UPDATE, GRADIENT = "the update", "the gradient"
"""The names of the graphs that have a shape."""


@dataclass(frozen=True)
class Added:
    """What a task's own `train_step` has added to a step's logging outputs."""

    entries: dict[str, Any]


class Report(NamedTuple):
    """What an update has to tell."""

    metric_sums: Any
    norm: Any
    logged: list[list[Logged]]
    """For each run of a graph, that of each branch."""
    added: list[Added]
    """For each run of a graph."""

    def logs(self) -> list[Any]:
        """Once it is on the host: each batch's own logging output, in the replicas' order."""
        return [
            {**log, **added.entries}
            for branches, added in zip(self.logged, self.added, strict=True)
            for of_device in zip(*(logged.unpack() for logged in branches), strict=True)
            for log in of_device
            if log is not None
        ]


Around = Callable[[Callable[[], None]], dict[str, Any]]
"""Runs the work of one step amid the model's and the task's hooks. Returns entries for the log."""


@dataclass
class _Progress:
    """Of one update."""

    is_dry_run: bool
    is_one_step: bool
    active: np.ndarray
    """Which weights have got a gradient."""
    done: list[tuple[Run, Named]] = field(default_factory=list)
    outcome: Outcome | None = None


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
        self._seed, self._one_graph = seed, settings.one_graph
        self._zero_for_missing = settings.flat_gradients or (
            settings.legacy_ddp and forward.replicas > 1
        )
        self.optimizer = OptimizerStep(forward, rules, settings, clip_norm)
        self.branches, self._gradients = Branches(), Gradients(forward)
        weights, devices = self.weights, self.devices
        self._gated = np.array(
            [
                [id(w) in gate.parameters for w in weights.host_trained]
                for gate in forward.static.gates
            ],
            bool,
        ).reshape(-1, weights.stacks.count)
        self._whole = forward.policy.program(WHOLE_UPDATE, self._trace_update, devices)
        self._gradient = forward.policy.program(GRADIENT, self._trace_gradient, devices)
        self._optimizer_graph = forward.policy.program("the optimizer", self._trace_step, devices)
        self._recheck: Recheck | None = None
        self._lay_out_again: Callable[[Group], Group] = lambda group: group

    def watch(self, recheck: Recheck, lay_out_again: Callable[[Group], Group]) -> None:
        """`lay_out_again` gives a step in the present layout."""
        self._recheck, self._lay_out_again = recheck, lay_out_again
        self._whole.on_change = self._gradient.on_change = recheck.after_trace

    @functools.cached_property
    def sums(self) -> Sums:
        weights, devices, forward = self.weights, self.devices, self.forward
        # A sharded weight's gradient is summed at once, or each device would hold all of it.
        gradients = [
            devices.zeros((devices.count, *shape), 0)
            if split is None
            else devices.zeros(shape, split)
            for shape, split in zip(weights.stacks.shapes, weights.splits, strict=True)
        ]
        metric_sums = devices.zeros((devices.count, forward.replica_slots, len(forward.columns)), 0)
        return Sums(gradients, metric_sums)

    def update(
        self, groups: Sequence[Group], dry_run: bool = False, around: Around | None = None
    ) -> Report:
        """A dry run runs the same graphs and changes no weight."""
        static, number = self.forward.static, self.forward.num_updates
        generator = torch.Generator().manual_seed(self._seed + number) if static.gates else None
        active = np.full(self.weights.stacks.count, self._zero_for_missing)
        progress, added = _Progress(dry_run, len(groups) == 1, active), list[Added]()
        for step, group in enumerate(groups):
            work = functools.partial(self._work, progress, step, group, generator)
            entries = around(work) if around else work() or {}
            added += [Added(entries)] * (len(progress.done) - len(added))
        outcome = progress.outcome or self._apply(active & (not dry_run))
        for run, outputs in progress.done:
            if outputs["of_tables"]:
                self.weights.separate.update(run.batches[0], outputs["of_tables"], outcome.rate)
        if not dry_run:
            self.optimizer.finish_update()
        logged = [outputs["logged"] for _, outputs in progress.done]
        return Report(outcome.metric_sums, outcome.norm, logged, added)

    def _work(
        self, progress: _Progress, step: int, group: Group, generator: torch.Generator | None
    ) -> Any:
        if self._recheck is not None:
            self._recheck.before_step()
        shared, begun = (*self._knobs(generator), self.forward.restorer(True)), len(progress.done)
        try:
            self._run_step(progress, step, self._lay_out_again(group), *shared)
        except LayoutChanged:
            if len(progress.done) > begun:
                raise
            self._run_step(progress, step, self._lay_out_again(group), *shared)

    def _run_step(
        self,
        progress: _Progress,
        step: int,
        group: Group,
        knobs: Knobs,
        dropped: Any,
        restore: Callable[[], None],
    ) -> None:
        forward, runs = self.forward, list(self.branches.runs(group, self.devices.count))
        number, phase = forward.num_updates, forward.static.phase(forward.num_updates)
        for place, run in enumerate(runs):
            restore()
            # fairseq's replicas all draw from one seed. Regrouped examples have no replica.
            regrouped = place and group.kind is not None and group.kind.regroups
            seed = self._seed_of(number, step, place) if regrouped else self._seed_of(number, step)
            micro_step = forward.micro_step_of(run.replicas)
            state = self.weights.state(micro_step)
            arguments: Named = {"batches": run.batches, "branch": run.branch, "knobs": knobs}
            if self._one_graph and progress.is_one_step and len(runs) == 1:
                may_change = (progress.active | ~dropped) & (not progress.is_dry_run)
                arguments |= {"others": state._replace(trained=[])}
                arguments |= {"inputs": self.optimizer.inputs(may_change)}
                outputs = self._whole(arguments, {"stepped": self.optimizer.stepped()}, seed, phase)
                self.optimizer.take(outputs.pop("stepped"))
                progress.outcome = outputs["outcome"]
            else:
                arguments |= {"state": state, "is_first": torch.tensor(not progress.done)}
                outputs = self._gradient(arguments, {"sums": self.sums}, seed, phase)
                self.sums = outputs.pop("sums")
                for branch in run.taken():  # Like fairseq, leave a weight alone without a gradient.
                    progress.active[outputs["reached"][branch] & ~dropped] = True
            if not progress.is_dry_run:
                self.weights.replace(outputs["changed"], micro_step)
            progress.done.append((run, outputs))

    def _apply(self, active: np.ndarray) -> Outcome:
        arguments = {"sums": self.sums, "inputs": self.optimizer.inputs(active)}
        outputs = self._optimizer_graph(arguments, {"stepped": self.optimizer.stepped()})
        self.optimizer.take(outputs["stepped"])
        return outputs["outcome"]

    def _seed_of(self, *numbers: int) -> int:
        entropy = np.random.SeedSequence([self._seed % 2**63, *numbers])
        return int(entropy.generate_state(1, np.uint64)[0]) >> 2

    def _knobs(self, generator: torch.Generator | None) -> tuple[Knobs, Any]:
        """A step's knobs, and which weights are in layers that every replica drops."""
        if generator is None:
            return self.forward.knobs(), np.False_
        gates = draw_gates(self.forward.static.gates, generator, self.forward.replicas)
        of_slots = np.resize(gates, (self.forward.replica_slots, gates.shape[1]))
        return self.forward.knobs(gates=of_slots), self._gated[~gates.any(axis=0)].any(axis=0)

    def _trace_update(
        self,
        stepped: Stepped,
        others: ModelState,
        batches: list[MicroBatch],
        branch: Tensor | None,
        knobs: Knobs,
        inputs: StepInputs,
    ) -> Named:
        state = others._replace(trained=stepped.weights)
        found = self._gradients.trace(state, batches, branch, knobs)
        reached = np.stack(found.reached)[:, self.weights.stacks.order]
        if not (reached.all() or self._zero_for_missing):
            table = torch.from_numpy(reached.astype(np.int32)).to(tracing_device())
            taken = table if branch is None else table.index_select(0, branch)
            inputs = inputs._replace(active=inputs.active & (taken.amax(dim=0) > 0))
        totals = [
            torch.zeros_like(stack) if parts is None else parts.sum(dim=0)
            for stack, parts in zip(stepped.weights, found.gradients, strict=True)
        ]
        outputs = self.optimizer.trace(totals, found.metric_sums.sum(dim=0), stepped, inputs)
        return outputs | found.by_products

    def _trace_gradient(
        self,
        sums: Sums,
        state: ModelState,
        batches: list[MicroBatch],
        branch: Tensor | None,
        knobs: Knobs,
        is_first: Tensor,
    ) -> Named:
        found = self._gradients.trace(state, batches, branch, knobs, sums, is_first)

        def of_all_replicas(parts: Tensor | None, total: Tensor) -> Tensor:
            total = torch.where(is_first, 0.0, total)
            return total if parts is None else total + parts.sum(dim=0)

        gradients = [
            parts if split is None else of_all_replicas(parts, total)
            for parts, total, split in zip(
                found.gradients, sums.gradients, self.weights.splits, strict=True
            )
        ]
        return {
            "sums": Sums(gradients, found.metric_sums),
            "reached": found.reached,
        } | found.by_products

    def _trace_step(self, stepped: Stepped, sums: Sums, inputs: StepInputs) -> Named:
        totals = [
            total.sum(dim=0) if split is None else total
            for total, split in zip(sums.gradients, self.weights.splits, strict=True)
        ]
        return self.optimizer.trace(totals, sums.metric_sums.sum(dim=0), stepped, inputs)
