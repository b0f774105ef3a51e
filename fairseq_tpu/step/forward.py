"""One replica's forward pass, and the graph that validates with it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.own_step import OwnStep
from fairseq_tpu.data.batching.shapes import round_up
from fairseq_tpu.data.feeding.groups import Group, MicroBatch, unpack_counts
from fairseq_tpu.data.sources.source import COUNTS
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.step.device_state import ModelState, Weights
from fairseq_tpu.step.logged import Logged, Template
from fairseq_tpu.step.scoring import CHECKS, score
from fairseq_tpu.user_code.guards import Guards
from fairseq_tpu.user_code.reads import Reads
from fairseq_tpu.user_code.snapshot import Snapshot
from fairseq_tpu.xla.nests import map_arrays
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.splits import Placed
from fairseq_tpu.xla.tracing import enter, lay_out, leave, watch

Knobs = dict[str, Tensor]
"""Inputs that are the same on every device."""


@dataclass
class Replica:
    """One replica's part of a trace."""

    trained: list[Tensor]
    looked_up: dict[str, Tensor]
    """What it has of the separate weights."""
    batch: dict[str, Any]
    changed: dict[int, Tensor] = field(default_factory=dict)
    """By its device buffer, each fixed tensor that the forward pass has changed."""
    logged: Logged | None = None
    scores: dict[str, Any] = field(default_factory=dict)


