"""Tell a user's code from that of the libraries."""

import enum
import functools
import os
import sys
import sysconfig
import types

import fairseq
import torch
from torch import nn

_FAIRSEQ = os.path.join(os.path.dirname(fairseq.__file__), "")
_EXAMPLES = os.path.join(_FAIRSEQ, "examples", "")
_TRUSTED = (
    *("torch", "torch_xla", "jax", "jaxlib", "numpy", "fairseq_cli", "fairseq_tpu", "omegaconf"),
    *("logging", "warnings", "typing", "typing_extensions", "abc", "contextlib", "enum"),
)

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}

Code = type | types.ModuleType | types.FunctionType


class Origin(enum.Enum):
    TRUSTED = enum.auto()
    """What it returns depends on its arguments, and on no global that a user's code changes."""
    STANDARD = enum.auto()
    """Python's own library, which reads the clock, files and generators for whoever calls it."""
    FAIRSEQ = enum.auto()
    FOREIGN = enum.auto()


@functools.cache
def origin_of(path: str) -> Origin:
    """fairseq's examples are user dirs, and so count as foreign."""
    if path.startswith(_FAIRSEQ):
        return Origin.FOREIGN if path.startswith(_EXAMPLES) else Origin.FAIRSEQ
    if path == torch.random.__file__:
        return Origin.STANDARD
    for name in (name for name in _TRUSTED if name in sys.modules):
        file = sys.modules[name].__file__ or ""
        if path.startswith((file.removesuffix("__init__.py"), f"<frozen {name}>")):
            return Origin.TRUSTED
    standard = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return Origin.STANDARD if standard or path.startswith("<frozen") else Origin.FOREIGN


def is_foreign_file(path: str) -> bool:
    return origin_of(path) is Origin.FOREIGN


def home_of(thing: Code) -> types.ModuleType | None:
    if isinstance(thing, types.FunctionType):  # `functools.wraps` gives it another's `__module__`.
        return sys.modules.get(thing.__globals__.get("__name__", ""))
    return sys.modules.get(thing.__module__) if isinstance(thing, type) else thing


def is_foreign(thing: Code) -> bool:
    home = home_of(thing)
    path = getattr(home, "__file__", None)
    return is_foreign_file(path) if path else home is None or home.__name__ == "__main__"


def is_trusted(thing: Code) -> bool:
    path = getattr(home_of(thing), "__file__", None)
    return path is not None and origin_of(path) is Origin.TRUSTED
