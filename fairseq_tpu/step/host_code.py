"""Run a user's hook on the host's model, and have what it does to tensors happen on the devices.

The hook's Python runs each time. Its operations on the model's tensors are only written down, and
become a graph of their own. If it needs a value, all goes on with the weights on the host.
"""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils import _pytree as pytree

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.operations.one_device import GET_DATA, SET_DATA, Aliases, is_device
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.device_state import Weights
from fairseq_tpu.user_code.blame import users_line
from fairseq_tpu.xla.devices import Array
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.tracing import enter, tracing_device, watch

logger = logging.getLogger(__name__)

_WITHOUT_VALUES = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel"),
    *("nelement", "element_size", "is_floating_point", "is_contiguous", "requires_grad_"),
}
_VIEWS = (GET_DATA, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_GRADIENT = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")
_DEVICE = object()


@dataclass(frozen=True)
class _Ref:
    kind: str
    """`state`, `constant`, or the `result` of an earlier operation."""
    index: int


@dataclass(frozen=True)
class _Operation:
    func: Any
    leaves: tuple[Any, ...]
    structure: Any
    first_result: int


def _play(tape: Sequence[_Operation], values: dict[_Ref, Tensor], device: torch.device) -> None:
    for operation in tape:
        leaves = [
            values[x] if isinstance(x, _Ref) else device if x is _DEVICE else x
            for x in operation.leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, operation.structure)
        with torch.no_grad():
            results = pytree.tree_leaves(operation.func(*args, **kwargs))
        values |= {_Ref("result", n): x for n, x in enumerate(results, operation.first_result)}


class _NeedsValues(BaseException):
    """Ends a dry run, which must change no tensor."""


class HostCode(TorchFunctionMode):
    def __init__(self, static: StaticModel, weights: Weights, policy: Policy) -> None:
        super().__init__()
        self._weights = weights
        self._state = [*weights.host_trained, *weights.host_fixed]
        self._refs = {id(tensor): _Ref("state", n) for n, tensor in enumerate(self._state)}
        self._places = [place for place in static.places() if id(place[2]) in self._refs]
        self._program = policy.program("the model's own updates", self._trace, weights.devices)
        self._is_dry_run = self._warned = False
        self._start()

    def _start(self) -> None:
        self._tape: list[_Operation] = []
        self._writes, self._aliases = False, Aliases()
        self._constants: list[Tensor] = []
        self._results: list[weakref.ref[Tensor]] = []
        self._before: list[Tensor] | None = None
        """The host's tensors as they were downloaded, once the hook has needed a value."""

    @contextlib.contextmanager
    def running(
        self, seed: Sequence[int], dry_run: bool = False, compiling: bool = True
    ) -> Iterator[None]:
        """A dry run compiles the graphs, and changes no tensor."""
        self._is_dry_run, self._compiling = dry_run, compiling
        self._rng, new_weight = np.random.default_rng(seed), torch.nn.Parameter.__new__

        def with_values(kind: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            """torch wraps `data` without telling any mode, as in a `deepcopy` of a module."""
            if isinstance(data, Tensor) and "_result" in vars(data):
                with _pop_mode_temporarily():
                    self._go_on_the_host()
            return new_weight(kind, data, *args, **kwargs)

        try:
            with self, replaced(torch.nn.Parameter, "__new__", staticmethod(with_values)):
                yield
            self._finish()
        except _NeedsValues:
            pass
        finally:
            self._start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within `running`: bring the devices up to date, and leave torch alone."""
        with _pop_mode_temporarily():
            self._finish()
            yield

    def _ref(self, value: Any) -> _Ref | None:
        return self._refs.get(id(value)) or vars(value).get("_result")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs or {}))
        ours = any(isinstance(x, Tensor) and self._ref(x) for x in leaves)
        if ours and func in _GRADIENT:
            raise UnsupportedError(f"{users_line()} uses a gradient, which only the devices have")
        name = getattr(func, "__name__", "")
        passive = name in _WITHOUT_VALUES and func not in (*_VIEWS, SET_DATA)
        if ours and not passive and self._before is None:
            if func in (Tensor.cpu, Tensor.cuda):
                return args[0]
            with contextlib.suppress(NotImplementedError, RuntimeError, TypeError):
                if func == GET_DATA:
                    return self._aliases.note(args[0], self._write_down(Tensor.detach, args))
                if func == SET_DATA:
                    return self._set_data(*args)
                return self._write_down(func, args, kwargs)
            self._go_on_the_host()
        return func(*args, **(kwargs or {}))

    def _set_data(self, tensor: Tensor, values: Tensor) -> None:
        for alias in self._aliases.take(tensor):
            vars(alias)["_result"] = self._ref(self._write_down(Tensor.clone, (alias,)))
        self._write_down(Tensor.copy_, (tensor, values))

    def _write_down(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Raises one of torch's errors if the operation cannot do without values."""
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__deepcopy__":
            raise NotImplementedError
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            target = args[0] if args else leaves[0]  # torch.nn.init passes it by name.
            if not all(map(self._ref, pytree.tree_leaves(target))):
                raise NotImplementedError  # Into a tensor that only the host has.
            self._append(func, leaves, structure)
            self._writes = True
            return None if name == "__setitem__" else target
        hollow = [
            torch.empty_like(x, device="meta") if isinstance(x, Tensor) else x for x in leaves
        ]
        hollow = ["meta" if is_device(x) else x for x in hollow]
        args, kwargs = pytree.tree_unflatten(hollow, structure)
        results, form = pytree.tree_flatten(func(*args, **kwargs))
        if "out" in kwargs or not all(isinstance(x, Tensor) for x in results):
            raise NotImplementedError
        self._append(func, leaves, structure)
        stand_ins = [torch.empty((), dtype=x.dtype).expand(x.shape).detach() for x in results]
        for stand_in in stand_ins:
            vars(stand_in)["_result"] = _Ref("result", len(self._results))
            self._results.append(weakref.ref(stand_in))
        return pytree.tree_unflatten(stand_ins, form)

    def _append(self, func: Any, leaves: list[Any], structure: Any) -> None:
        def entry(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return _DEVICE if is_device(value) else value
            if ref := self._ref(value):
                return ref
            self._constants.append(value.detach().clone())
            return _Ref("constant", len(self._constants) - 1)

        self._tape.append(
            _Operation(func, tuple(map(entry, leaves)), structure, len(self._results))
        )

    def _go_on_the_host(self) -> None:
        if self._is_dry_run:
            raise _NeedsValues
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s needs the values of the model's tensors, so each time they go to the host and "
                "back, while the devices wait",
                users_line() or "a hook",
            )
        self._weights.copy_to_host(everything=True)
        self._before = [tensor.detach().clone() for tensor in self._state]
        values = {_Ref("state", n): x.detach() for n, x in enumerate(self._state)}
        values |= {_Ref("constant", n): x for n, x in enumerate(self._constants)}
        _play(self._tape, values, torch.device("cpu"))
        for stand_in in (alive() for alive in self._results):
            if stand_in is not None:
                stand_in.data = values[vars(stand_in).pop("_result")]

    def _take_back_replaced(self) -> None:
        """`self.buffer = ...` becomes a change in place."""
        for table, key, old in self._places:
            if (new := table[key]) is old:
                continue
            table[key] = old
            if getattr(new, "shape", None) != old.shape or isinstance(new, torch.nn.Parameter):
                raise UnsupportedError(
                    f"a hook replaces `{key}` by a new weight or another shape; change it in place"
                )
            with self, torch.no_grad():
                old.copy_(new)

    def _finish(self) -> None:
        self._take_back_replaced()
        if self._before is None and any(alive() is not None for alive in self._results):
            self._go_on_the_host()  # The hook has kept a result, which has to get its values.
        if self._before is not None:
            self._weights.take_from_host(self._before)
        elif self._writes and self._compiling:
            self._run_on_devices()
        self._start()

    def _run_on_devices(self) -> None:
        weights, tape = self._weights, self._tape
        refs = {x for operation in tape for x in operation.leaves if isinstance(x, _Ref)}
        buffers = sorted({weights.buffer_of(x.index) for x in refs if x.kind == "state"})
        seed = int(self._rng.integers(2**62))
        variant = tuple(operation.func for operation in tape)

        def run(buffers: dict[int, Array]) -> dict[int, Array]:
            arguments = {"buffers": buffers, "constants": self._constants}
            changed = self._program(arguments, seed=seed, variant=variant)["changed"]
            return {} if self._is_dry_run else changed

        weights.change(buffers, run)

    def _trace(self, buffers: dict[int, Tensor], constants: list[Tensor]) -> Named:
        weights, tape = self._weights, self._tape
        members = {
            buffer: {n: x.clone() for n, x in weights.members(buffer, whole).items()}
            for buffer, whole in weights.whole(buffers).items()
        }
        values = {_Ref("state", n): x for tensors in members.values() for n, x in tensors.items()}
        values |= {_Ref("constant", n): x for n, x in enumerate(enter(constants))}
        _play(tape, values, tracing_device())
        watch(lambda: None if self._tape == tape else "a number in a hook")
        written = {}
        for buffer, tensors in members.items():
            if any(x._version for x in tensors.values()):
                written[buffer] = list(tensors.values())
        return {"changed": weights.leave(written)}
