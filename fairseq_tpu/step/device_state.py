"""The weights and optimizer state on the devices. The host's copies are for checkpoints."""

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq_tpu.config.job import XlaSettings
from fairseq_tpu.modules.precision import read_in_bf16
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.optim.rules import Rule, Slots
from fairseq_tpu.optim.stock_state import read_state, write_state
from fairseq_tpu.step.stacks import Stacks, group_by_shape
from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.splits import Placed
from fairseq_tpu.xla.tracing import enter, lay_out, leave


class Spread(enum.Enum):
    """How the trained weights lie on the devices."""

    WHOLE = enum.auto()
    GATHERED = enum.auto()
    """In shards, which each forward pass gathers."""
    COPIED = enum.auto()
    """In shards, and the optimizer leaves a whole copy for the next update's forward passes."""

    @classmethod
    def of(cls, settings: XlaSettings, static: StaticModel, devices: Devices) -> "Spread":
        if devices.count == 1 or not (settings.shard_optimizer or settings.shard_weights):
            return cls.WHOLE
        if settings.shard_weights or settings.one_graph:
            return cls.GATHERED
        # In fp32 a copy would save nothing over weights that stay whole.
        return cls.COPIED if read_in_bf16(static) else cls.WHOLE


class ModelState(NamedTuple):
    """What a forward pass reads."""

    trained: list[Any]
    """In stacks."""
    fixed: list[Any]
    tables: list[Any]
    """Those of `SeparateWeights`."""


