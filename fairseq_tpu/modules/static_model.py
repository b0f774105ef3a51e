"""A copy of a model's module tree that passes may rewrite. It shares the model's weights."""

import copy
import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.separate_weights import SeparateWeights

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Allows(enum.Flag):
    """The shortcuts that are safe with a module class."""

    NOTHING = 0
    REPLAY = enum.auto()
    """Its forward depends on no Python value that changes, and draws from no host generator."""
    PACKING = enum.auto()
    """It mixes no two places of a row, other than through fairseq's attention."""
    DEFERRED_LOGITS = enum.auto()
    """It only hands the logits on, so the loss may compute them, a part at a time."""
    SHARED_DRAWS = enum.auto()
    """It runs nothing twice in the hope of the same dropout."""
    ALL = REPLAY | PACKING | DEFERRED_LOGITS | SHARED_DRAWS


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype = torch.float32
    """What matmuls and convolutions compute in."""
    longest: int = 0
    packed: bool = False
    masked_lm: bool = False
    """Whether the loss wants scores for the masked positions alone."""
    sparse_tables: bool = False
    """Whether the optimizer leaves alone the rows of a table that were not looked up."""


@dataclass
class Gate:
    """A layer that layer drop may skip."""

    stack: str
    probability: float
    shared: bool
    """Whether all replicas make the same draw."""
    parameters: set[int] = field(default_factory=set)


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    if id(module) not in copies:
        # Not copy.copy: weight norm and some models' __getattr__ get in its way.
        clone = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(clone)[name] = copy.copy(value) if type(value) in _CONTAINERS else value
        for name, child in module._modules.items():
            clone._modules[name] = child if child is None else _copy_tree(child, copies)
    return copies[id(module)]


_CONTAINERS = {dict, set, type(nn.Module()._forward_hooks)}


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(module)[name] = MethodType(function, module)


class StaticModel:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.root: Any = _copy_tree(model, {})
        self.settings = settings
        self.inputs: dict[str, Tensor] = {}
        """The batch being traced, and the update's knobs, for rewritten forwards to read."""
        self.unused_draws: dict[torch.Size, list[tuple[Tensor, int]]] = {}
        """Per shape, random numbers of the current trace that a dropout may still use."""
        self.running_sums: dict[int, Tensor] = {}
        """By a weight's id, the gradient of the update's earlier batches. Whoever takes one out
        must include it in that weight's gradient, and name its loss in `carrier`."""
        self.carrier: Any = None
        """The `grad_fn` of the loss whose gradient includes a running sum."""
        self.gates: list[Gate] = []
        self.knobs: dict[str, Callable[[int], float]] = {}
        """Numbers that change with the update count, and so must enter as tensors."""
        self.phase_starts: list[int] = []
        """The update counts at which the operations themselves change."""
        self.tables: list[Tensor] = []
        """Weights taken out of the tree, to be looked up before the forward pass."""
        self.separate = SeparateWeights()
        self.flops = 0
        """What the rewritten matmuls of the current trace ask for, their gradients included."""
        self.recomputed: list[nn.Module] = []
        self.recomputes = False
        self.verdicts: dict[nn.Module, Allows] = {}
        """What a module allows, where that is not what its class does."""
        self.unknown: set[str] = set()
        """The names of module classes that do not allow everything."""
        self._allowed: dict[str, Allows] = {}
        self.cropped: set[nn.Module] = set()
        """Modules that see their input in windows, of which the first is its start."""

    def restrict(self, name: str, allows: Allows) -> None:
        self.unknown.add(name)
        self._allowed[name] = self._allowed.get(name, Allows.ALL) & allows

    def against(self, shortcut: Allows) -> list[str]:
        """The names of the classes that do not allow it."""
        return sorted(
            n for n in self.unknown if shortcut not in self._allowed.get(n, Allows.NOTHING)
        )

    def allows(self, shortcut: Allows) -> bool:
        return not self.against(shortcut)

    def named(self, kind: type[ModuleT], exact: bool = True) -> list[tuple[str, Any]]:
        """A subclass may compute something else, so by default it does not count."""
        return [
            (name, module)
            for name, module in self.root.named_modules()
            if (type(module) is kind if exact else isinstance(module, kind))
        ]

    def each(self, kind: type[ModuleT], exact: bool = True) -> list[Any]:
        return [module for _, module in self.named(kind, exact)]

    def count_products(self, products: int) -> None:
        self.flops += products * (6 if torch.is_grad_enabled() else 2)

    def phase(self, num_updates: int) -> int:
        return sum(start <= num_updates for start in self.phase_starts)

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.root.parameters() if parameter.requires_grad]

    def fixed(self) -> list[Tensor]:
        frozen = (parameter for parameter in self.root.parameters() if not parameter.requires_grad)
        return [*frozen, *self.root.buffers()]

    @contextmanager
    def given(
        self, originals: Sequence[Tensor], values: Sequence[Tensor], inputs: dict[str, Tensor]
    ) -> Iterator[None]:
        """Let `values` stand wherever the tree holds `originals`, so tied weights stay tied."""
        self.inputs = inputs
        with substituted(self.root, originals, values):
            try:
                yield
            finally:
                self.inputs, self.unused_draws, self.running_sums = {}, {}, {}


def substitute(
    root: nn.Module, originals: Sequence[Tensor], values: Sequence[Tensor]
) -> list[tuple[Any, str, Tensor]]:
    """Returns each place that changed, with what it held."""
    value_of = {id(original): value for original, value in zip(originals, values, strict=True)}
    tables: list[Any] = [t for m in root.modules() for t in (m._parameters, m._buffers)]
    places = [(t, name, old) for t in tables for name, old in t.items() if id(old) in value_of]
    for table, name, old in places:
        table[name] = value_of[id(old)]
    return places


@contextmanager
def substituted(
    root: nn.Module, originals: Sequence[Tensor], values: Sequence[Tensor]
) -> Iterator[None]:
    places = substitute(root, originals, values)
    try:
        yield
    finally:
        for table, name, old in places:
            table[name] = old
