"""What is particular to a model, said in one place, and the lookups in all that are registered."""

import enum
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.models import MODEL_REGISTRY, BaseFairseqModel, FairseqDecoder, FairseqEncoder
from fairseq.tasks import TASK_REGISTRY
from torch import nn

import fairseq_tpu
from fairseq_tpu.criterions.as_written import AsWritten
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.own_step import OwnStep
from fairseq_tpu.data.sources.source import Source
from fairseq_tpu.data.sources.tokens import token_source
from fairseq_tpu.errors import Reasons
from fairseq_tpu.modules.static_model import Allows, Settings, StaticModel

_OUTER = (BaseFairseqModel, FairseqDecoder, FairseqEncoder)
_SETTING_UP = (
    *("__", "build_", "add_args", "set_num_updates", "max_positions", "hub_models"),
    *("upgrade_state_dict", "state_dict", "load_state_dict", "_load_from", "remove_pretraining"),
)

Pass = Callable[[StaticModel], None]
SourceFactory = Callable[[Any, Any, Any, bool], Source]
"""From the task, the data set, the model, and whether it is for training."""


class Stage(enum.IntEnum):
    """When a pass runs. Within a stage the order must not matter, and `make_static` checks that."""

    PREPARE = 1
    """Take off fairseq's wrappers, swap modules, and declare knobs and phases."""
    CHECK = 2
    """Refuse what cannot run. From here on `static.allows` has its answers."""
    REWRITE = 3
    """Give a module another method."""
    REFINE = 4
    """Replace or wrap what another pass has rewritten."""
    RECOMPUTE = 5
    """Wrap the layers whose activations are computed again in the backward pass."""
    GATE = 6
    """Wrap the layers that layer drop may skip."""


@dataclass
class Family:
    name: str
    tasks: dict[str, type] = field(default_factory=dict)
    """Subclasses that take the place of fairseq's tasks, by their `--task`."""
    sources: dict[type, SourceFactory] = field(default_factory=dict)
    """By a task's class, for its subclasses too."""
    objectives: dict[str | tuple[str, type | str], type[Objective]] = field(default_factory=dict)
    """By `--criterion`, or by that and the model's class or registered name."""
    passes: dict[Stage, Sequence[Pass]] = field(default_factory=dict)
    """By their `Stage`."""
    modules: dict[type, Allows] = field(default_factory=dict)
    """What each class allows. A subclass may compute something else, and is not covered."""


@functools.cache
def families() -> list[Family]:
    """Ours first. Where two claim the same thing, the later one holds."""
    package = importlib.import_module("fairseq_tpu.families")
    modules = (f"{package.__name__}.{name}.family" for name in package.BUILT_IN)
    return [importlib.import_module(name).FAMILY for name in modules]


def register_family(family: Family) -> None:
    if any(known.name == family.name for known in families()):
        raise ValueError(f"a family named {family.name!r} is registered already")
    if strays := [stage for stage in family.passes if not isinstance(stage, Stage)]:
        raise ValueError(f"the passes of {family.name!r} are keyed by {strays}, not by a Stage")
    families().append(family)
    if fairseq_tpu.is_active():
        with_our_tasks(TASK_REGISTRY)


def with_our_tasks(registry: dict[str, type]) -> dict[str, type]:
    for family in families():
        registry.update(family.tasks)
    return registry


def adopt(task: Any) -> None:
    """Give a user's subclass of a stock task what ours adds to it, where a run depends on that."""
    for ours in (kind for family in families() for kind in family.tasks.values()):
        wanted = getattr(ours, "serves_subclasses", False) and isinstance(task, ours.__bases__[-1])
        if wanted and type(task) not in ours.__mro__ and not isinstance(task, ours):
            kind = type(task)
            task.__class__ = type(kind.__name__, (kind, ours), {"__module__": kind.__module__})