class Weights:
    """Stacks of trained weights, and then the fixed tensors.

    Each of those is a device buffer. A model may change a fixed tensor, and each replica then has
    its own value, as on GPUs. XLA is told that all have the same, so a download gives replica 0's.
    """

    def __init__(
        self,
        static: StaticModel,
        devices: Devices,
        spread: Spread = Spread.WHOLE,
        rules: Sequence[Rule] = (),
        micro_steps: int = 1,
    ) -> None:
        self.devices = devices
        self.host_trained: list[Tensor] = list(static.trained())
        self.host_fixed = static.fixed()
        places = {id(x): n for n, rule in enumerate(rules) for x in rule.group["params"]}
        self.rules = [places.get(id(weight), 0) for weight in self.host_trained]
        """For each trained weight, the number of its rule."""
        shapes = [weight.shape for weight in self.host_trained]
        rounded = set() if spread is Spread.WHOLE else read_in_bf16(static)
        narrow = [id(weight) in rounded for weight in self.host_trained]
        groups = group_by_shape(shapes, list(zip(self.rules, narrow, strict=True)))
        self.stacks = Stacks(shapes, groups, devices, spread is not Spread.WHOLE)
        self._travel_as = [
            torch.bfloat16 if narrow[group[0]] else torch.float32 for group in groups
        ]
        self.splits = self.stacks.splits if spread is Spread.GATHERED else [None] * len(groups)
        """How each stack lies when a forward pass gets it."""
        self.copies: list[Array] = []
        if spread is Spread.COPIED:
            stacks = self.stacks.join([weight.detach() for weight in self.host_trained])
            self.copies = devices.upload(list(map(Tensor.to, stacks, self._travel_as)))
        self._stack_of = {n: place for place, group in enumerate(self.stacks.groups) for n in group}
        self.trained = self.stacks.upload(self.host_trained)
        fixed = devices.upload(self.host_fixed)
        self.fixed = [list(fixed) for _ in range(micro_steps)]
        """For each of the replicas that a device works through in turn."""
        self._changed: set[int] = set()
        self.separate = static.separate

    @property
    def has_changed_state(self) -> bool:
        return bool(self._changed)

    def changed_fixed(self) -> list[Tensor]:
        return [self.host_fixed[index] for index in sorted(self._changed)]

    def state(self, micro_step: int = 0) -> ModelState:
        return ModelState(
            self.copies or self.trained, self.fixed[micro_step], self.separate.tensors
        )

    def gather(self, stacks: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """In a trace: sharded stacks by their places, each whole and rounded before it travels."""
        # Rounded on each device, since XLA would move a mere cast behind the gathering.
        rounded = {
            place: Placed(enter(stack, split).to(self._travel_as[place]), split)
            for place, stack in stacks.items()
            if self._travel_as[place] != stack.dtype
            for split in [self.stacks.splits[place]]
        }
        return lay_out({**stacks, **leave(rounded)})

    def buffer_of(self, index: int) -> int:
        """For an index among the trained and then the fixed tensors."""
        return self._stack_of.get(index, index - self.stacks.count + len(self.trained))

    def buffers(self, state: ModelState) -> dict[int, Any]:
        return dict(enumerate([*state.trained, *state.fixed]))

    def whole(self, buffers: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """In a trace: the same device buffers, none of them in shards."""
        splits = dict(enumerate(self.splits))
        return {
            **buffers,
            **self.gather({n: x for n, x in buffers.items() if splits.get(n) is not None}),
        }

    def members(self, buffer: int, whole: Tensor) -> dict[int, Tensor]:
        """In a trace: one replica's view of each tensor in a device buffer, by its index."""
        stacks, local = self.stacks, enter(whole)
        if (fixed := buffer - len(self.trained)) >= 0:
            return {stacks.count + fixed: local}
        group = stacks.groups[buffer]
        local = local.to(self.host_trained[group[0]].dtype)
        members = local.unbind() if len(group) > 1 else [local]
        return {index: member.detach() for index, member in zip(group, members, strict=True)}

    def on_one_device(self, whole: Mapping[int, Tensor]) -> list[Tensor]:
        """In a trace: one replica's view of each trained and then each fixed tensor."""
        found = {n: x for pair in whole.items() for n, x in self.members(*pair).items()}
        return [found[index] for index in range(len(found))]

    def leave(self, members: Mapping[int, Sequence[Tensor]]) -> dict[int, Tensor]:
        """In a trace: the device buffers of these members, each lying as it did."""
        joined = {
            n: torch.stack([*tensors]) if len(tensors) > 1 else tensors[0]
            for n, tensors in members.items()
        }
        splits = dict(enumerate(self.stacks.splits))
        return lay_out({n: Placed(x, splits.get(n)) for n, x in leave(joined, None).items()})

    def replace(self, changed: Mapping[int, Array], micro_step: int) -> None:
        for buffer, array in changed.items():
            if (fixed := buffer - len(self.trained)) >= 0:
                self.fixed[micro_step][fixed] = array
                self._changed.add(fixed)
            elif micro_step == 0:
                self.trained[buffer] = array

    def change(
        self, buffers: Sequence[int], run: Callable[[dict[int, Array]], dict[int, Array]]
    ) -> None:
        """Give `run` those device buffers, once for all replicas that have the same."""
        states = (self.buffers(self.state(micro_step)) for micro_step in range(len(self.fixed)))
        views = [{buffer: state[buffer] for buffer in buffers} for state in states]
        done: dict[tuple[int, ...], dict[int, Array]] = {}
        for micro_step, arrays in enumerate(views):
            if (key := tuple(map(id, arrays.values()))) not in done:
                done[key] = run(arrays)
            self.replace(done[key], micro_step)

    def copy_to_host(self, everything: bool = False) -> None:
        """The host's tensors get new memory; a checkpoint that is being written keeps its own."""
        values = self.stacks.download(self.trained)
        for tensor, value in zip(self.host_trained, values, strict=True):
            tensor.data = value.reshape(tensor.shape)
        self.copy_fixed_to_host(everything)
        self.separate.copy_to_host()

    def copy_fixed_to_host(self, everything: bool = False) -> None:
        fixed = range(len(self.host_fixed)) if everything else sorted(self._changed)
        values = self.devices.download([self.fixed[0][index] for index in fixed])
        for index, value in zip(fixed, values, strict=True):
            self.host_fixed[index].data = value

    def take_from_host(self, before: Sequence[Tensor]) -> None:
        """Upload the tensors that are no longer as they were `before`."""
        now, count = [*self.host_trained, *self.host_fixed], self.stacks.count
        changed = [n for n, old in enumerate(before) if not now[n].detach().equal(old)]
        if any(index < count for index in changed):
            self.trained = self.stacks.upload(self.host_trained)
        for index in (index for index in changed if index >= count):
            (tensor,) = self.devices.upload([now[index]])
            for micro_step in range(len(self.fixed)):
                self.replace({self.buffer_of(index): tensor}, micro_step)


class OptimizerState:
    """Each slot is stacked as its weight is, and `steps` is in the stacks' order."""

    def __init__(self, weights: Weights, rules: Sequence[Rule], settings: XlaSettings) -> None:
        self._weights, self.rules = weights, [rules[number] for number in weights.rules]
        """That of each trained weight."""
        stored = list(map(read_state, self.rules, weights.host_trained))
        self._names = [list(slots) for _, slots in stored]
        slots = [slot for _, of_weight in stored for slot in of_weight.values()]
        starts = list(itertools.accumulate(map(len, self._names), initial=0))
        groups = [
            [starts[index] + offset for index in group]
            for group in weights.stacks.groups
            for offset in range(len(self._names[group[0]]))
        ]
        shapes = [slot.shape for slot in slots]
        self.stacks = Stacks(shapes, groups, weights.devices, settings.shard_optimizer)
        shapes = [weight.shape for weight in weights.host_trained]
        sharded = settings.shard_optimizer
        self.splits = Stacks(shapes, weights.stacks.groups, weights.devices, sharded).splits
        """For each stack of weights, how its step is shared out among the devices."""
        self.slots = self.stacks.upload(slots)
        steps = [stored[index][0] for index in weights.stacks.order]
        (self.steps,) = weights.devices.upload([torch.tensor(steps, dtype=torch.int32)])

    def by_weight(self, slots: Sequence[Tensor]) -> list[Slots]:
        return _named(slots, self._names)

    def by_stack(self, slots: Sequence[Tensor]) -> list[Slots]:
        return _named(slots, [self._names[group[0]] for group in self._weights.stacks.groups])

    def copy_to_host(self) -> None:
        weights = self._weights
        (in_order,) = weights.devices.download([self.steps])
        steps = dict(zip(weights.stacks.order, in_order.tolist(), strict=True))
        slots = self.by_weight(self.stacks.download(self.slots))
        for index, weight in enumerate(weights.host_trained):
            write_state(self.rules[index], weight, steps[index], slots[index])


def _named(slots: Sequence[Tensor], names: Sequence[list[str]]) -> list[Slots]:
    rest = iter(slots)
    return [{name: next(rest) for name in of_weight} for of_weight in names]
