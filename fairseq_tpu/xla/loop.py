"""Loops that stay loops in the graph."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import torch
from torch import Tensor

from fairseq_tpu.xla.library import load_tracer
from fairseq_tpu.xla.tracing import lower

State = TypeVar("State")


class _Function:
    """What computes `outputs` from the placeholders of a loop's state, and what else it reads."""

    def __init__(self, outputs: list[Tensor]) -> None:
        hlo, self.inputs = lower("looped", outputs)
        self._count = len(outputs)
        builder = load_tracer().core.xla_builder
        self._computation = builder.computation_from_module_proto("looped", hlo)

    def __call__(self, operands: dict[int, Any]) -> list[Any]:
        operations = load_tracer().core.xla_builder.Op
        results = operations.call(self._computation, [operands[key] for key in self.inputs])
        return [results.get_tuple_element(place) for place in range(self._count)]


def repeat(
    goes_on: Callable[[State], Tensor], step: Callable[..., State], state: State, *constants: Any
) -> State:
    """`while goes_on(state): state = step(state, *constants)`, on nested tensors, with no gradient.

    Both functions may hold loops, and read other tensors of the trace. Those are computed anew in
    each round, from the graph's arguments on, so pass any that takes work among the `constants`.
    """
    first, structure = jax.tree.flatten((state, constants))
    if first[0].device.type != "xla":
        while goes_on(state):
            state = step(state, *constants)
        return state

    native, builder = load_tracer()._XLAC, load_tracer().core.xla_builder
    placeholders = [builder.create_placeholder_tensor(x.shape, x.dtype) for x in first]
    carried = native._get_tensors_handle(placeholders)
    before, fixed = structure.unflatten(placeholders)
    condition = _Function([goes_on(before).reshape(())])
    body = _Function(structure.flatten_up_to((step(before, *fixed), fixed)))
    read = {key: x for key, x in (condition.inputs | body.inputs).items() if key not in carried}
    keys = [*carried, *read]

    def test(*held: Any) -> Any:
        return condition(dict(zip(keys, held, strict=True)))[0]

    def once(*held: Any) -> Any:
        return builder.Op.tuple([*body(dict(zip(keys, held, strict=True))), *held[len(first) :]])

    def loop(*held: Any) -> Any:
        after = builder.Op.mkwhile(held, test, once)
        return builder.Op.tuple([after.get_tuple_element(place) for place in range(len(first))])

    tensors = [*first, *read.values()]
    computation = builder.create_computation("repeat", loop, builder.tensor_shape(tensors))
    last = native._xla_user_computation("xla::repeat", tensors, computation)
    return structure.unflatten(last)[0]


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
