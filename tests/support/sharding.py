"""Read the graphs that XLA compiled, to see that an update is really spread over the devices."""

import math
import re
from dataclasses import dataclass

from support.commands import environment, train, xla

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.M)


@dataclass
class Instruction:
    name: str
    type: str
    operation: str
    rest: str

    @property
    def shapes(self):
        return [
            [int(n) for n in dims.split(",") if n]
            for dims in re.findall(r"\[([\d,]*)\]", self.type)
        ]

    @property
    def operands(self):
        return re.findall(r"([\w.-]+)(?:, |$)", self.rest.partition(")")[0])


def parse_graph(text):
    return [Instruction(*found) for found in _INSTRUCTION.findall(text)]


def read_graphs(folder, stage):
    paths = sorted(folder.glob(f"*{stage}_optimizations.txt"))
    return [parse_graph(path.read_text()) for path in paths]


def dump_graphs(folder, *job, **options):
    flags = f"{environment()['XLA_FLAGS']} --xla_dump_to={folder}"
    once = "--max-update 1 --disable-validation --no-save"
    return train(*job, once, env={"XLA_FLAGS": flags}, **options)


def matmul_flops(graphs):
    flops = 0
    for graph in graphs:
        by_name = {instruction.name: instruction for instruction in graph}
        for instruction in graph:
            if instruction.operation == "dot":
                left = by_name[instruction.operands[0]].shapes[0]
                axes = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", instruction.rest)[1]
                depth = math.prod(left[int(axis)] for axis in axes.split(",") if axis)
            elif instruction.operation == "convolution":
                kernel = by_name[instruction.operands[1]].shapes[0]
                labels = re.search(r"dim_labels=\w+_(\w+)->", instruction.rest)[1]
                depth = math.prod(kernel) // kernel[labels.index("o")]
            else:
                continue
            flops += 2 * depth * math.prod(instruction.shapes[0])
    return flops


def collectives(graph):
    kinds = ("all-", "collective-", "reduce-scatter")
    return [instruction for instruction in graph if instruction.operation.startswith(kinds)]


def assert_really_sharded(folder, *job, rows=2, length=32, **options):
    """Compare 8 devices with one that has the same global batch. Returns the share of FLOPs."""
    for devices in (8, 1):
        shape = f"--input-shapes {rows * 8 // devices}x{length}"
        dump_graphs(folder / str(devices), *job, xla(devices), shape, **options)
    (update,) = read_graphs(folder / "8", "after")
    (alone,) = read_graphs(folder / "1", "after")
    assert {instruction.operation for instruction in collectives(update)} == {
        "all-gather",
        "all-reduce",
    }
    weights = {math.prod(shape) for shape in alone[-1].shapes}
    for gathered in (i for i in collectives(update) if i.operation == "all-gather"):
        assert set(map(math.prod, gathered.shapes)) <= weights, "only weights are gathered"
    share = matmul_flops([update]) / matmul_flops([alone])
    assert 0 < share <= 1.15 / 8
    return share
