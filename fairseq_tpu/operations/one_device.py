"""Code for a GPU on another device, with its changes through `.data` made visible."""

import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fairseq_tpu.operations.numbers import is_arithmetic_on_numbers, mark_number, out_of_place

GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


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
            return self._aliases.note(args[0], self.call(Tensor.detach, args, {}))
        if func == SET_DATA:
            for alias in self._aliases.take(args[0]):
                alias.data = alias.clone()
            args[0].detach().copy_(args[1].detach())
            return None
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], self.device), {}
        if func is F.embedding and kwargs["max_norm"] == math.inf:
            kwargs["max_norm"] = None  # torch would write the table, unchanged, on the host.
        if func is not torch.device:
            args = [self.device if _is_cuda(value) else value for value in args]
            kwargs = {k: self.device if _is_cuda(v) else v for k, v in (kwargs or {}).items()}
        result = self.call(func := out_of_place(func, args), args, kwargs or {})
        plain = isinstance(result, Tensor) and is_arithmetic_on_numbers(func, args)
        return mark_number(result) if plain else result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)
