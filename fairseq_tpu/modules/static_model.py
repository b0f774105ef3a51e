"""A copy of a model's module tree that passes may rewrite. It shares the model's weights."""

import copy
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.separate_weights import SeparateWeights
from fairseq_tpu.modules.sequences import Sequences
from fairseq_tpu.user_code.foreign import MODULE_INTERNALS, is_foreign
from fairseq_tpu.user_code.places import Place, Substitution, loose_places, registered_places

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
    """Whether any batch will be."""
    longest_example: int | None = None
    """In a packed row, if that is known."""
    masked_lm: bool = False
    """Whether the loss wants scores for the masked positions alone."""
    sparse_tables: bool = False
    """Whether the optimizer leaves alone the rows of a table that were not looked up."""
    criterion: nn.Module | None = None
    """It may have weights and state too."""
    around: Allows = Allows.ALL
    """What the criterion and the task allow."""
    optimized: frozenset[int] | None = None
    """The ids of the optimizer's weights, which a hook may freeze for a while."""
    learned: dict[Any, Any] = field(default_factory=dict)
    """What passes find out in the probe's shape, to use in the others."""
    plain_dropout: bool = False
    """Whether all dropout must go through torch's function, for which the probe has a stand-in."""


@dataclass
class Gate:
    """A layer that layer drop may skip."""

    stack: str
    probability: Callable[[], float]
    shared: bool
    """Whether all replicas make the same draw."""
    parameters: set[int] = field(default_factory=set)


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    if id(module) not in copies:
        # Not copy.copy: weight norm and some models' __getattr__ get in its way.
        clone = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(clone)[name] = copy.copy(value) if name in MODULE_INTERNALS else value
        for name, child in module._modules.items():
            clone._modules[name] = child if child is None else _copy_tree(child, copies)
    return copies[id(module)]


def _structure(module: nn.Module) -> list[Any]:
    return [*module._modules.values(), *module._forward_hooks, *module._forward_pre_hooks]


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(module)[name] = MethodType(function, module)


class StaticModel:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        copies: dict[int, nn.Module] = {}
        self.original: Any = model
        self.root: Any = _copy_tree(model, copies)
        self._twins = [(x, copies[id(x)], dict(vars(x)), _structure(x)) for x in model.modules()]
        """Each module, its copy, and its attributes and structure at the time of copying."""
        self.updates = 0
        """How many have been made. Use it only where `phase_starts` says that it matters."""
        self.settings = settings
        self.inputs: dict[str, Any] = {}
        """The batch being traced, and the update's knobs, for rewritten forwards to read."""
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
        """The layers of `--checkpoint-activations`."""
        self.rewriting: Callable[[], Any] = nullcontext
        """Puts the table of operations in force again, for a layer that is recomputed."""
        self.verdicts: dict[nn.Module, Allows] = {}
        """What a module allows, where that is not what its class does."""
        self._allowed: dict[str, Allows] = {}
        """By their names, the module classes that do not allow everything."""

    def sequences(self, side: str) -> Sequences:
        return Sequences(self.inputs, side)

    def original_of(self, twin: nn.Module) -> Any:
        return next(module for module, clone, *_ in self._twins if clone is twin)

    def restrict(self, name: str, allows: Allows) -> None:
        self._allowed[name] = self._allowed.get(name, Allows.ALL) & allows

    def against(self, shortcut: Allows) -> list[str]:
        """The names of the classes that do not allow it."""
        return sorted(name for name, allows in self._allowed.items() if shortcut not in allows)

    def allows(self, shortcut: Allows) -> bool:
        return shortcut in self.settings.around and not self.against(shortcut)

    @property
    def has_own_code(self) -> bool:
        """Whether anything runs that is not ours or known to us, be it vouched for or not."""
        foreign = any(is_foreign(type(module)) for module in self.original.modules())
        return foreign or not self.allows(Allows.REPLAY)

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

    def knobs_at(self, updates: int) -> dict[str, Tensor]:
        values = {name: float(knob(updates)) for name, knob in self.knobs.items()}
        return {name: torch.tensor([x], dtype=torch.float32) for name, x in values.items()}

    def autocast(self) -> torch.autocast:
        """Our passes cast for themselves; this reaches the modules that they leave alone."""
        bf16 = self.settings.dtype == torch.bfloat16
        return torch.autocast("xla", torch.bfloat16, bf16, cache_enabled=False)

    def phase(self, num_updates: int) -> int:
        return sum(start <= num_updates for start in self.phase_starts)

    def _owners(self) -> nn.Module:
        return nn.ModuleList(x for x in (self.root, self.settings.criterion) if x is not None)

    def roots(self) -> list[Any]:
        return [self.original, *self._owners().children()]

    def _is_trained(self, weight: Tensor) -> bool:
        optimized = self.settings.optimized
        return weight.requires_grad if optimized is None else id(weight) in optimized

    def trained(self) -> list[nn.Parameter]:
        return [weight for weight in self._owners().parameters() if self._is_trained(weight)]

    def _loose_places(self) -> list[Place]:
        modules = (module for root in self.roots() for module in root.modules())
        return loose_places(module for module in modules if is_foreign(type(module)))

    def fixed(self) -> list[Tensor]:
        """What the optimizer leaves alone. The model itself may change it."""
        owners = self._owners()
        found = [*owners.parameters(), *owners.buffers(), *(x for *_, x in self._loose_places())]
        trained = set(map(id, self.trained()))
        return list({id(x): x for x in found if id(x) not in trained}.values())

    def names(self) -> dict[int, str]:
        """By a tensor's id."""
        names = {id(x): str(key) for _, key, x in self._loose_places()}
        for root in self._owners().children():
            names |= {id(x): name for name, x in (*root.named_parameters(), *root.named_buffers())}
        return names

    def places(self) -> list[Place]:
        """In the original too, since a hook or the criterion may hold one of its modules."""
        return registered_places(self.roots()) + self._loose_places()

    @functools.cached_property
    def _rewritten(self) -> list[frozenset[str]]:
        """For each copy, the attributes that are its own since the passes."""
        return [
            MODULE_INTERNALS | (_differing(copied, vars(twin)) - {"training"})
            for _, twin, copied, _ in self._twins
        ]

    def _follow_original(self) -> None:
        for (module, twin, _, structure), rewritten in zip(
            self._twins, self._rewritten, strict=True
        ):
            if _structure(module) != structure:
                raise UnsupportedError(
                    f"{type(module).__name__} gets another child or hook during training; "
                    "set those up when the model is built"
                )
            _carry_over(vars(module), vars(twin), _differing(vars(module), vars(twin)) - rewritten)

    @contextmanager
    def given(
        self, originals: Sequence[Tensor], values: Sequence[Tensor], inputs: dict[str, Tensor]
    ) -> Iterator[Substitution]:
        """Let `values` stand for `originals`. The copy has the original's attributes meanwhile."""
        self._follow_original()
        self.inputs = inputs
        before = [dict(vars(twin)) for _, twin, *_ in self._twins]
        try:
            with Substitution(self.places(), originals, values) as substitution:
                yield substitution
        finally:
            self.inputs = {}
        for (module, twin, *_), old in zip(self._twins, before, strict=True):
            _carry_over(vars(twin), vars(module), _differing(old, vars(twin)))


def _differing(a: dict[str, Any], b: dict[str, Any]) -> set[str]:
    return {name for name in a.keys() | b.keys() if a.get(name, a) is not b.get(name, b)}


def _carry_over(source: dict[str, Any], target: dict[str, Any], names: set[str]) -> None:
    for name in names:
        if name in source:
            target[name] = source[name]
        else:
            target.pop(name, None)
