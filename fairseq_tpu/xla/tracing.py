"""Trace a function of tensors into a graph that can run again on other tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.xla import chance, exact_dropout
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.diagnostics import blamed_line, host_operations
from fairseq_tpu.xla.full_precision import complete_full_precision
from fairseq_tpu.xla.library import load_torch_xla


def barrier(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In a trace: the same values. XLA computes all before it uses any, and reuses nothing.

    XLA:CPU drops barriers before it merges equal work, so there a repeat needs other operands too.
    """
    copies = [tensor.detach().clone() for tensor in tensors]
    if copies[0].device.type == "xla":
        load_torch_xla().core.xla_model.optimization_barrier_(copies)
    return copies


def in_place(outputs: Sequence[Tensor], donated: Sequence[Tensor]) -> list[Tensor]:
    """The outputs after one more, so that the first of them overwrite `donated`, each its own.

    XLA pairs donors and outputs of one size in their order, and torch_xla numbers a graph's inputs
    as it meets them. The added output costs nothing, and makes it meet the donors first.
    """
    if not donated:
        return list(outputs)
    anchor = torch.zeros((), dtype=torch.bool, device=donated[0].device)
    return [barrier([anchor, *reversed(donated)])[0], *outputs]


class HostReadError(UnsupportedError):
    """The function needed a tensor's value on the host."""

    def __init__(self, error: BaseException, operations: Sequence[str]) -> None:
        self.line, self.cause = blamed_line(error), error
        fallbacks = [name for name in operations if name != "aten::_local_scalar_dense"]
        what = f"runs {', '.join(fallbacks)}" if fallbacks else "reads a tensor's value"
        self.what = f"{what} on the host in the middle of an update"
        super().__init__(f"{self.line} {self.what}, which --tpu does not support")


@contextmanager
def _without_host_reads() -> Iterator[None]:
    native = load_torch_xla()._XLAC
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


@dataclass
class Graph:
    key: bytes
    """torch_xla's hash, under which it keeps the compiled graph."""
    sources: list[int]
    """For each input of the graph, its place among the arguments, then `captured`, then seeds."""
    captured: list[Tensor]
    """Python numbers and other tensors that the trace picked up."""
    captured_values: list[Tensor]
    streams: list[int]
    added_outputs: int

    def run(self, devices: Devices, arguments: list[Tensor], seed: int) -> list[Tensor]:
        pool = arguments + self.captured
        if self.streams:
            pool += devices.upload([torch.tensor(seed + stream) for stream in self.streams])
        run = load_torch_xla()._XLAC._run_cached_graph
        return run(self.key, [pool[i] for i in self.sources])[self.added_outputs :]

    def difference(self, other: "Graph") -> str | None:
        if self.key != other.key or self.sources != other.sources:
            return "its operations are not the same"
        for old, new in zip(self.captured_values, other.captured_values, strict=True):
            if not torch.allclose(old, new, rtol=0, atol=0, equal_nan=True):
                if old.numel() > 1:
                    return f"a captured tensor of shape {list(old.shape)} has other values"
                return f"the captured value {old.item():.8g} is now {new.item():.8g}"
        return None


@contextmanager
def _donating(tensors: Sequence[Tensor]) -> Iterator[None]:
    native = load_torch_xla()._XLAC
    native._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in tensors:
        native._set_buffer_donation(tensor, True)
    try:
        yield
    finally:
        # The mark would also let the next graph that only reads these tensors overwrite them.
        for tensor in tensors:
            native._set_buffer_donation(tensor, False)
        native._xla_set_enable_alias_with_buffer_donor_config(False)


def trace(function: Callable[[], list[Tensor]], allow_reads: bool = False) -> list[Tensor]:
    """The function's outputs, recorded but not computed."""
    complete_full_precision()
    exact_dropout.register()
    chance.restart()
    # autograd's threads for devices cannot count beyond 127, and a trace gains nothing from them.
    with torch.autograd.set_multithreading_enabled(False):
        if allow_reads:
            return function()
        with _without_host_reads():
            return function()


def compile_graph(
    devices: Devices, outputs: list[Tensor], arguments: list[Tensor], donated: Sequence[Tensor]
) -> Graph:
    """Compile traced outputs, unless torch_xla has that graph. They may overwrite `donated`."""
    native: Any = load_torch_xla()._XLAC
    outputs = in_place(outputs, donated)
    devices.wait()  # A tensor has a handle only once it has been computed.
    with _donating(donated):
        _, inputs = native._get_tensors_xla_device_data_node(outputs)
        key = native._get_graph_hash(outputs)
        native._xla_warm_up_cache(outputs, [])

    place_of = {handle: i for i, handle in enumerate(native._get_tensors_handle(arguments))}
    handles = native._get_tensors_handle(inputs)
    others = [i for i, handle in enumerate(handles) if handle not in place_of]
    values = dict(zip(others, devices.download([inputs[i] for i in others]), strict=True))
    seeds = [i for i in others if chance.stream_of(values[i]) is not None]
    captured = [i for i in others if i not in seeds]
    place_of.update({handles[i]: len(arguments) + n for n, i in enumerate(captured + seeds)})
    return Graph(
        key,
        [place_of[handle] for handle in handles],
        [inputs[i] for i in captured],
        [values[i] for i in captured],
        [chance.stream_of(values[i]) or 0 for i in seeds],
        int(bool(donated)),
    )
