"""Add up what the compiler says about a job, and search for the batch that fits."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import Topology
from fairseq_tpu.planning import processes

Report = dict[str, Any]

_MOST_TRIALS = 8
_CLOSE_ENOUGH = 1.04


def _generates(graph: str) -> bool:
    return graph.startswith(("encoding ", "decoding "))


def _advice(job: Report, state_share: float) -> list[str]:
    settings = job["settings"]
    last = job["graphs"][-1]["name"]
    if last == "validation" or _generates(last):
        smaller = ["lower the beam in --eval-bleu-args, or add --generate-on-host"]
        return ["lower --max-tokens-valid or --batch-size-valid", *smaller * _generates(last)]
    if settings["tables"]:
        return [
            "raise --tpu-model-parallel-group-len, on more devices if need be",
            "lower --batch-size",
        ]
    smaller = [
        "lower --max-tokens and raise --update-freq to match; --fit finds the largest that fits"
    ]
    smaller += ["add --bf16"] * (not settings["bf16"])
    smaller += ["add --checkpoint-activations"] * (not settings["recomputes"])
    spread = ["drop --no-sharding"] * (not settings["shard_optimizer"])
    spread += ["add --ddp-backend fully_sharded"] * (
        not (settings["shard_weights"] or settings["one_graph"])
    )
    ordered = spread + smaller if state_share > 0.5 else smaller + spread
    return [*ordered, "choose a TPU with more memory, such as v4, v6e or v5p"]


def largest_shapes(shapes: Sequence[Report]) -> set[str]:
    """The first, which has the most slots, and the one with the most attention."""
    attending = max(shapes, key=lambda shape: shape["rows"] * shape["length"] ** 2)
    return {shapes[0]["shape"], attending["shape"]}


def plan(
    words: Sequence[str],
    topology: Topology,
    folder: Path,
    shapes_only: bool = False,
    largest_only: bool = False,
) -> Report:
    job = processes.trace(words, topology, folder, shapes_only)
    limit = topology.generation.memory
    job |= {"topology": topology.name, "devices": topology.devices, "memory_limit_bytes": limit}
    if shapes_only:
        return job
    shapes = {shape["shape"]: shape for shape in job["shapes"]}
    compiled: list[Report] = []
    graphs = job.pop("graphs")
    if largest_only:
        largest = largest_shapes(job["shapes"])
        graphs = [
            graph for graph in graphs if graph["name"] in largest or _generates(graph["name"])
        ]
        job["notices"].append("only the largest shapes were compiled; other graphs may need more")
    for graph in graphs:
        figures = {"name": graph["name"], **processes.compile_graph(graph, topology)}
        parts = (
            "argument_bytes",
            "new_output_bytes",
            "temporary_bytes",
            "code_bytes",
            "exhausted_bytes",
        )
        # What lies on the device too, though this graph does not read it.
        figures["other_bytes"] = graph["other_bytes"]
        figures["memory_bytes"] = sum(figures.get(part, 0) for part in (*parts, "other_bytes"))
        if graph["name"] in shapes:
            figures["model_flops"] = shapes[graph["name"]]["model_flops"]
            if "flops" in figures:
                figures["seconds_at_least"] = figures["flops"] / topology.generation.peak_flops
        compiled.append(figures)
        if figures["memory_bytes"] > limit:
            break
    # Every graph's code stays loaded.
    code = sum(figures.get("code_bytes", 0) for figures in compiled)
    for figures in compiled:
        figures["memory_bytes"] += code - figures.get("code_bytes", 0)
    peak = max(figures["memory_bytes"] for figures in compiled)
    job |= {"graphs": compiled, "memory_bytes": peak, "fits": peak <= limit, "host_operations": []}
    if not job["fits"]:
        job["advice"] = _advice(job, (8 * job["weights"] + job["optimizer_bytes"]) / peak)
    return job


def search(
    trial: Callable[[int], tuple[float, float]], start: int, step: int, limit: float
) -> int | None:
    """The largest multiple of `step` that fits. A trial gives its memory and the fixed part.

    Memory grows about linearly with the batch, and a trial takes minutes, so we extrapolate.
    """
    fitting, too_large = 0, None
    size, seen = max(step, start // step * step), []
    for _ in range(_MOST_TRIALS):
        memory, fixed = trial(size)
        seen.append((size, memory))
        if memory <= limit:
            fitting = size
        else:
            too_large = size
        other, its_memory = seen[-2] if len(seen) > 1 else (0, fixed)
        slope = (memory - its_memory) / (size - other)
        blind_guess = size * (2 if memory <= limit else 0.5)
        guess = size + (limit - memory) / slope if slope > 0 else blind_guess
        if fitting and max(guess, fitting) < fitting * _CLOSE_ENOUGH and guess >= fitting:
            break
        if too_large is not None and too_large <= max(fitting + step, fitting * _CLOSE_ENOUGH):
            break
        if too_large is not None and not fitting < guess < too_large:
            guess = (fitting + too_large) / 2
        size = max(fitting + step, int(min(guess, 8 * size)) // step * step)
    return fitting or None


def fit(words: Sequence[str], topology: Topology, folder: Path) -> Report:
    named = ("--input-shapes", "--input_shapes", "--batch-size", "--max-sentences")
    if given := [word for word in words if word.partition("=")[0] in named]:
        raise UsageError(
            f"--fit searches for --max-tokens, and {given[0]} would bound the batch; drop it"
        )
    first = processes.trace(words, topology, folder / "shapes", shapes_only=True)
    step = max(shape["length"] for shape in first["shapes"])

    def with_tokens(tokens: int) -> list[str]:
        return [*words, "--max-tokens", str(tokens)]

    def trial(tokens: int) -> tuple[float, float]:
        report = plan(with_tokens(tokens), topology, folder / str(tokens), largest_only=True)
        verdict = "fits" if report["fits"] else "does not fit"
        print(
            f"--max-tokens {tokens}: {report['memory_bytes'] / 2**30:.2f} GiB, {verdict}",
            file=sys.stderr,
        )
        fixed = report["graphs"][0].get("argument_bytes", 0) + report["graphs"][0]["other_bytes"]
        return report["memory_bytes"], fixed

    best = search(trial, first["max_tokens"], step, topology.generation.memory) or step
    while True:
        # The trials compiled the largest shapes alone; the other graphs need a little room too.
        report = plan(with_tokens(best), topology, folder / str(best))
        if report["fits"] or best == step:
            return {**report, "largest_max_tokens": best if report["fits"] else None}
        best = max(step, int(best / _CLOSE_ENOUGH) // step * step)
