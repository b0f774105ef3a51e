"""What code for a GPU does without a thought, made to work in a trace and in the probe."""

import builtins
import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from fairseq_tpu.modules.foreign import is_foreign
from fairseq_tpu.modules.numbers import as_number, is_arithmetic_on_numbers, out_of_place
from fairseq_tpu.patches import replaced
from fairseq_tpu.xla.tracing import is_traced, tracing_device

GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]

_DRAWS = (
    *(torch.rand, torch.rand_like, Tensor.uniform_, torch.bernoulli, Tensor.bernoulli),
    *(Tensor.bernoulli_, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout),
    *(F.feature_alpha_dropout, F.gumbel_softmax, torch.randn, torch.randn_like, Tensor.normal_),
)
"""Plain dropout has kernels of its own."""


def is_device(value: Any) -> bool:
    named = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return named or isinstance(value, torch.device)


def _is_cuda(value: Any) -> bool:
    return is_device(value) and torch.device(value).type == "cuda"


class Aliases:
    """What `.data` has handed out. Setting `.data` is a copy here, which must not reach those."""

    def __init__(self) -> None:
        self._of = WeakIdKeyDictionary()

    def note(self, tensor: Tensor, alias: Tensor) -> Tensor:
        self._of.setdefault(tensor, []).append(weakref.ref(alias))
        return alias

    def take(self, tensor: Tensor) -> list[Tensor]:
        """Those that are still in use."""
        return [alias for alive in self._of.pop(tensor, ()) if (alias := alive()) is not None]


class OnOneDevice(TorchFunctionMode):
    """The GPU is `device`, and a change through `.data` shows in the tensor's version."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        super().__init__()
        self._aliases = Aliases()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == GET_DATA:
            return self._aliases.note(args[0], args[0].detach())
        if func == SET_DATA:
            for alias in self._aliases.take(args[0]):
                alias.data = alias.clone()
            args[0].detach().copy_(args[1].detach())
            return None
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], self.device), {}
        if func is not torch.device:
            args = [self.device if _is_cuda(value) else value for value in args]
            kwargs = {k: self.device if _is_cuda(v) else v for k, v in (kwargs or {}).items()}
        result = self.call(func := out_of_place(func, args), args, kwargs or {})
        plain = isinstance(result, Tensor) and is_arithmetic_on_numbers(func, args)
        return as_number(result) if plain else result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _in_place_of(kind: type) -> type:
    """`float(x)` has to return a float, unless the name means something else."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any) -> Any:
            if args and is_traced(args[0]):
                return as_number(args[0].to(torch.float32 if kind is float else torch.int64))
            return kind(*args)

    return Like(kind.__name__, (), {"dtype": np.dtype(kind)})


_NUMBERS = {kind: _in_place_of(kind) for kind in (int, float)}


@contextlib.contextmanager
def numbers_stay_on_devices(classes: Iterable[type]) -> Iterator[None]:
    """In the user's modules that define `classes`."""
    homes = {sys.modules.get(kind.__module__) for kind in classes if is_foreign(kind)}
    with contextlib.ExitStack() as stack:
        for home in filter(None, homes):
            for kind, stand_in in _NUMBERS.items():
                if getattr(home, kind.__name__, kind) is getattr(builtins, kind.__name__):
                    stack.enter_context(replaced(home, kind.__name__, stand_in))
        yield


class InTrace(OnOneDevice):
    def __init__(self) -> None:
        super().__init__()
        self.device = tracing_device()

    def _taken_in(self, value: Any) -> Any:
        """A tensor of the host becomes a constant of the graph."""
        if not isinstance(value, Tensor) or is_traced(value) or value.dim() == 0:
            return value
        return value.detach().to(self.device)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        stock = {stand_in: kind for kind, stand_in in _NUMBERS.items()}
        args, kwargs = pytree.tree_map_only(type, lambda x: stock.get(x, x), (args, kwargs))
        leaves = pytree.tree_leaves((args, kwargs))
        targets = [value for value in leaves if isinstance(value, torch.device)]
        if not any(is_traced(x) for x in leaves) and self.device.type not in (
            target.type for target in targets
        ):
            return func(*args, **kwargs)
        if func is Tensor.item or (func is Tensor.tolist and args[0].dim() == 0):
            return as_number(args[0])
        if func is Tensor.cpu:
            return args[0]
        if _draws_in_bf16(func, args, kwargs):
            return self._draw_in_fp32(func, args, kwargs)
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            return self._constant(func, args, kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = [args[0], _lists_as_tensors(args[1]), *args[2:]]
        if func is Tensor.__setitem__ and _fills_under_a_mask(*args):
            mask = args[1][(..., *[None] * (args[0].dim() - args[1].dim()))]
            args[0].copy_(torch.where(mask, args[2], args[0]))
            return None
        args, kwargs = pytree.tree_map_only(Tensor, self._taken_in, (args, kwargs))
        return func(*args, **kwargs)

    def _draw_in_fp32(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """In bf16, torch_xla draws one of only 128 values, which would round a rate."""
        kwargs = {name: x for name, x in kwargs.items() if x is not torch.bfloat16}
        is_tensor = isinstance(args[0], Tensor)
        first = args[0].to(torch.float32, copy=True) if is_tensor else args[0]
        drawn = self.call(func, [first, *args[1:]], kwargs)
        if func in (torch.rand, torch.rand_like, Tensor.uniform_) and len(args) == 1:
            drawn = drawn.clamp(max=1 - 2**-8)  # It must not round up to 1.
        in_place = kwargs.get("inplace") or func.__name__.endswith("_")
        return args[0].copy_(drawn) if in_place else drawn.bfloat16()

    def _constant(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        *like, data = args
        dtype = kwargs.get("dtype") or (like[0].dtype if like else None)
        if any(is_traced(x) for x in pytree.tree_leaves(data)):
            return (
                (data if isinstance(data, Tensor) else torch.stack(list(data))).detach().to(dtype)
            )
        return self._taken_in(torch.tensor(data, dtype=dtype)[None])[0]


def _draws_in_bf16(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
    return bool(func in _DRAWS and args) and dtype == torch.bfloat16


def _lists_as_tensors(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_lists_as_tensors, index))
    numbers = isinstance(index, list) and index and all(isinstance(n, int) for n in index)
    return torch.tensor(index) if numbers else index


def _fills_under_a_mask(tensor: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and is_traced(tensor) and is_traced(index) and getattr(value, "ndim", 0) == 0
