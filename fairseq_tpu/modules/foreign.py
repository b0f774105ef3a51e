"""Tell a user's code from that of the libraries, and walk the Python values that it keeps."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fairseq
import numpy as np
import torch
from fairseq.data import Dictionary
from torch import nn
from torch.utils.data import Dataset

_EXAMPLES = os.path.join(os.path.dirname(fairseq.__file__), "examples", "")
_LIBRARIES = ("torch", "torch_xla", "numpy", "fairseq", "fairseq_cli", "fairseq_tpu", "omegaconf")
_OPAQUE = (torch.Tensor, np.ndarray, Dataset, Dictionary, types.FunctionType, types.MethodType)
_DEEPEST, _MOST_ENTRIES = 6, 1024

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


@functools.cache
def is_foreign_file(path: str) -> bool:
    """fairseq's examples are user dirs, and so count as foreign."""
    loaded = filter(None, map(sys.modules.get, _LIBRARIES))
    if path.startswith(tuple(os.path.join(own.__path__[0], "") for own in loaded)):
        return path.startswith(_EXAMPLES)
    standard = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return not (standard or path.startswith("<frozen"))


def is_foreign(thing: type | types.ModuleType) -> bool:
    home = sys.modules.get(thing.__module__) if isinstance(thing, type) else thing
    path = getattr(home, "__file__", None)
    return is_foreign_file(path) if path else home is None or home.__name__ == "__main__"


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(container) if isinstance(container, list | tuple) else container.items()


def containers(roots: Iterable[Any], follows: Callable[[str], bool]) -> Iterator[tuple[Any, Any]]:
    """Each object or collection within reach, with what holds its entries.

    `follows` says which attributes lead further. A module's children always do, and so does the
    class of a user's object, and the module of that class.
    """
    seen: set[int] = set()
    waiting = [(root, 0) for root in roots]
    for owner, depth in waiting:  # Breadth first, so that each is met at its least depth.
        if id(owner) in seen or depth > _DEEPEST or isinstance(owner, _OPAQUE):
            continue
        seen.add(id(owner))
        if isinstance(owner, dict | list | tuple):
            if len(owner) <= _MOST_ENTRIES:
                yield owner, owner
                waiting += [(value, depth + 1) for _, value in entries(owner)]
            continue
        is_code = isinstance(owner, type | types.ModuleType)
        if is_code and not is_foreign(owner):
            continue
        try:
            attributes = vars(owner)
        except TypeError:
            continue
        yield owner, attributes
        if isinstance(owner, nn.Module):
            waiting += [(child, depth) for child in owner._modules.values()]
        if isinstance(owner, type):
            waiting += [(x, depth) for x in (*owner.__bases__, sys.modules.get(owner.__module__))]
        elif not is_code:
            waiting.append((type(owner), depth))
        waiting += [
            (value, depth + 1)
            for name, value in attributes.items()
            if follows(name) and name not in MODULE_INTERNALS and not name.startswith("__")
        ]
