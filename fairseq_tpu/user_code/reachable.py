"""Walk the Python values within reach of some objects, and say how each holds others.

An object of a kind that is not understood here is `OPAQUE`, so that none is passed over in silence.
"""

import array
import collections
import contextlib
import datetime
import decimal
import enum
import functools
import gc
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))

_CONSTANT = (
    *(*PLAIN, range, slice, type(...), type(NotImplemented), re.Pattern, decimal.Decimal),
    *(datetime.date, datetime.timedelta, types.CodeType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    type(NamedTuple("Pair", [("first", int)]).first),  # type: ignore[attr-defined]
    *(np.dtype, np.ufunc, type(np.sum), torch.dtype, torch.device, torch.layout),
    *(torch.memory_format, torch.finfo, torch.iinfo, torch.ScriptFunction),
)
_COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
_BUFFERS = (Tensor, np.ndarray, bytearray, array.array)
_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, functools.partial, property),
    *(staticmethod, classmethod, type({}.keys()), type({}.values()), type({}.items())),
)
_MEMOISED = type(functools.cache(int))
_ONLY_ATTRIBUTES = (object, types.SimpleNamespace, types.ModuleType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_PURE_MODULES = {
    *("builtins", "math", "cmath", "_operator", "operator", "itertools", "_functools"),
    *("functools", "_collections", "collections", "_heapq", "_bisect", "_warnings", "_abc"),
    *("_weakref", "weakref", "_sre", "re", "types", "array", "torch", "numpy"),
}
"""Their C functions and classes depend on nothing but their arguments. These few do."""
_IMPURE = {
    *("open", "input", "eval", "exec", "vars", "globals", "dir", "__import__"),
    *("attrgetter", "methodcaller", "fromfile", "from_file", "default_rng"),
}


class Holds(enum.Enum):
    ATTRIBUTES = enum.auto()
    """A mapping, of which code reads the names that it mentions."""
    ENTRIES = enum.auto()
    """A collection, of which code may read anything."""
    NUMBERS = enum.auto()
    """An array or a tensor."""
    OPAQUE = enum.auto()
    """Something with a state that we cannot see, such as an iterator, a file or the clock."""


class Container(NamedTuple):
    holds: Holds
    owner: Any
    held: Any
    label: str
    """The class or the module, and the attribute, under which the owner was found."""


def label_of(owner: Any, key: Any) -> str:
    has_name = isinstance(owner, type | types.ModuleType | types.FunctionType)
    return f"{(owner if has_name else type(owner)).__name__}.{key}"


def entries(held: Any) -> Iterable[tuple[Any, Any]]:
    return held.items() if hasattr(held, "items") else enumerate(held)


class _Fields(MutableMapping[str, Any]):
    """What an object keeps outside a dict. Each is a descriptor, with the object that it is for."""

    def __init__(self, fields: dict[str, tuple[Any, Any]]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        descriptor, owner = self._fields[name]
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        descriptor, owner = self._fields[name]
        descriptor.__set__(owner, value)

    def __delitem__(self, name: str) -> None:
        descriptor, owner = self._fields[name]
        descriptor.__delete__(owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._fields if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_written_in_python(kind: type) -> bool:
    mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return mutable and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


@functools.cache
def _layout(kind: Any) -> tuple[bool, dict[str, Any]]:
    """Whether attributes are all that its objects have, and its slots."""
    slots = {
        name: field
        for base in filter(_is_written_in_python, kind.__mro__)
        for name, field in vars(base).items()
        if isinstance(field, types.MemberDescriptorType)
    }
    in_c = (base for base in kind.__mro__ if not _is_written_in_python(base))
    return all(base in _ONLY_ATTRIBUTES for base in in_c), slots


def _attribute_tables(value: Any) -> Iterator[Any]:
    with contextlib.suppress(AttributeError):
        yield (type if isinstance(value, type) else object).__getattribute__(value, "__dict__")
    fields = {name: (field, value) for name, field in _layout(value.__class__)[1].items()}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        fields = {name: (vars(types.CellType)["cell_contents"], cell) for name, cell in cells}
        for name in ("__defaults__", "__kwdefaults__"):
            fields[name] = vars(types.FunctionType)[name], value
    elif isinstance(value, Tensor):
        fields["_backward_hooks"] = vars(torch._C.TensorBase)["_backward_hooks"], value
    elif isinstance(value, nn.Module):
        yield from (value._parameters, value._buffers)
    if fields:
        yield _Fields(fields)


def _is_pure(value: Any) -> bool:
    """Of a function or a class that is written in C."""
    owner = getattr(value, "__self__", None)
    module = value.__module__ or getattr(owner, "__module__", None) or "builtins"
    return module.partition(".")[0] in _PURE_MODULES and value.__name__ not in _IMPURE


def _parts(value: Any) -> list[Any] | None:
    """What it refers to for good. None if it has a state that is none of those kinds."""
    if isinstance(value, type):
        return [*value.__bases__] if _is_written_in_python(value) or _is_pure(value) else None
    if isinstance(value, types.BuiltinFunctionType):
        owner = value.__self__
        is_method = not (owner is None or isinstance(owner, type | types.ModuleType))
        if is_method and value.__module__ is None:
            return [owner]
        return [] if _is_pure(value) else None
    if isinstance(value, _WRAPPERS):
        return [x for x in gc.get_referents(value) if x is not getattr(value, "__dict__", None)]
    if isinstance(value, _MEMOISED):
        found = gc.get_referents(value)
        found += [x for cache in found if type(cache) is dict for x in cache.values()]
        return [x for x in found if type(x).__name__ not in ("dict", "_lru_list_elem")]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return None
    known = isinstance(value, (*_COLLECTIONS, *_BUFFERS, types.FunctionType))
    children = [value._modules] if isinstance(value, nn.Module) else []
    return children if known or _layout(value.__class__)[0] else None


def walk(
    roots: list[tuple[str, Any]],
    follows: Callable[[Any, str, Any], bool],
    enters: Callable[[Any], bool] = lambda value: True,
) -> Iterator[Container]:
    """From labelled roots, to which it appends what it finds, as `enters` may too.

    `follows` gets an owner, and the name and the value of one of its attributes.
    """
    seen: set[int] = set()
    for label, value in (waiting := roots):
        is_constant = issubclass(type(value), _CONSTANT)
        if id(value) in seen or is_constant or not enters(value):
            continue
        seen.add(id(value))
        # A proxy would answer for another object.
        parts = None if type(value) in weakref.ProxyTypes else _parts(value)
        if parts is None:
            yield Container(Holds.OPAQUE, value, value, label)
            continue
        if isinstance(value, _COLLECTIONS):
            yield Container(Holds.ENTRIES, value, value, label)
            parts += [*value, *value.values()] if hasattr(value, "values") else value
        elif isinstance(value, _BUFFERS):
            yield Container(Holds.NUMBERS, value, value, label)
        parts += [type(value)] if _is_written_in_python(type(value)) else []
        waiting += [(label, part) for part in parts if type(part) not in PLAIN]
        if isinstance(value, type) and not _is_written_in_python(value):
            continue
        for table in _attribute_tables(value):
            yield Container(Holds.ATTRIBUTES, value, table, label)
            waiting += [
                (label_of(value, name), x)
                for name, x in list(table.items())
                if type(x) not in PLAIN and follows(value, name, x)
            ]


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    by_value = isinstance(old, (*PLAIN, types.MethodType)) and type(old) is type(new)
    return by_value and bool(old == new)


def content(numbers: Any) -> Any:
    """Something equal for equal arrays. A tensor on a device has none that the host could read."""
    if isinstance(numbers, Tensor):
        if not numbers.is_cpu:
            return None
        dense = numbers.detach().to_dense().contiguous()
        return numbers.shape, dense.dtype, dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    return np.shape(numbers), np.asarray(numbers).tobytes()
