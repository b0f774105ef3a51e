"""The CMLM, and the plain non-autoregressive Transformer."""

import pytest
from support.jobs import ADAM, DECODER, ENCODER
from support.on_the_host import assert_same_as_stock
from support.training import assert_same_training

JOB = (
    f"--task translation_lev --criterion nat_loss --label-smoothing 0.1 {ENCODER} {DECODER} {ADAM}"
)
PLAIN = "--arch nonautoregressive_transformer --noise full_mask"


@pytest.mark.parametrize(
    "flags",
    [
        "--arch cmlm_transformer --noise random_mask --length-loss-factor 0.5",
        f"{PLAIN} --pred-length-offset --sg-length-pred",
        f"{PLAIN} --src-embedding-copy",
    ],
)
def test_options(elsewhere, made_up, flags):
    elsewhere(assert_same_as_stock, made_up / "mt", JOB, flags)


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    """The loss is a batch's mean, so both sides need the same batches: of one sentence each."""
    flags = "--arch cmlm_transformer --noise full_mask --batch-size 1 --train-subset valid"
    assert_same_training(tmp_path, made_up / "mt", JOB, flags)
