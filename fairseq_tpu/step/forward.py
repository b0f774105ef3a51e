"""One replica's forward pass, and the graph that validates with it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.shapes import round_up
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.feeding.groups import Group, Turn, unpack_counts
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.step.device_state import Weights
from fairseq_tpu.step.gpu_habits import InTrace, numbers_stay_on_devices
from fairseq_tpu.step.guards import Guards
from fairseq_tpu.step.logged import Template
from fairseq_tpu.step.reads import Reads
from fairseq_tpu.step.snapshot import Snapshot
from fairseq_tpu.tasks.source import COUNTS
from fairseq_tpu.xla.program import Policy, Traced

KNOB = "knob."
"""Before the name of an input that is the same on every device."""


@dataclass
class Note:
    """What a graph gives beyond its usual outputs: changed state, and then the logging output."""

    holders: list[int] = field(default_factory=list)
    template: Template | None = None
    count: int = 0
    reached: Any = None
    """Which weights get a gradient."""


@dataclass
class Replica:
    """One replica's part of a trace."""

    trained: list[Tensor]
    batch: dict[str, Tensor]
    scores: dict[str, Any] = field(default_factory=dict)
    note: Note = field(default_factory=Note)
    further: list[Tensor] = field(default_factory=list)
    outdated: Callable[[], str | None] | None = None

    def finish(self, outputs: list[Tensor]) -> Traced:
        self.note.count = len(self.further)
        return Traced(outputs + self.further, self.note, self.outdated)


Logged = tuple[Template, list[Tensor]]
"""A turn's logging outputs, packed."""


