"""`fairseq-tpu parity`."""

import argparse
import json
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive
from fairseq_tpu.errors import UsageError
from fairseq_tpu.parity import logs, runs
from fairseq_tpu.parity.verdict import Verdict, compare

_RUN_UPDATES = 20


def describe(verdict: Verdict) -> str:
    lines = [f"{'PASS' if verdict.passed else 'FAIL'} at a tolerance of {verdict.tolerance:g}"]
    if updates := list(verdict.differences):
        worst = max(updates, key=verdict.differences.__getitem__)
        lines += [
            f"  updates compared:     {len(updates)}, from {updates[0]} to {updates[-1]}",
            f"  largest difference:   {verdict.largest:.2e}, at update {worst}",
            f"  median difference:    {verdict.median:.2e}",
        ]
    if verdict.rounded and updates:
        lines.append("  note: these are of fairseq's logged loss and gnorm, beyond their rounding")
    if len(set(verdict.last_updates)) > 1:
        lines.append("  note: the logs end at updates {} and {}".format(*verdict.last_updates))
    if verdict.first_divergence is not None:
        lines.append(f"  first divergence:     update {verdict.first_divergence}")
    last = {subset: (update, a, b) for subset, update, a, b in verdict.validation}
    for subset, (update, a, b) in last.items():
        lines.append(f"  loss on {subset}: {a:g} and {b:g}, at update {update}")
    if verdict.cause:
        lines.append(f"  likely cause: {verdict.cause}")
    return "\n".join(lines)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _compare(args: argparse.Namespace, folder: Path) -> int:
    words = args.fairseq_arguments
    in_bf16, untested = any(flag in words for flag in runs.HALVES), []
    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance is {args.tolerance}; it must be 0 or more")
    if args.run_both:
        folder.mkdir(parents=True, exist_ok=True)
        words = runs.comparable(words, folder, args.updates or _RUN_UPDATES)
        (paths, facts), names = runs.run_both(words, folder), ["fairseq's own modules", "XLA"]
        untested = runs.untested(words, facts)
    elif len(words) == 2:
        paths, names = (Path(words[0]), Path(words[1])), words
    else:
        raise UsageError("name two logs, or give --run and the job's fairseq-train arguments")
    a, b = logs.on_common_ground(*map(logs.read, paths))
    if args.updates:
        a, b = a.up_to(args.updates), b.up_to(args.updates)
    usual = 1e-2 if in_bf16 else 1e-3 if "coarse chips" in a.notes | b.notes else 1e-4
    tolerance = usual if args.tolerance is None else args.tolerance
    verdict = compare(a, b, tolerance)
    report = {**asdict(verdict), "not_tested": untested}
    lines = [describe(verdict), *(f"  not tested: {what}" for what in untested)]
    if args.run_both and not verdict.passed:
        report["first_module"] = fault = runs.locate(words, folder, tolerance)
        if fault:
            line = "  first module whose {part} differs: {module} (by {difference:.1e})"
            lines.append(line.format(**fault))
        else:
            advice = "look at the loss, the optimizer or rounding"
            lines.append(f"  no module differs on one example, so {advice}")
    print(json.dumps(_finite(report), indent=1) if args.json else "\n".join(lines))
    if args.plot:
        from fairseq_tpu.parity.plot import draw

        draw((a, b), names, verdict, args.plot)
    return 0 if verdict.passed else 1


def _run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        return _compare(args, args.keep or Path(scratch))


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "parity",
        help="compare the losses of two runs",
        allow_abbrev=False,
        usage="%(prog)s [options] A.log B.log\n"
        "       %(prog)s [options] --run <fairseq-train arguments>",
        description="Compare two runs' losses. One of two logs may be that of plain fairseq.",
        epilog="Exit status: 0 if they agree, 1 if they do not, 2 if they cannot be read or run.",
    )
    parser.add_argument(
        "--run",
        dest="run_both",
        action="store_true",
        help="train on XLA and with fairseq's own modules, both with --parity",
    )
    parser.add_argument(
        "--updates",
        type=positive,
        metavar="N",
        help=f"compare up to update N (default: all of two logs; --run trains {_RUN_UPDATES})",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="relative (default: 1e-4; 1e-3 on chips before v6e; 1e-2 for --run in half precision)",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw both curves and their difference"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the logs of --run here")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.set_defaults(run=_run, takes_fairseq_arguments=True)
