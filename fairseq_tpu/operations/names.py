"""Functions that no mode can reach, shadowed in the modules that define a job's classes."""

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data import data_utils
from torch import Tensor

from fairseq_tpu.operations.numbers import as_number
from fairseq_tpu.operations.selection import kept_of
from fairseq_tpu.operations.spans import draw_spans
from fairseq_tpu.patches import replaced
from fairseq_tpu.user_code.foreign import is_foreign, is_trusted
from fairseq_tpu.xla.tracing import is_traced


def is_unread(value: Any) -> bool:
    """Whether its value has to stay a tensor. In the probe, those do that a rule has marked."""
    marks = vars(value) if isinstance(value, Tensor) else {}
    return is_traced(value) or bool(marks.get("unpadded")) or "has_work_if" in marks


def _in_place_of(kind: type) -> type:
    """`float(x)` has to return a float, unless the name means something else."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __eq__(cls, other: Any) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if args and is_unread(args[0]):
                return args[0].to(torch.float32 if kind is float else torch.int64).item()
            return kind(*args, **kwargs)

    return Like(kind.__name__, (), {"dtype": np.dtype(kind)})


def _or_on_tensors(stock: Any, on_tensors: Any, arity: int) -> Any:
    def either(*args: Any, **kwargs: Any) -> Any:
        is_tensor = [is_unread(x) or getattr(x, "requires_grad", False) for x in args]
        if kwargs or len(args) != arity or not any(is_tensor):
            return stock(*args, **kwargs)
        return on_tensors(*(args if is_tensor[0] else args[::-1]))

    return either


def _log(x: Tensor) -> Tensor:
    """Python's raises at 0, so that can only come in a branch that a GPU would skip."""
    return as_number(torch.where(x > 0, x, 1).log())


NUMBERS = {kind: _in_place_of(kind) for kind in (int, float)}
_MATH = {
    "log": _or_on_tensors(math.log, _log, 1),
    "exp": _or_on_tensors(math.exp, lambda x: as_number(x.exp()), 1),
    "sqrt": _or_on_tensors(math.sqrt, lambda x: as_number(x.sqrt()), 1),
}
IN_A_TRACE: dict[str, tuple[Any, Any]] = {
    **{kind.__name__: (kind, stand_in) for kind, stand_in in NUMBERS.items()},
    "len": (len, lambda x: x.size(0) if kept_of(x) else len(x)),
    "max": (max, _or_on_tensors(max, lambda x, other: x.clamp(min=other), 2)),
    "min": (min, _or_on_tensors(min, lambda x, other: x.clamp(max=other), 2)),
    "math": (math, SimpleNamespace(**vars(math) | _MATH)),
    # fairseq's own branches for XLA compute other things than those for a GPU.
    "is_xla_tensor": (utils.is_xla_tensor, lambda x: False),
}
"""By name: what it must mean, and what takes its place."""


@contextlib.contextmanager
def shadowed(classes: Iterable[type], names: dict[str, tuple[Any, Any]]) -> Iterator[None]:
    """Of a user's package, in all of its modules."""
    classes = [kind for kind in classes if not is_trusted(kind) and kind is not object]
    homes = {kind.__module__ for kind in classes}
    packages = {x.__module__.partition(".")[0] for x in classes if is_foreign(x)} - {"fairseq"}
    homes |= {name for name in list(sys.modules) if name.partition(".")[0] in packages}
    with contextlib.ExitStack() as stack:
        for home in filter(None, map(sys.modules.get, homes)):
            for name, (stock, stand_in) in names.items():
                if vars(home).get(name, vars(builtins).get(name)) is stock:
                    stack.enter_context(replaced(home, name, stand_in))
        yield


@contextlib.contextmanager
def spans_as_tensors(classes: Iterable[type], device: torch.device) -> Iterator[None]:
    stock, draw = data_utils.compute_mask_indices, functools.partial(draw_spans, device)
    from_numpy = torch.from_numpy
    with (
        shadowed(classes, {stock.__name__: (stock, draw)}),
        replaced(torch, "from_numpy", lambda x: x if isinstance(x, Tensor) else from_numpy(x)),
    ):
        yield