class Forward:
    def __init__(
        self,
        static: StaticModel,
        objective: Objective,
        weights: Weights,
        replicas: int,
        policy: Policy,
    ) -> None:
        self.static, self.objective, self.weights = static, objective, weights
        self.devices, self.replicas, self.policy = weights.devices, replicas, policy
        self.lanes = round_up(replicas, self.devices.count)
        """The replicas, and after them the devices that idle in a step's last turn."""
        self.columns = tuple(dict.fromkeys((*objective.statistics, *COUNTS, "teraflops")))
        """What a tally holds for each replica."""
        self.has_own_code = static.has_own_code
        """Then the trainer runs the model's hooks, on the original."""
        self._has_effects: set[bool] = set()
        """The values of `training` whose latest trace has changed a Python value."""
        self.magnitudes: dict[tuple[str, int], float] = {}
        """Of the Python numbers that the latest trace for training may have read."""
        self.num_updates = 0
        self._evaluate = policy.program("validation", self.trace_validation, self.devices)

    def upload(self, group: Group) -> Group:
        group.turns = [
            dict(zip(turn, self.devices.upload_rows(list(turn.values())), strict=True))
            for turn in group.turns
        ]
        return group

    def knobs(self, **others: np.ndarray) -> dict[str, Tensor]:
        values = {
            name: np.array([knob(self.num_updates)]) for name, knob in self.static.knobs.items()
        }
        values.update(others)
        tensors = [torch.from_numpy(value.astype(np.float32)) for value in values.values()]
        uploaded = self.devices.upload(tensors) if tensors else []
        return {KNOB + name: tensor for name, tensor in zip(values, uploaded, strict=True)}

    def turn_of(self, replicas: Any) -> int:
        """Which of a device's replicas these are."""
        return min(replicas) // self.devices.count

    def _own_batch(self, inputs: Turn) -> dict[str, Tensor]:
        batch = {
            name.removeprefix(KNOB): self.devices.enter(tensor)
            if name.startswith(KNOB)
            else self.devices.enter(tensor, 0)[0]
            for name, tensor in inputs.items()
        }
        if "gates" in batch:
            batch["gates"] = batch["gates"].index_select(0, batch["replica"][None])[0]
        if self.has_own_code:  # Many of torch's functions take no other integers.
            batch = {k: x.long() if x.dtype == torch.int32 else x for k, x in batch.items()}
        return unpack_counts(batch)

    @contextlib.contextmanager
    def on_one_replica(
        self, state: list[Tensor], inputs: Turn, training: bool
    ) -> Iterator[Replica]:
        """In a trace: give the model one replica's weights."""
        static, weights = self.static, self.weights
        in_tree, count = len(weights.trained) + len(weights.host_fixed), weights.stacks.count
        originals = weights.host_trained + weights.host_fixed
        tensors = weights.whole_on_each_device(state[:in_tree])
        tensors[count:] = (
            [x.clone() for x in tensors[count:]] if self.has_own_code else tensors[count:]
        )
        looked_up = weights.separate.look_up(state[in_tree:], inputs)
        for weight, tensor in zip(weights.host_trained, tensors, strict=False):
            tensor.requires_grad_(training and weight.requires_grad)
            for hook in (weight._backward_hooks or {}).values() if tensor.requires_grad else ():
                tensor.register_hook(hook)
        trained = [*tensors[:count], *(x.requires_grad_(training) for x in looked_up.values())]
        own = Replica(trained, self._own_batch(inputs) | looked_up)
        static.updates, reads, guarded = self.num_updates, Reads(), not static.allows(Allows.REPLAY)
        if not self.has_own_code:
            static.original.train(training)
            static.original.set_num_updates(self.num_updates)
        with static.given(originals, tensors, own.batch) as standing_in:
            before = Snapshot(static.roots() if self.has_own_code else ())
            try:
                noting = reads.noting() if guarded else contextlib.nullcontext()
                with torch.set_grad_enabled(training), noting:
                    yield own
                changed = standing_in.changed()
            finally:
                effect = before.forget_tensors() if self.has_own_code else None
        self._add_further_outputs(own, changed, state)
        if guarded:
            roots = [static.original, self.objective.criterion]
            hooks = [weight._backward_hooks for weight in weights.host_trained]
            guards = Guards(reads, [*roots, hooks], [*originals, *static.tables])
            own.outdated = (lambda: effect) if effect else self._guard(guards)
            (self._has_effects.add if effect else self._has_effects.discard)(training)
            self.magnitudes = guards.magnitudes if training else self.magnitudes

    def restorer(self, training: bool) -> Callable[[], None]:
        """For each turn of a step, since all replicas begin it with the same Python values."""
        if training not in self._has_effects:
            return lambda: None
        return Snapshot([self.static.original, self.objective.criterion]).restore

    def _guard(self, guards: Guards) -> Callable[[], str | None]:
        trained = self.weights.host_trained
        thawed = [weight.requires_grad for weight in trained]
        return lambda: (
            guards.changed()
            or ("requires_grad" if [weight.requires_grad for weight in trained] != thawed else None)
        )

    def _add_further_outputs(
        self, own: Replica, changed: dict[int, Tensor], state: list[Tensor]
    ) -> None:
        weights, real = self.weights, own.batch["real"]
        for index, new in sorted(changed.items()):
            if index < weights.stacks.count:
                raise UnsupportedError("its forward pass changes a weight that is being trained")
            own.note.holders.append(holder := weights.holder_of(index))
            old = weights.enter(holder, state[holder])[index]
            own.further.append(weights.leave(holder, [torch.where(real > 0, new.detach(), old)]))
        if self.objective.logs:
            own.note.template, tensors = Template.pack(own.scores["logged"], real, self.devices)
            own.further += tensors

    def score(self, own: Replica) -> dict[str, Any]:
        static, batch = self.static, own.batch
        static.flops = 0
        with contextlib.ExitStack() as stack:
            # Our passes cast for themselves; autocast reaches the modules that they leave alone.
            bf16 = static.settings.dtype == torch.bfloat16
            stack.enter_context(torch.autocast("xla", torch.bfloat16, bf16, cache_enabled=False))
            if self.has_own_code:
                modules = (module for root in static.roots() for module in root.modules())
                classes = {kind for module in modules for kind in type(module).__mro__}
                stack.enter_context(numbers_stay_on_devices(classes))
                stack.enter_context(InTrace(self.devices))
            scores = self.objective(static, batch)
        counts = {name: batch[name] * batch["real"] for name in COUNTS if self.objective.logs}
        own.scores = {**batch, **counts, **scores}
        own.scores["teraflops"] = own.scores["real_share"] * (static.flops / 1e12)
        return own.scores

    def tally(self, scores: dict[str, Tensor]) -> Tensor:
        """In a trace: [1, replica, column], zero but for this device's replica."""
        row = torch.stack([scores[name].detach().float().reshape(()) for name in self.columns])
        replica = scores["replica"]
        own = torch.arange(self.lanes, dtype=replica.dtype, device=replica.device) == replica
        return torch.where(own[None, :, None], row, 0.0)

    def take_further(self, outputs: list[Tensor], note: Note, turn: int | None) -> Logged | None:
        """Removes them from `outputs`. The state is that of `turn`, or of nobody."""
        further = [outputs.pop() for _ in range(note.count)][::-1]
        if turn is not None:
            self.weights.replace(dict(zip(note.holders, further, strict=False)), turn)
        return (note.template, further[len(note.holders) :]) if note.template else None

    def trace_validation(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        with self.on_one_replica(state, inputs, training=False) as own:
            scores = self.score(own)
        devices = self.devices
        details = [devices.leave(scores[name][None]) for name in self.objective.details]
        tally = devices.lay_out(devices.leave(self.tally(scores)).sum(dim=0))
        return own.finish([tally, *details])

    def start_evaluation(self, inputs: Turn, turn: int = 0) -> tuple[list[Tensor], Logged | None]:
        outputs = self._evaluate(self.weights.all(turn), {**inputs, **self.knobs()})
        return outputs, self.take_further(outputs, self._evaluate.note, turn)

    def evaluate(self, inputs: Turn, turn: int = 0) -> tuple[np.ndarray, list[Tensor], list[Any]]:
        """The tally, the objective's details with a first axis of devices, and its own logs."""
        (tally, *details), logged = self.start_evaluation(inputs, turn)
        (values,) = self.devices.download([tally])
        logs = logged[0].unpack(self.devices.download(logged[1])) if logged else []
        return values.double().numpy(), list(map(self.devices.download_rows, details)), logs

    def validation_has_changed(self) -> bool:
        """Whether any value may be other than when it was traced. The model must be in `eval`."""
        return self.weights.has_changed_state or self._evaluate.is_outdated()

    def totals(self, tally: np.ndarray) -> dict[str, float]:
        return dict(zip(self.columns, tally.sum(axis=0).tolist(), strict=True))

    def logging_outputs(self, totals: dict[str, float], logs: list[Any]) -> list[dict[str, Any]]:
        """As from a stock criterion."""
        if self.objective.logs:
            return [own for own in logs if own is not None]
        sums = {name: totals[name] for name in self.objective.statistics}
        return self.objective.logging_outputs(sums, int(totals["batches"]))
