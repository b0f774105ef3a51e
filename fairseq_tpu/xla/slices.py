"""Overwrite a part of a tensor whose place is known only on the device."""

import functools
from typing import Any

from torch import Tensor

from fairseq_tpu.xla.library import load_tracer


def _build(whole: Any, part: Any, start: Any, axis: int) -> Any:
    starts = [start if own == axis else start.zeros_like() for own in range(whole.shape().rank)]
    return whole.dynamic_update_slice(part, starts)


@functools.cache
def _operation() -> Any:
    load_tracer()
    from torch_xla.core import xla_op_registry

    return xla_op_registry.register("write_at", _build)


def write_at(whole: Tensor, part: Tensor, start: Tensor, axis: int) -> Tensor:
    """XLA does this in place. For `index_copy`, which is a scatter, it copies `whole` twice."""
    return _operation()(whole, part.to(whole.dtype), start.reshape(()), axis=axis)
