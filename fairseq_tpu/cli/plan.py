"""`fairseq-tpu plan`."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import GIB, parse_topology
from fairseq_tpu.planning import processes, report


def _graph_line(graph: dict[str, Any]) -> str:
    start = f"  {graph['name']:<24}{graph['memory_bytes'] / GIB:>10.2f}"
    if "flops" not in graph:
        return f"{start}  at least; the compiler ran out of memory"
    bound = f"{1000 * graph['seconds_at_least']:.1f}" if "seconds_at_least" in graph else ""
    collectives = ", ".join(f"{n} {kind}" for kind, n in graph["collectives"].items()) or "none"
    temporary, gigaflops = graph["temporary_bytes"] / GIB, graph["flops"] / 1e9
    return f"{start}{temporary:>12.2f}{gigaflops:>10.1f}{bound:>14}  {collectives}"


def describe(job: dict[str, Any]) -> str:
    limit = job["memory_limit_bytes"] / GIB
    lines = [
        f"{job['topology']}: {job['devices']} devices with {limit:.2f} GiB each",
        "shapes: "
        + ", ".join(f"{shape['shape']} ({shape['steps']} steps)" for shape in job["shapes"]),
        f"real tokens: {job['real_share']:.1%}, or {job['real_share_with_filler']:.1%} "
        "with filler rows",
        *(f"notice: {notice}" for notice in job["notices"]),
    ]
    if "graphs" not in job:
        return "\n".join(lines)
    lines += [
        f"{job['weights']:,} trained weights; no host read or CPU fallback in the update",
        "",
        "The TPU compiler's figures for one device:",
        "  graph                     HBM, GiB   temporary     GFLOP  ms, at least  collectives",
        *map(_graph_line, job["graphs"]),
        "The time is a lower bound, FLOPs over the chip's peak; a real step takes longer.",
        "",
        f"{'fits' if job['fits'] else 'DOES NOT FIT'}: {job['memory_bytes'] / GIB:.2f} of "
        f"{limit:.2f} GiB",
        *(f"  - {advice}" for advice in job.get("advice", ())),
    ]
    if job.get("largest_max_tokens"):
        lines.append(f"the largest batch found that fits: --max-tokens {job['largest_max_tokens']}")
    return "\n".join(lines)


def _run(args: argparse.Namespace) -> int:
    topology = parse_topology(args.topology)
    words = args.fairseq_arguments
    if not words:
        raise UsageError("give the job's fairseq-train arguments after plan's own")
    if not args.shapes_only:
        processes.check_compiler()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        if args.fit:
            job = report.fit(words, topology, folder)
        else:
            job = report.plan(words, topology, folder, args.shapes_only, args.largest_only)
    print(json.dumps(job, indent=1) if args.json else describe(job))
    return 0 if job.get("fits", True) else 1


def add_parser(commands: Any) -> None:
    summary = "compile a job's update with the TPU's own compiler, without a TPU"
    parser = commands.add_parser(
        "plan",
        help=summary,
        allow_abbrev=False,
        usage="%(prog)s --topology NAME [options] <fairseq-train arguments>",
        description=f"C{summary[1:]}, and report its shapes, memory, FLOPs and collectives.",
        epilog="Exit status: 0 if the job fits, 1 if it does not, 2 if it cannot be compiled.",
    )
    parser.add_argument(
        "--topology", required=True, metavar="NAME", help="v3-8, v4-8, v5e-8, v5p-8, v6e-256, ..."
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--shapes-only", action="store_true", help="compile nothing; needs no extra")
    scope.add_argument(
        "--largest-only",
        action="store_true",
        help="compile only the shapes with the most slots and the most attention",
    )
    scope.add_argument(
        "--fit", action="store_true", help="search for the largest --max-tokens that fits"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the graphs and logs here")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_run, takes_fairseq_arguments=True)
