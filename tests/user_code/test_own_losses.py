"""A user's loss gets the cheapest layout that leaves it alone."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.commands import PLUGIN, gloo_ranks, reference, refusal, train, xla
from support.comparisons import (
    assert_same_logs_at_each_update,
    assert_same_run,
    assert_same_updates,
)
from support.jobs import ADAM, TRANSFORMER

from fairseq_tpu.step.stand_ins import Dropout

slow = pytest.mark.slow
OWN = ["--user-dir", Path(__file__).parents[1] / "own_code"]
JOB = f"{TRANSFORMER} {ADAM} --train-subset valid --valid-subset test"
"""40 pairs to train on, and 6 to validate."""


def same_run(pairs, flags, **options):
    return assert_same_run(pairs, JOB, flags, devices=2, own=OWN, **options)


@slow
@pytest.mark.parametrize("batches", ["--batch-size 6", "--max-tokens 200"])
def test_negatives_from_the_batch(pairs, batches):
    ours = same_run(pairs, f"--criterion contrastive {batches}")
    assert "the loss would count filler rows" in ours.output


@slow
@pytest.mark.parametrize(
    ("criterion", "layout"),
    [
        ("r_drop --sentence-avg", "packed shapes for each of 2 devices"),
        ("mean_of_batch", "the loss depends on which examples share a batch"),
        ("logs_a_mean", "the logged 'length' depends on which examples share a batch"),
        ("lightly_contrastive", "the loss would count filler rows"),
        ("counts_padding --batch-size 20", "at /"),
    ],
)
def test_each_kind_of_loss_finds_its_layout(pairs, criterion, layout):
    ours = same_run(pairs, f"--batch-size 6 --criterion {criterion}")
    assert layout in ours.output
    assert "traced anew" not in ours.output


@slow
@pytest.mark.parametrize(
    ("criterion", "flags"),
    [
        ("two_views", "--dropout 0.1"),
        ("two_views", "--dropout 0 --attention-dropout 0.3 --checkpoint-activations"),
        ("doubled_batch", "--dropout 0.1 --parity"),
        ("noised_views", "--dropout 0"),
        ("gated_by_chance", "--dropout 0"),
    ],
)
def test_a_term_that_chance_makes_may_not_count_padding(pairs, criterion, flags):
    job = (pairs, JOB, xla(2), "--batch-size 6 --num-batch-buckets 2 --criterion", criterion, flags)
    said = refusal(*job, plugin=[PLUGIN, OWN])
    assert "padding changes its result, at " in said
    assert "(`return (first - second).square().mean(dim=-1).sum()`)" in said
    assert re.search(r"with --num-batch-buckets [3-7]$", said)


@slow
@pytest.mark.parametrize("switch", ["number", "tensor"])
def test_a_term_that_a_hook_switches_on_for_a_while(pairs, switch):
    flags = "--task switches --criterion switched --batch-size 6 --max-update 8"
    ours = same_run(pairs, flags, env={"SWITCH": switch}, late_graphs=True)
    before, after = ours.output.split("a term that has come on needs another layout")
    assert "packed shapes" in before and "batch shapes" in after


@slow
def test_each_replica_counts_its_own_calls(pairs, tmp_path):
    """A step with two shapes runs the criterion's Python twice."""
    job = (pairs, JOB, "--criterion counts_calls --dropout 0 --max-epoch 2 --no-save")
    job += ("--batch-size 12 --required-batch-size-multiple 1 --num-workers 0",)
    ours = train(*job, xla(2), plugin=[PLUGIN, OWN])
    assert_same_logs_at_each_update(ours, gloo_ranks(2, tmp_path, OWN, *job))


@slow
def test_validation_meets_the_state_that_its_replica_has_trained(pairs):
    job = (pairs, JOB, "--arch own --batch-size 20 --adam-eps 1e-3")
    ours = assert_same_run(job, devices=2, replicas=1, own=OWN, env={"PARTS": "batch_norm"})
    assert "1 of the 2 devices idle" in ours.output


@slow
def test_named_shapes_keep_a_batchs_examples_together(pairs):
    job = (
        pairs,
        JOB,
        "--criterion contrastive --input-shapes 6x64 --parity --no-save --max-epoch 1",
    )
    ours, stock = (train(*job, side, plugin=[PLUGIN, OWN]) for side in (xla(2), reference(2)))
    assert_same_updates(ours, stock)
    assert ours.graphs()[1] == 0


def test_the_stand_in_for_dropout_ignores_padding_and_shows_rates_and_passes():
    x = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))

    def dropped(*calls):
        with Dropout(tells_passes_apart=True).standing_in():
            return [F.dropout(values, rate) for values, rate in calls]

    first, second = dropped((x, 0.1), (x, 0.1))
    (padded,), (heavier,) = dropped((F.pad(x, (0, 0, 2, 1, 0, 2)), 0.1)), dropped((x, 0.2))
    np.testing.assert_allclose(padded[:3, 2:7], first, atol=1e-6)
    assert min((first - other).norm() for other in (x, second, heavier)) > 0.05 * x.norm()
