"""`lengths.max()` as a size, which becomes the width of the padded batch.

A tensor that is computed from lengths and masks alone knows what it would be if no place were
padding. The probe finds out whether the longer result does any harm.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

TAKE_SIZES = {
    *("arange", "zeros", "ones", "empty", "full", "rand", "randn", "view", "reshape", "expand"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "repeat", "narrow", "pad"),
}


def at_most(lengths: Tensor, most: int) -> Tensor:
    unpadded = functools.partial(torch.full, lengths.shape, most)
    vars(lengths).update(unpadded=unpadded, is_extent=not lengths.dim())
    return lengths


def is_extent(value: Any) -> bool:
    return isinstance(value, Tensor) and vars(value).get("is_extent", False)


def as_size(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(as_size, (value.start, value.stop, value.step)))
    return int(vars(value)["unpadded"]()) if is_extent(value) else value


def _unpadded(value: Any) -> Callable[[], Any] | None:
    if not isinstance(value, Tensor):
        return lambda: torch.device("cpu") if isinstance(value, torch.device) else value
    if value.dtype == torch.bool:
        return functools.partial(torch.ones, value.shape, dtype=torch.bool)
    return vars(value).get("unpadded")


def follow(func: Any, leaves: list[Any], structure: Any, result: Tensor) -> None:
    """`leaves` are the flattened arguments with which `func` has given `result`."""
    makers: list[Any] = list(map(_unpadded, leaves))
    if None in makers or not any(isinstance(x, Tensor) for x in leaves):
        if "unpadded" in vars(result):  # It was changed in place.
            vars(result).update(unpadded=None, is_extent=False)
        return

    def unpadded() -> Any:
        args, kwargs = pytree.tree_unflatten([make() for make in makers], structure)
        return func(*args, **kwargs)

    is_longest = getattr(func, "__name__", "") in ("max", "amax") or any(map(is_extent, leaves))
    vars(result).update(unpadded=unpadded, is_extent=is_longest and not result.dim())
