"""Overwrite a part of a tensor whose place is known only on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.xla.library import load_tracer
from fairseq_tpu.xla.loop import State, repeat
from fairseq_tpu.xla.nests import map_arrays


def _build(whole: Any, part: Any, start: Any, axis: int) -> Any:
    starts = [
        start if other_axis == axis else start.zeros_like()
        for other_axis in range(whole.shape().rank)
    ]
    return whole.dynamic_update_slice(part, starts)


@functools.cache
def _operation() -> Any:
    load_tracer()
    from torch_xla.core import xla_op_registry

    return xla_op_registry.register("write_at", _build)


def write_at(whole: Tensor, part: Tensor, start: Tensor, axis: int) -> Tensor:
    """XLA does this in place. For `index_copy`, which is a scatter, it copies `whole` twice."""
    if whole.device.type != "xla":
        return whole.slice_scatter(part, axis, int(start), int(start) + part.size(axis))
    return _operation()(whole, part.to(whole.dtype), start.reshape(()), axis=axis)


def copy_rows(target: State, source: State, to: Tensor, origin: Tensor, chosen: Tensor) -> State:
    """`target[to[chosen]] = source[origin[chosen]]`, for nested tensors. It moves no other row."""
    numbers = torch.arange(len(chosen), dtype=torch.int32, device=chosen.device)

    def copy_last(
        state: tuple[Tensor, State], source: State, to: Tensor, origin: Tensor
    ) -> tuple[Tensor, State]:
        left, written = state
        last = (left * numbers).amax(dim=0, keepdim=True)
        start, row = to.index_select(0, last), origin.index_select(0, last)
        return left & (numbers != last), map_arrays(
            lambda whole, x: write_at(whole, x.index_select(0, row), start, 0), written, source
        )

    return repeat(lambda state: state[0].any(), copy_last, (chosen, target), source, to, origin)[1]
