"""Random numbers in a trace: where a graph's seeds enter, and how a draw is made again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_tpu.xla.library import load_tracer

# torch_xla makes its seed an input of the graph. Tracing with these values lets us find it there.
_MARKS = range(0x5EED << 40, (0x5EED << 40) + 2**16)


@dataclass
class _Streams:
    current: int = 0

    def switch_to(self, stream: int) -> None:
        self.current = stream
        load_tracer().core.xla_model.set_rng_state(_MARKS[stream])


_streams = _Streams()


def restart() -> None:
    """At the start of a trace."""
    _streams.switch_to(0)


def stream_of(value: Tensor) -> int | None:
    """Whose seed this input of a graph is, if it is one."""
    marked = value.dim() == 0 and value.dtype == torch.int64 and value.item() in _MARKS
    return _MARKS.index(int(value)) if marked else None


def new_stream() -> int:
    """The draws that follow can be made again with `repeating`."""
    _streams.switch_to(_streams.current + 1)
    return _streams.current


@contextmanager
def repeating(stream: int) -> Iterator[None]:
    newest = _streams.current
    _streams.switch_to(stream)
    yield
    _streams.switch_to(newest + 1)


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def seeded(draw: Callable[[], Tensor], seed: Tensor) -> Tensor:
    """What `draw` makes from this seed and from no other tensor.

    XLA merges two draws from one stream, and so keeps the first in memory until the second is
    needed. It cannot if the second one's seed has passed a barrier.
    """
    if seed.device.type != "xla":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(seed))
            return draw()
    xla, stream = load_tracer(), new_stream()
    drawn = draw()
    context = xla._XLAC.lowering.LoweringContext("draw")
    context.build([drawn])
    ids, inputs = xla._XLAC._get_tensors_xla_device_data_node([drawn])
    mark = xla._XLAC._get_seed_info_id()
    arguments = {
        context.tensor_parameter_id(x): seed if own == mark else x
        for own, x in zip(ids, inputs, strict=True)
    }
    computation = xla.core.xla_builder.computation_from_module_proto("draw", context.hlo())
    _streams.switch_to(stream)  # The draw has not used it up.
    in_order = [arguments[place] for place in sorted(arguments)]
    return xla._XLAC._xla_user_computation("xla::draw", in_order, computation)[0]
