"""Trace a function of whole arrays into a composition, on tensors that hold no data.

`enter` gives one device's part of an array, and what follows is that device's own program, until
`leave`. `leave` and `lay_out` each end a module, so call them once for all that a piece of work
has made: whatever two modules both need is computed in both.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import torch
from jax.sharding import PartitionSpec
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.xla import exact_dropout, rng
from fairseq_tpu.xla.composition import Composition, Move, OnEachDevice, OnWholeArrays, Part
from fairseq_tpu.xla.diagnostics import blamed_frame, host_operations
from fairseq_tpu.xla.full_precision import complete_full_precision
from fairseq_tpu.xla.library import load_tracer
from fairseq_tpu.xla.modules import Module, type_of
from fairseq_tpu.xla.splits import Placed, Split, spec_of

Nested = TypeVar("Nested")
Guard = Callable[[], str | None]
"""Names a Python value that has changed since the trace."""

_WHOLE = PartitionSpec()


def is_traced(value: Any) -> bool:
    return getattr(value, "is_xla", False)


def tracing_device() -> torch.device:
    return load_tracer().device()


def barrier(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In a trace: the same values. XLA computes all before it uses any, and reuses nothing.

    XLA:CPU drops barriers before it merges equal work, so there a repeat needs other operands too.
    """
    copies = [tensor.detach().clone() for tensor in tensors]
    if is_traced(copies[0]):
        load_tracer().core.xla_model.optimization_barrier_(copies)
    return copies


def lower(name: str, outputs: list[Tensor]) -> tuple[bytes, dict[int, Tensor]]:
    """The HLO module that computes `outputs`, and its inputs in order, by their handles."""
    native = load_tracer()._XLAC
    context = native.lowering.LoweringContext(name)
    context.build(outputs)
    inputs = [x for _, x in sorted(context.device_parameter_id_tensor_mapping().items())]
    return context.hlo(), dict(zip(native._get_tensors_handle(inputs), inputs, strict=True))


class HostReadError(UnsupportedError):
    """The function needed a tensor's value on the host."""

    def __init__(self, error: BaseException, operations: Sequence[str]) -> None:
        self.frame, self.cause = blamed_frame(error), error
        fallbacks = [name for name in operations if name != "aten::_local_scalar_dense"]
        what = f"runs {', '.join(fallbacks)}" if fallbacks else "reads a tensor's value"
        self.what = f"{what} on the host in the middle of an update"
        line = f"{self.frame.filename}:{self.frame.lineno} (`{self.frame.line}`)"
        super().__init__(f"{line} {self.what}, which --tpu does not support")


@contextmanager
def _without_host_reads() -> Iterator[None]:
    native = load_tracer()._XLAC
    before = host_operations()
    native._set_allow_execution(False)
    try:
        yield
    except RuntimeError as error:
        if "Unexpected execution" not in str(error):
            raise
        operations = [name for name, n in host_operations().items() if n != before.get(name)]
        raise HostReadError(error, operations) from None
    finally:
        native._set_allow_execution(True)


