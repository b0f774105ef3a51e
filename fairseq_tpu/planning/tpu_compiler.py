"""Compile one exported graph with libtpu.

It runs in a process of its own, with the environment that `processes.py` gives it:
`python -m fairseq_tpu.planning.tpu_compiler TOPOLOGY GRAPH.jax OPTIONS`. It writes `GRAPH.json`,
and the compiled program as `GRAPH.txt`.
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from fairseq_tpu.machine.chips import Topology, parse_topology
from fairseq_tpu.xla.exports import compile_exported, devices_of_slice

_COLLECTIVE = re.compile(
    r" = (\(.*?\)|\S+) "
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def _bytes_in(types: str) -> list[int]:
    return [
        math.prod(int(n) for n in sizes.split(",") if n) * max(1, int(bits or 8) // 8)
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    ]


def figures_of(executable: Any, text: str) -> dict[str, Any]:
    memory, cost = executable.memory_analysis(), executable.cost_analysis()
    found = [(kind, _bytes_in(types)) for types, kind in _COLLECTIVE.findall(text)]
    return {
        "argument_bytes": memory.argument_size_in_bytes,
        "new_output_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "flops": cost["flops"],
        "collectives": dict(Counter(kind for kind, _ in found)),
        "largest_collective_bytes": max((size for _, sizes in found for size in sizes), default=0),
    }


def main(topology: Topology, graph: Path, options: dict[str, int]) -> None:
    devices = devices_of_slice(topology.compiler_name, topology.compiler_options)
    try:
        executable = compile_exported(graph.read_bytes(), devices, **options)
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
        text = executable.as_text()
        graph.with_suffix(".txt").write_text(text)
        result = figures_of(executable, text)
    graph.with_suffix(".json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(parse_topology(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
