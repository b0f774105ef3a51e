"""A loop that stays a loop in the graph."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from fairseq_tpu.xla.library import load_tracer


def accumulate(
    step: Callable[..., Tensor], state: Tensor, sequences: tuple[Tensor, ...], constant: Tensor
) -> Tensor:
    """Every state of `state = step(state, constant, *items)`, stacked. It has no gradient."""
    if state.device.type != "xla":
        states = []
        for items in zip(*sequences, strict=True):
            states.append(state := step(state, constant, *items))
        return torch.stack(states)

    def body(carried: tuple[Tensor, Tensor], items: tuple[Tensor, ...]) -> tuple[object, Tensor]:
        after = step(*carried, *items)
        return (after, carried[1] * 1), after * 1

    load_tracer()
    # The public scan also traces a backward pass, which needs JAX under SPMD.
    scan = importlib.import_module("torch_xla.experimental.scan")._scan_impl_pytree
    with torch.no_grad():
        return scan(body, (state, constant), sequences)[1]
