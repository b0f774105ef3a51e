"""Hold what a command generates on the devices against fairseq without the plugin."""

import re

import numpy as np

from support.commands import PLUGIN, run, xla

_SCORED = re.compile(r"^([HDP]-\d+)\t(.*)$", re.M)


def _lines(output):
    """The lines without their scores, and the scores."""
    scores = []

    def take(found):
        numbers, _, text = found[2].partition("\t")
        scores.append(list(map(float, numbers.split())))
        return f"{found[1]}\t{text}"

    plain = _SCORED.sub(take, output).splitlines()
    return [line for line in plain if re.match(r"[STHDP]-\d+\t|Generate ", line)], scores


def assert_same_output(ours, stock):
    (lines, scores), (expected, its_scores) = _lines(ours.output), _lines(stock.output)
    assert lines == expected and scores
    for mine, its in zip(scores, its_scores, strict=True):
        # A P line is rounded to four places, and holds differences of fp32 running sums.
        rounding = 1e-4 + 2 * np.spacing(np.float32(abs(sum(its)))) if len(its) > 1 else 0
        np.testing.assert_allclose(mine, its, atol=1.1e-4 + rounding, rtol=1e-6)


def assert_generates_as_stock(*job, devices=2, command="generate", stock=""):
    job = (*job, "--num-workers 0 --no-progress-bar")
    ours = run(command, *job, PLUGIN, xla(devices), "--metrics-debug")
    assert "on the host" not in ours.output and not ours.host_operations()
    assert_same_output(ours, run(command, *job, stock, "--cpu"))
    return ours


def counts_of(result):
    found = re.findall(
        r"(\d+) sentences in (\d+) steps and (\d+) reads; (\d+) graphs", result.output
    )
    return dict(zip(("sentences", "steps", "reads", "graphs"), map(int, found[-1]), strict=True))
