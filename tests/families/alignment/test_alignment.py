"""Translation with word alignments."""

import numpy as np
import pytest
from support.jobs import ADAM, DECODER, ENCODER
from support.on_the_host import assert_same_as_stock
from support.training import assert_same_training

JOB = (
    f"--arch transformer_align {ENCODER} {DECODER} {ADAM} --alignment-layer 0 "
    "--criterion label_smoothed_cross_entropy_with_alignment --label-smoothing 0.1"
)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--load-alignments --left-pad-target --alignment-heads 2 --alignment-lambda 2",
        "--load-alignments --pack --full-context-alignment --sentence-avg",
    ],
)
def test_options(elsewhere, made_up, flags):
    elsewhere(assert_same_as_stock, made_up / "mt", JOB, flags)


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    ours = assert_same_training(tmp_path, made_up / "mt", JOB, "--load-alignments")
    losses = [result.values("train", "alignment_loss") for result in (ours, ours.stock)]
    assert losses[0].min() > 1
    np.testing.assert_allclose(*losses, rtol=1e-4)
