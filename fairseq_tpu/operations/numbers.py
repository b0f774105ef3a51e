"""Tensors that stand for Python numbers in a user's code, since reading one would stop a trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_OPERATIONS = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "remainder")},
    "truediv": torch.div,
    "floordiv": torch.floor_divide,
    "floor_divide": torch.floor_divide,
    "mod": torch.remainder,
}
_IN_PLACE = {
    spelling: operation
    for name, operation in _OPERATIONS.items()
    for spelling in (f"{name}_", f"__i{name}__")
}
_PLAIN = {spelling for x in _OPERATIONS for spelling in (x, f"__{x}__", f"__r{x}__")}


def as_number(tensor: Tensor) -> Tensor:
    """Enough for a log, a sample size or arithmetic. An `if` still needs the value, and fails."""
    return mark_number(tensor.detach().reshape(()).clone())


def mark_number(scalar: Tensor) -> Tensor:
    vars(scalar)["is_number"] = True
    return scalar


def is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and "is_number" in vars(value)


def out_of_place(func: Any, args: Sequence[Any]) -> Any:
    """`+=` gives a name a new number, and leaves its other names alone."""
    if args and is_number(args[0]):
        return _IN_PLACE.get(getattr(func, "__name__", ""), func)
    return func


def is_arithmetic_on_numbers(func: Any, args: Sequence[Any]) -> bool:
    tensors = [value for value in args if isinstance(value, Tensor)]
    is_plain = getattr(func, "__name__", "") in _PLAIN
    return is_plain and bool(tensors) and all(map(is_number, tensors))
