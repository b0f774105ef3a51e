"""The module names of release 6ee4ac3 that have moved. They stay importable, and effective.

Every Python process imports this, so it imports the rest of the package only on demand.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOVED = {
    "batching.plan": "batching.deal",
    "criterions.ctc": "families.speech.ctc",
    "criterions.masked_lm": "families.masked_lm.objective",
    "criterions.wav2vec": "families.wav2vec2.contrastive",
    "dlrm": "families.dlrm",
    "dlrm.criterion": "families.dlrm.criterion",
}


def _registry() -> Any:
    return importlib.import_module("fairseq_tpu.family")


def _extensions() -> Any:
    """The family that holds what is added through the old lists."""
    registry, name = _registry(), "extensions"
    if all(family.name != name for family in registry.families()):
        registry.register_family(registry.Family(name))
    return next(family for family in registry.families() if family.name == name)


class _Objectives(ModuleType):
    def __init__(self, name: str) -> None:
        from collections import ChainMap

        super().__init__(name)
        self.objective_for = _registry().objective_for
        built_in = {
            key if isinstance(key, str) else key[0]: objective
            for family in _registry().families()
            for key, objective in family.objectives.items()
        }
        self.OBJECTIVES = ChainMap(_extensions().objectives, built_in)


class _KnownClasses(set):
    """A set whose members allow everything."""

    def __init__(self) -> None:
        families = _registry().families()
        super().__init__(kind for family in families for kind in family.modules)

    def update(self, *groups: Any) -> None:
        kinds = [kind for group in groups for kind in group]
        super().update(kinds)
        _extensions().modules.update(dict.fromkeys(kinds, _registry().Allows.ALL))

    def add(self, kind: type) -> None:
        self.update([kind])

    def __ior__(self, kinds: Any) -> Any:  # type: ignore[misc]
        self.update(kinds)
        return self

    def discard(self, kind: Any) -> None:
        super().discard(kind)
        _extensions().modules[kind] = _registry().Allows.NOTHING

    remove = discard


class _Known(ModuleType):
    @property
    def KNOWN(self) -> set[type]:
        return vars(self).setdefault("_known", _KnownClasses())

    @KNOWN.setter
    def KNOWN(self, kinds: set[type]) -> None:
        self.KNOWN.update(kinds - self.KNOWN)


class _Passes(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.make_static = _registry().make_static

    @property
    def PASSES(self) -> tuple[Any, ...]:
        return tuple(rewrite for _, rewrite in _registry().ordered_passes())

    @PASSES.setter
    def PASSES(self, passes: tuple[Any, ...]) -> None:
        """A new pass runs just before the stage of the known one that follows it."""
        stages = {rewrite: stage for stage, rewrite in _registry().ordered_passes()}
        for family in _registry().families():
            for stage, own in family.passes.items():
                family.passes[stage] = [rewrite for rewrite in own if rewrite in passes]
        following = max(stages.values()) + 1
        for rewrite in reversed(passes):
            following = stages.get(rewrite, following - 0.001)
            if rewrite not in stages:
                own = _extensions().passes
                own[following] = [*own.get(following, ()), rewrite]


_LISTS = {"criterions.registry": _Objectives, "modules.known": _Known, "modules.passes": _Passes}


class _Finder:
    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        known = package == __package__ and (rest in _MOVED or rest in _LISTS)
        return ModuleSpec(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _LISTS.get(spec.name.partition(".")[2], ModuleType)(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if moved := _MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{moved}")


def forward_old_names() -> None:
    # First, or a module below a moved package would be loaded a second time, under its old name.
    sys.meta_path.insert(0, _Finder())
