"""Where a model keeps its tensors, so that others can stand in for them."""

import functools
from collections.abc import Iterable, MutableMapping, Sequence
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask
from omegaconf import Container
from torch import Tensor, nn
from torch.utils.data import Dataset

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.user_code.foreign import MODULE_INTERNALS
from fairseq_tpu.user_code.reachable import entries, walk

Place = tuple[Any, Any, Tensor]
"""A dict or a list, a key, and the tensor that was found there."""

_WITHOUT_STATE = (Tensor, FairseqTask, Dataset, Dictionary, Container, Logger)
_CODE = (type, ModuleType, FunctionType, MethodType, functools.partial)


def _is_state(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is None and value.numel() > 0


def _may_hold_state(value: Any) -> bool:
    return not issubclass(type(value), (*_WITHOUT_STATE, *_CODE))


def registered_places(roots: Iterable[nn.Module]) -> list[Place]:
    tables: list[Any] = [
        table
        for root in roots
        for module in root.modules()
        for table in (module._parameters, module._buffers)
    ]
    return [(table, key, x) for table in tables for key, x in table.items() if x is not None]


def loose_places(modules: Iterable[nn.Module]) -> list[Place]:
    """Tensors that are plain attributes, or lie in a list, a dict or an unregistered module."""
    places: list[Place] = []
    kept: list[tuple[str, Any]] = []
    for module in modules:
        attributes = {k: v for k, v in vars(module).items() if k not in MODULE_INTERNALS}
        places += [(vars(module), k, v) for k, v in attributes.items() if _is_state(v)]
        kept += attributes.items()
    for _, owner, held, _ in walk(
        kept, lambda owner, name, value: name[:2] != "__", _may_hold_state
    ):
        if isinstance(owner, nn.Module):
            places += registered_places([owner]) if held is vars(owner) else []
        elif isinstance(held, MutableMapping | list):
            places += [(held, key, value) for key, value in entries(held) if _is_state(value)]
    return places


class Substitution:
    """`values` stand wherever `places` hold `originals`, so tied weights stay tied."""

    def __init__(
        self, places: Iterable[Place], originals: Sequence[Tensor], values: Sequence[Tensor]
    ) -> None:
        self._index = {id(original): index for index, original in enumerate(originals)}
        self._values, self._versions = values, [value._version for value in values]
        self._places = [place for place in places if id(place[2]) in self._index]
        for table, key, old in self._places:
            table[key] = values[self._index[id(old)]]

    def changed(self) -> dict[int, Tensor]:
        """By index, the values that have been changed in place, or replaced, since."""
        pairs = enumerate(zip(self._values, self._versions, strict=True))
        found = {index: value for index, (value, version) in pairs if value._version != version}
        for table, key, old in self._places:
            index, now = self._index[id(old)], table[key]
            if now is self._values[index]:
                continue
            if not isinstance(now, Tensor) or now.shape != old.shape:
                raise UnsupportedError(f"the tensor `{key}` does not keep its shape {[*old.shape]}")
            found[index] = now.to(old.dtype)
        return found

    def __enter__(self) -> "Substitution":
        return self

    def __exit__(self, *unused: Any) -> None:
        for table, key, old in self._places:
            table[key] = old
