"""Replicas whose batches have different shapes run side by side."""

import re
from pathlib import Path

import pytest
from support.comparisons import assert_same_run
from support.jobs import TRANSLATION

from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.feeding.groups import Group
from fairseq_tpu.step.branches import Branches

OWN = ["--user-dir", Path(__file__).parents[1] / "own_code"]
LONG, SHORT, UNPLANNED = (Shape(rows, (length,)) for rows, length in ((2, 32), (8, 8), (1, 99)))


def runs_of(*micro_steps):
    """Each micro-step is a shape, its busy devices, and its first replica."""
    group = Group(0, None)
    for number, (shape, busy, first) in enumerate(micro_steps):
        group.samples.append(dict.fromkeys(range(first, first + 3)))
        group.micro_steps.append(number)
        group.shapes.append(shape)
        group.busy.append(busy)
    runs = Branches({LONG: "long", SHORT: "short"}).runs(group, 3)
    return [(run.batches, run.branch is not None and run.branch.tolist()) for run in runs]


def test_which_micro_steps_share_a_run():
    assert runs_of((LONG, [2], 0), (SHORT, [0], 0)) == [([1, 0], [0, 1, 1])]
    for second in [(SHORT, [0], 3), (SHORT, [2], 0)]:
        assert runs_of((LONG, [2], 0), second) == [(["short", 0], [1] * 3), ([1, "long"], [0] * 3)]
    assert runs_of((UNPLANNED, [0], 0), (SHORT, [1], 0)) == [([0], False), ([1, "long"], [0] * 3)]


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "runs"), [(4, 1), (8, 3)])
def test_an_update_takes_no_more_runs_than_gpus_would(pairs, replicas, runs):
    """With eight replicas, the optimizer is a run of its own."""
    job = (pairs, TRANSLATION, "--criterion contrastive --max-tokens 160 --max-update 6")
    job += ("--disable-validation --required-batch-size-multiple 4",)
    ours = assert_same_run(job, devices=4, replicas=replicas, own=OWN, ours="--metrics-debug")
    assert len(ours.shapes()) > 1 and ours.graphs() == (min(runs, 2), 0)
    executed = int(re.search(r"ExecuteTime\s+TotalSamples: (\d+)", ours.output)[1])
    assert executed == 6 * runs + ours.graphs()[0]
