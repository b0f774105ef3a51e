"""What torch_xla has traced, as an operation of JAX's."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.extend
import numpy as np
import torch
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

Type = tuple[tuple[int, ...], np.dtype]
RANDOM_BYTES = "random_bytes"
"""The target of a custom call in a trace, which stands for XLA's generator."""


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def type_of(tensor: torch.Tensor) -> Type:
    return tuple(tensor.shape), numpy_dtype(tensor.dtype)


@dataclass(frozen=True)
class Module:
    """A program with no sharding in it, and no side effect."""

    digest: str
    results: tuple[Type, ...]
    hlo: bytes = field(compare=False, repr=False)

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return _call.bind(*operands, module=self)


def _as(value: ir.Value, wanted: ir.Type) -> ir.Value:
    """torch_xla may hold a tensor in another type than torch says."""
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _draw_bytes(operation: ir.Operation) -> ir.WalkResult:
    is_call = operation.name == "stablehlo.custom_call"
    if is_call and operation.attributes["call_target_name"].value.startswith(RANDOM_BYTES):
        with ir.InsertionPoint(operation):
            of_state = ir.RankedTensorType.get([2], ir.IntegerType.get_unsigned(64))
            state = stablehlo.bitcast_convert(of_state, operation.operands[0])
            default = stablehlo.RngAlgorithmAttr.get("DEFAULT")
            _, drawn = stablehlo.rng_bit_generator(of_state, operation.result.type, default, state)
        operation.result.replace_all_uses_with(drawn)
        operation.erase()
    return ir.WalkResult.ADVANCE


def _lower(context: Any, *operands: ir.Value, module: Module) -> list[ir.Value]:
    parsed = ir.Module.parse(hlo_to_stablehlo(module.hlo))
    parsed.operation.walk(_draw_bytes)
    main = ir.SymbolTable(parsed.operation)["main"]
    # They call every constant replicated, and would have XLA fall back on its old partitioner.
    for function, name in itertools.product(parsed.body.operations, ("arg_attrs", "res_attrs")):
        if name in function.attributes:
            del function.attributes[name]
    inputs, results, home = main.type.inputs, main.type.results, context.module_context
    name = mlir.merge_mlir_modules(home.module, "traced", parsed, dst_symtab=home.symbol_table)
    call = func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(map(_as, operands, inputs)))
    wanted = (
        ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))
        for shape, dtype in module.results
    )
    return list(map(_as, call.results, wanted))


_call = jax.extend.core.Primitive("traced")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, module: [jax.core.ShapedArray(*x) for x in module.results])
mlir.register_lowering(_call, _lower)
