"""Compile one recorded graph with libtpu, through JAX's private interface to it.

It runs in a process of its own, with the environment that `processes.py` gives it:
`python -m fairseq_tpu.planning.tpu_compiler TOPOLOGY GRAPH.hlo DONATED`. It writes `GRAPH.json`,
and the compiled program as `GRAPH.txt`.
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

from fairseq_tpu.chips import Topology, parse_topology

_COLLECTIVE = re.compile(
    r" = (\(.*?\)|\S+) "
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def as_stablehlo(hlo: bytes, donated: list[int]) -> bytes:
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))
        main = ir.SymbolTable(module.operation)["main"]
        known = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else None  # noqa: SIM401
        arguments = []
        for number in range(len(main.arguments)):
            own = (
                {a.name: a.attr for a in ir.DictAttr(ir.ArrayAttr(known)[number])} if known else {}
            )
            if number in donated:
                own["jax.buffer_donor"] = ir.BoolAttr.get(True)
            arguments.append(ir.DictAttr.get(own))
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(arguments)
        return mlir.module_to_bytecode(module)


def _compile(program: bytes, topology: Topology) -> Any:
    devices = topologies.get_topology_desc(
        topology.compiler_name, "tpu", **topology.compiler_options
    ).devices
    options = xla_client.CompileOptions()
    build = options.executable_build_options
    build.num_replicas, build.num_partitions = 1, len(devices)
    build.device_assignment = xla_client.DeviceAssignment.create(
        np.array([[d.id for d in devices]])
    )
    if len(devices) > 1:
        build.use_spmd_partitioning = True
        build.allow_spmd_sharding_propagation_to_output = [True]
        # A placeholder cannot carry its sharding, so the graph states it right after.
        build.allow_spmd_sharding_propagation_to_parameters = [True]
    return devices[0].client.compile(program, xla_client.DeviceList(tuple(devices)), options)


def _bytes_in(types: str) -> list[int]:
    return [
        math.prod(int(n) for n in sizes.split(",") if n) * max(1, int(bits or 8) // 8)
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    ]


def _figures(executable: Any, text: str) -> dict[str, Any]:
    memory, cost = executable.get_compiled_memory_stats(), executable.cost_analysis()
    found = [(kind, _bytes_in(types)) for types, kind in _COLLECTIVE.findall(text)]
    return {
        "argument_bytes": memory.argument_size_in_bytes,
        "new_output_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "flops": (cost[0] if isinstance(cost, list) else cost)["flops"],
        "collectives": dict(Counter(kind for kind, _ in found)),
        "largest_collective_bytes": max((size for _, sizes in found for size in sizes), default=0),
    }


def main(topology: Topology, graph: Path, donated: list[int]) -> None:
    try:
        executable = _compile(as_stablehlo(graph.read_bytes(), donated), topology)
    except Exception as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"Used ([\d.]+)([KMGT]) of ", str(error))
        single = re.search(r"Allocation \(size=(\d+)\)", str(error))
        if not used and not single:
            raise
        needed = float(used[1]) * _UNITS[used[2]] if used else single and int(single[1])
        result = {"exhausted_bytes": needed}
        graph.with_suffix(".txt").write_text(str(error))
    else:
        text = executable.hlo_modules()[0].to_string()
        graph.with_suffix(".txt").write_text(text)
        result = _figures(executable, text)
    graph.with_suffix(".json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(parse_topology(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