class Trace:
    def __init__(self, name: str, axes: Mapping[str, int]) -> None:
        """`axes` has the sizes of the mesh."""
        self.composition, self._axes = Composition(name), axes
        self.guards: list[Guard] = []
        self._numbers, self._native = itertools.count(), load_tracer()._XLAC
        self._wholes: dict[int, Part] = {}
        """By its id, the array that a placeholder stands for."""
        self._placeholders: dict[int, tuple[Tensor, Part, bool]] = {}
        """By its handle in torch_xla, and with whether it is one device's part."""

    def _placeholder(self, shape: Sequence[int], dtype: Any, part: Part, local: bool) -> Tensor:
        tensor = load_tracer().core.xla_builder.create_placeholder_tensor(torch.Size(shape), dtype)
        self._placeholders[self._native._get_tensors_handle([tensor])[0]] = tensor, part, local
        if not local:
            self._wholes[id(tensor)] = part
        return tensor

    def _new_array(self, shape: Sequence[int], dtype: torch.dtype, spec: PartitionSpec) -> Tensor:
        return self._placeholder(shape, dtype, (next(self._numbers), spec), local=False)

    def argument(self, shape: Sequence[int], dtype: torch.dtype, spec: PartitionSpec) -> Tensor:
        tensor = self._new_array(shape, dtype, spec)
        self.composition.arguments.append((type_of(tensor), spec))
        return tensor

    def _pieces(self, tensor: Tensor, spec: PartitionSpec) -> list[int]:
        """Into how many each axis is cut."""
        names = ((axis,) if isinstance(axis, str) else axis or () for axis in spec)
        counts = [math.prod(self._axes[name] for name in of_axis) for of_axis in names]
        return counts + [1] * (tensor.dim() - len(counts))

    def _operand(self, handle: int, tensor: Tensor, local: bool) -> Part:
        if handle in self._placeholders:
            _, part, is_local = self._placeholders[handle]
            assert is_local == local, "one device's tensors meet whole arrays; see enter and leave"
            return part
        if self._native._is_placecholder(tensor):
            raise UnsupportedError("it keeps a tensor from an earlier batch; make that a buffer")
        number, (value,) = next(self._numbers), self._native._xla_get_cpu_tensors([tensor])
        if (stream := rng.stream_of(value)) is None:
            self.composition.constants[number] = value
        else:
            self.composition.seeds[number] = stream
        return number, _WHOLE

    def _module(self, outputs: list[Tensor], local: bool) -> tuple[Module, tuple[Part, ...]]:
        hlo, inputs = lower("traced", [tensor.detach() for tensor in outputs])
        module = Module(hashlib.sha256(hlo).hexdigest(), tuple(map(type_of, outputs)), hlo)
        return module, tuple(self._operand(*x, local) for x in inputs.items())

    def _computed(self, tensors: list[Tensor]) -> list[Part]:
        """Of whole arrays. What is still to be computed of them becomes a module."""
        pending = {id(x): x for x in tensors if id(x) not in self._wholes}
        found = {key: (next(self._numbers), _WHOLE) for key in pending}
        if pending:
            module, operands = self._module(list(pending.values()), local=False)
            numbers = (tuple(n for n, _ in parts) for parts in (operands, found.values()))
            self.composition.steps.append(OnWholeArrays(module, *numbers))
        return [self._wholes.get(id(tensor)) or found[id(tensor)] for tensor in tensors]

    def enter(self, tensor: Tensor, split: Split) -> Tensor:
        ((number, _),), spec = self._computed([tensor]), spec_of(split)
        pieces = self._pieces(tensor, spec)
        shape = [size // count for size, count in zip(tensor.shape, pieces, strict=True)]
        part = self._placeholder(shape, tensor.dtype, (number, spec), local=True)
        # An operation, so that a read of its value counts as one, and a write leaves it alone.
        return torch.view_copy(part, shape)

    def leave(self, branches: list[list[Placed]], choice: Tensor | None) -> list[Tensor]:
        modules = tuple(self._module([x.tensor for x in branch], local=True) for branch in branches)
        joined = []
        for placed in branches[0]:
            tensor, spec = placed.tensor, spec_of(placed.split)
            shape = [a * b for a, b in zip(tensor.shape, self._pieces(tensor, spec), strict=True)]
            joined.append(self._new_array(shape, tensor.dtype, spec))
        chosen = None if choice is None else (self._computed([choice])[0][0], spec_of(0))
        results = tuple(self._wholes[id(tensor)] for tensor in joined)
        self.composition.steps.append(OnEachDevice(modules, chosen, results))
        return joined

    def lay_out(self, placed: list[Placed]) -> list[Tensor]:
        parts = self._computed([x.tensor for x in placed])
        moved = []
        for entry, (number, _) in zip(placed, parts, strict=True):
            array = self._new_array(entry.tensor.shape, entry.tensor.dtype, spec_of(entry.split))
            self.composition.steps.append(Move(number, self._wholes[id(array)]))
            moved.append(array)
        return moved

    def finish(self, outputs: list[Tensor], donated: int) -> None:
        """One that overwrites an argument lies as that did, and any other as it was last put."""
        composition, parts = self.composition, self._computed(outputs)
        specs = [spec for _, spec in (*composition.arguments[:donated], *parts[donated:])]
        composition.outputs = [(n, spec) for (n, _), spec in zip(parts, specs, strict=True)]
        composition.donated = donated


_traces: list[Trace] = []


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    complete_full_precision()
    exact_dropout.register()
    rng.restart()
    _traces.append(trace)
    try:
        with torch.autograd.set_multithreading_enabled(False), _without_host_reads():
            yield
    finally:
        _traces.pop()


def watch(guard: Guard) -> None:
    """The graph is traced anew whenever `guard` names a value."""
    _traces[-1].guards.append(guard)


def _placed(tensors: Any, split: Split) -> tuple[list[Placed], Any]:
    leaves, structure = jax.tree.flatten(tensors)
    return [x if isinstance(x, Placed) else Placed(x, split) for x in leaves], structure


def enter(tensors: Nested, split: Split = None) -> Nested:
    """One device's part of each."""
    placed, structure = _placed(tensors, split)
    return structure.unflatten([_traces[-1].enter(x.tensor, x.split) for x in placed])


def leave(tensors: Any, split: Split = 0) -> Any:
    """Of each, the parts of all devices, joined along the axes that its split names."""
    return leave_one_of([tensors], None, split)


def leave_one_of(branches: Sequence[Any], choice: Tensor | None, split: Split = 0) -> Any:
    """Each device computes only the branch that its entry of `choice` names."""
    placed, structures = zip(*(_placed(branch, split) for branch in branches), strict=True)
    assert len(set(structures)) == 1, "the branches give different things"
    joined = _traces[-1].leave(list(placed), choice) if placed[0] else []
    return structures[0].unflatten(joined)


def lay_out(tensors: Any, split: Split = None) -> Any:
    """The same values, moved to lie as each one's split says."""
    placed, structure = _placed(tensors, split)
    return structure.unflatten(_traces[-1].lay_out(placed))
