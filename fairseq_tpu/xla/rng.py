"""Random numbers in a trace: where a graph's seeds enter, and how a draw is made again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_tpu.xla.library import load_tracer
from fairseq_tpu.xla.modules import RANDOM_BYTES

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
    return torch.randint(2**62, (2,), device=device)


def random_bytes(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """From this seed and from no other tensor. torch_xla itself only hands out floats.

    XLA merges two draws from one seed, and so keeps the first in memory until the second is
    needed. It cannot if the second one's seed has passed a barrier.
    """
    call = load_tracer()._XLAC._xla_custom_call
    # torch_xla caches the shapes of what follows by a hash that has only the call's name.
    name = "_".join([RANDOM_BYTES, *map(str, shape)])
    return call([seed], name, [list(shape)], [torch.uint8], False, "", 1, {})[0]
