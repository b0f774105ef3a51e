"""Draw two runs' losses, and their difference."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from fairseq_tpu.errors import UsageError
from fairseq_tpu.parity.logs import Log
from fairseq_tpu.parity.verdict import Verdict

_SMALLEST = 1e-9
"""Where a difference of 0 is drawn."""


def _new_figure() -> Any:
    # A notebook hands down its backend, which matplotlib refuses on import if it is not installed.
    with mock.patch.dict(os.environ, MPLBACKEND="agg"):
        from matplotlib.figure import Figure
    return Figure(figsize=(8, 5), layout="constrained")


def draw(logs: Sequence[Log], names: Sequence[str], verdict: Verdict, path: Path) -> None:
    figure = _new_figure()
    has_norms = all("gnorm" in u.figures for log in logs for u in log.updates.values())
    has_norms = has_norms and verdict.rounded
    panels = figure.subplots(2 + has_norms, sharex=True, height_ratios=(3, 2, 2)[: 2 + has_norms])
    curves, differences = panels[0], panels[-1]
    per_sample = all(sum(u.sample_sizes) for log in logs for u in log.updates.values())
    styles = ({"color": "#8fb8de", "linewidth": 4}, {"color": "#b3261e", "linewidth": 1.2})
    lines = []
    for log, style in zip(logs, styles, strict=True):
        updates = sorted(log.updates.items())
        losses = [sum(u.losses) / (sum(u.sample_sizes) if per_sample else 1) for _, u in updates]
        lines += curves.plot(
            [n for n, _ in updates], losses, marker="." * (len(losses) < 3), **style
        )
        if has_norms:
            panels[1].plot(
                [n for n, _ in updates], [u.figures["gnorm"] for _, u in updates], **style
            )
            panels[1].set_ylabel("gnorm")
    for text in curves.legend(lines, names, frameon=False).get_texts():
        text.set_parse_math(False)  # A file's name may hold dollar signs.
    curves.set_ylabel("loss" if verdict.rounded else "RAWLOSS" + " per sample" * per_sample)
    largest = (
        "" if verdict.largest is None else f": the largest difference is {verdict.largest:.1e}"
    )
    largest += " beyond the logs' rounding" * bool(largest and verdict.rounded)
    curves.set_title(("PASS" if verdict.passed else "FAIL") + largest, loc="left")

    values = [max(value, _SMALLEST) for value in verdict.differences.values()]
    differences.plot(list(verdict.differences), values, ".", color="#333333", markersize=4)
    differences.axhline(
        max(verdict.tolerance, _SMALLEST),
        color="#b3261e",
        linestyle="--",
        linewidth=1,
        label="tolerance",
    )
    differences.set(yscale="log", xlabel="update", ylabel="relative difference")
    differences.legend(frameon=False, loc="best")
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise UsageError(f"--plot {path}: {error}") from None