def source_for(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    """A task may offer its own with `batch_source`."""
    if hasattr(task, "batch_source"):
        return task.batch_source(dataset, model, training)
    known = {kind: make for family in families() for kind, make in family.sources.items()}
    make = next((known[kind] for kind in type(task).__mro__ if kind in known), token_source)
    return make(task, dataset, model, training)


def _objectives() -> Iterator[tuple[str, type | None, type[Objective]]]:
    for family in reversed(families()):
        for key, objective in family.objectives.items():
            name, model = (key, None) if isinstance(key, str) else key
            yield name, MODEL_REGISTRY.get(model, model), objective


def acts_as(module: Any, kind: Any, but: tuple[str, ...] = ()) -> bool:
    """Whether it is of that class, or of a subclass that replaces no computation `but` these."""
    if not (isinstance(kind, type) and isinstance(module, kind)):
        return False
    names = {
        name for base in type(module).__mro__ if base not in kind.__mro__ for name in vars(base)
    }
    return not any(hasattr(kind, name) for name in names if not name.startswith(_SETTING_UP + but))


def _nearest_objective(criterion: Any, model: Any) -> tuple[type, type[Objective]] | None:
    """That of the criterion's class, or else of its nearest base."""
    for base in type(criterion).__mro__:
        for name, kind, objective in _objectives():
            if base is CRITERION_REGISTRY.get(name) and (
                kind is None or acts_as(model, kind, objective.calls)
            ):
                return base, objective
    return None


def runs_as_written(criterion: Any, model: Any) -> bool:
    """Not if it has an objective, or only sets up a criterion that has one in another way."""
    if (nearest := _nearest_objective(criterion, model)) is None:
        return True
    between = (kind for kind in type(criterion).__mro__ if kind not in nearest[0].__mro__)
    names = {name for kind in between for name in vars(kind) if not name.startswith("__")}
    hooked = criterion._forward_hooks or criterion._forward_pre_hooks
    return bool(hooked or names - {"add_args", "build_criterion"})


def objective_for(criterion: Any, model: Any, task: Any = None) -> Objective:
    """With a `task`, its `train_step` is traced."""
    base, kind = _nearest_objective(criterion, model) or (object, None)
    if kind is not None and task is None and not runs_as_written(criterion, model):
        return kind(criterion, model)
    needed = kind is not None and not kind.stock_is_static
    args = criterion, model, (base, kind(criterion, model)) if kind and needed else None
    return AsWritten(*args) if task is None else OwnStep(task, *args)


def _note_unknown(static: StaticModel) -> None:
    known = {kind: allows for family in families() for kind, allows in family.modules.items()}
    for module in static.root.modules():
        allows = static.verdicts.get(module, known.get(type(module)))
        if allows is None:
            # Logits come out of an encoder or a decoder, so a part within one never sees them.
            outer = module is static.root or any(isinstance(x, _OUTER) for x in module.modules())
            allows = Allows.NOTHING if outer else Allows.DEFERRED_LOGITS
        if allows != Allows.ALL:
            static.restrict(type(module).__name__, allows)


def ordered_passes() -> list[tuple[Stage, Pass]]:
    staged = [
        (stage, rewrite)
        for family in families()
        for stage, rewrites in family.passes.items()
        for rewrite in rewrites
    ]
    return sorted([(Stage.CHECK, _note_unknown), *staged], key=lambda pair: pair[0])


def _overrides(static: StaticModel) -> Iterator[tuple[tuple[nn.Module, str], Any]]:
    for module in static.root.modules():
        for name, value in vars(module).items():
            if type(value) is MethodType:
                yield (module, name), value


def make_static(model: nn.Module, settings: Settings) -> StaticModel:
    static = StaticModel(model, settings)
    claims: dict[Any, Any] = {place: (value, None, None) for place, value in _overrides(static)}
    reasons = Reasons()
    for stage, rewrite in ordered_passes():
        with reasons.about():
            rewrite(static)
        for place, value in _overrides(static):
            before, when, other = claims.get(place, (None, None, None))
            if value is before:
                continue
            if when == stage and other is not rewrite:
                raise RuntimeError(
                    f"{other.__name__} and {rewrite.__name__} both replace "
                    f"{type(place[0]).__name__}.{place[1]}; give the one that holds a later Stage"
                )
            claims[place] = value, stage, rewrite
    reasons.raise_any()
    return static