class Forward:
    def __init__(
        self,
        static: StaticModel,
        objective: Objective,
        weights: Weights,
        replicas: int,
        policy: Policy,
        conditions: Conditions,
    ) -> None:
        self.conditions, checks = conditions, CHECKS if static.has_own_code else ()
        self.static, self.objective, self.weights = static, objective, weights
        self.devices, self.replicas, self.policy = weights.devices, replicas, policy
        self.replica_slots = round_up(replicas, self.devices.count)
        """The replicas, and after them the devices that idle in a step's last micro-step."""
        self.columns = tuple(dict.fromkeys((*objective.statistics, *COUNTS, "teraflops", *checks)))
        """What the metric sums hold for each replica."""
        self.has_own_code = static.has_own_code
        """Then the trainer runs the model's hooks, on the original."""
        self._has_effects: set[bool] = set()
        """The values of `training` whose latest trace has changed a Python value."""
        self.magnitudes: dict[tuple[str, int], float] = {}
        """Of the Python numbers that the latest trace for training may have read."""
        self.num_updates = 0
        self._evaluate = policy.program("validation", self._trace_validation, self.devices)

    def upload(self, group: Group) -> Group:
        group.micro_steps = list(map(self.devices.upload_rows, group.micro_steps))
        return group

    def knobs(self, **others: np.ndarray) -> Knobs:
        given = {name: torch.from_numpy(x.astype(np.float32)) for name, x in others.items()}
        return self.static.knobs_at(self.num_updates) | given

    def micro_step_of(self, replicas: Any) -> int:
        """Which of a device's replicas these are."""
        return min(replicas) // self.devices.count

    def _own_batch(self, inputs: MicroBatch, knobs: Knobs) -> dict[str, Tensor]:
        batch = map_arrays(lambda rows: rows[0], enter(inputs, 0)) | enter(knobs)
        if "gates" in batch:
            batch["gates"] = batch["gates"].index_select(0, batch["replica"][None])[0]
        if self.has_own_code:  # Many of torch's functions take no other integers.
            batch = map_arrays(lambda x: x.long() if x.dtype == torch.int32 else x, batch)
        return unpack_counts(batch)

    def gathered(self, state: ModelState) -> ModelState:
        """In a trace: with every stack whole."""
        whole = self.weights.whole(dict(enumerate(state.trained)))
        return state._replace(trained=list(whole.values()))

    @contextlib.contextmanager
    def on_one_replica(
        self, state: ModelState, inputs: MicroBatch, knobs: Knobs, training: bool
    ) -> Iterator[Replica]:
        """In a trace: give the model one replica's weights. None of `state` may be in shards."""
        static, weights = self.static, self.weights
        count, originals = weights.stacks.count, weights.host_trained + weights.host_fixed
        tensors = weights.on_one_device(weights.buffers(state))
        if self.has_own_code:
            tensors[count:] = [x.clone() for x in tensors[count:]]
        looked_up = weights.separate.look_up(state.tables, inputs)
        for weight, tensor in zip(weights.host_trained, tensors, strict=False):
            tensor.requires_grad_(training and weight.requires_grad)
            for hook in (weight._backward_hooks or {}).values() if tensor.requires_grad else ():
                tensor.register_hook(hook)
        looked_up = {name: x.requires_grad_(training) for name, x in looked_up.items()}
        replica = Replica(tensors[:count], looked_up, self._own_batch(inputs, knobs) | looked_up)
        static.updates, reads, guarded = self.num_updates, Reads(), not static.allows(Allows.REPLAY)
        if not self.has_own_code:
            static.original.train(training)
            static.original.set_num_updates(self.num_updates)
        with static.given(originals, tensors, replica.batch) as standing_in:
            before = Snapshot([*static.roots(), self.objective.task] if self.has_own_code else [])
            try:
                noting = reads.noting() if guarded else contextlib.nullcontext()
                with torch.set_grad_enabled(training), noting:
                    yield replica
                changed = standing_in.changed()
            finally:
                effect = before.forget_tensors() if self.has_own_code else None
        self._add_further_outputs(replica, changed, state)
        if guarded:
            roots = [static.original, self.objective.criterion, self.objective.task]
            hooks = [weight._backward_hooks for weight in weights.host_trained]
            guards = Guards(reads, [*roots, hooks], [*originals, *static.tables])
            watch((lambda: effect) if effect else self._guard(guards))
            (self._has_effects.add if effect else self._has_effects.discard)(training)
            self.magnitudes = guards.magnitudes if training else self.magnitudes

    def restorer(self, training: bool, always: bool = False) -> Callable[[], None]:
        """For each micro-step of a step, since all replicas begin it with the same Python values.

        Unless `always`, it does nothing for code that has changed none in its latest trace.
        """
        if not (training in self._has_effects or (always and self.has_own_code)):
            return lambda: None
        owners = [self.static.original, self.objective.criterion, self.objective.task]
        return Snapshot(owners).restore

    def _guard(self, guards: Guards) -> Callable[[], str | None]:
        trained = self.weights.host_trained
        thawed = [weight.requires_grad for weight in trained]
        return lambda: (
            guards.changed()
            or ("requires_grad" if [weight.requires_grad for weight in trained] != thawed else None)
        )

    def _add_further_outputs(
        self, replica: Replica, changed: dict[int, Tensor], state: ModelState
    ) -> None:
        weights, real = self.weights, replica.batch["real"]
        for index, new in changed.items():
            if index < weights.stacks.count:
                raise UnsupportedError("its forward pass changes a weight that is being trained")
            old = enter(state.fixed[index - weights.stacks.count])
            replica.changed[weights.buffer_of(index)] = torch.where(real > 0, new.detach(), old)
        if self.objective.logs:
            replica.logged = Template.pack(replica.scores["logged"], real)

    def score(self, replica: Replica) -> dict[str, Any]:
        static, batch = self.static, replica.batch
        static.flops = 0
        with static.autocast():
            replica.scores = score(static, self.objective, batch, self.conditions)
        if isinstance(self.objective, OwnStep) and torch.is_grad_enabled():
            number = self.objective.number
            watch(lambda: "the update's number" if number.differs_at(self.num_updates) else None)
        replica.scores["teraflops"] = replica.scores["real_share"] * (static.flops / 1e12)
        return replica.scores

    def metric_sums(self, scores: dict[str, Tensor]) -> Tensor:
        """In a trace: [1, replica, column], zero but for this device's replica."""
        row = torch.stack([scores[name].detach().float().reshape(()) for name in self.columns])
        replica = scores["replica"]
        replicas = torch.arange(self.replica_slots, dtype=replica.dtype, device=replica.device)
        return torch.where((replicas == replica)[None, :, None], row, 0.0)

    def _trace_validation(self, state: ModelState, batch: MicroBatch, knobs: Knobs) -> Named:
        with self.on_one_replica(self.gathered(state), batch, knobs, training=False) as replica:
            scores = self.score(replica)
        details = [scores[name][None] for name in self.objective.details]
        changed = {buffer: Placed(x, None) for buffer, x in replica.changed.items()}
        logs = replica.logged.arrays if replica.logged else []
        metric_sums, details, changed, logs = leave(
            (self.metric_sums(scores), details, changed, logs)
        )
        logged = replica.logged and replica.logged._replace(arrays=lay_out(logs))
        return {
            "metric_sums": metric_sums.sum(dim=0),
            "details": details,
            "changed": changed,
            "logged": logged,
        }

    def start_evaluation(self, batch: MicroBatch, micro_step: int = 0) -> Named:
        arguments = {"state": self.weights.state(micro_step), "batch": batch, "knobs": self.knobs()}
        outputs = self._evaluate(arguments)
        self.weights.replace(outputs["changed"], micro_step)
        return outputs

    def evaluate(
        self, batch: MicroBatch, micro_step: int = 0
    ) -> tuple[np.ndarray, list[Tensor], list[Any]]:
        """The metric sums, the objective's details with a first axis of devices, and its logs."""
        outputs = self.start_evaluation(batch, micro_step)
        metric_sums, logged = self.devices.download((outputs["metric_sums"], outputs["logged"]))
        details = list(map(self.devices.download_rows, outputs["details"]))
        return metric_sums.double().numpy(), details, logged.unpack() if logged else []

    def validation_has_changed(self) -> bool:
        """Whether any value may be other than when it was traced. The model must be in `eval`."""
        return self.weights.has_changed_state or self._evaluate.is_outdated()

    def totals(self, metric_sums: np.ndarray) -> dict[str, float]:
        """It raises if a condition has failed on the devices."""
        if self.has_own_code:
            self.conditions.require_all(*metric_sums[:, -len(CHECKS) :].T)
        return dict(zip(self.columns, metric_sums.sum(axis=0).tolist(), strict=True))

    def logging_outputs(self, totals: dict[str, float], logs: list[Any]) -> list[dict[str, Any]]:
        """As from a stock criterion."""
        if self.objective.logs:
            return [log for log in logs if log is not None]
        sums = {name: totals[name] for name in self.objective.statistics}
        return self.objective.logging_outputs(sums, int(totals["batches"]))
