"""XLM."""

import pytest
from support.jobs import ADAM, ENCODER
from support.on_the_host import assert_same_as_stock, complaint
from support.training import assert_same_training

JOB = (
    f"--task cross_lingual_lm --criterion legacy_masked_lm_loss --arch xlm_base {ENCODER} {ADAM} "
    "--tokens-per-sample 32 --monolingual-langs de,en --num-segment 2 --attention-dropout 0"
)


@pytest.mark.parametrize("flags", ["--shuffle", "--monolingual-langs de --num-segment 1"])
def test_options(elsewhere, made_up, flags):
    elsewhere(assert_same_as_stock, made_up / "xlm", JOB, "--masked-lm-only", flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "--masked-lm-only"), ("--masked-lm-only --num-segment 1", "--num-segment is 1")],
)
def test_what_is_wrong_is_named(elsewhere, made_up, flags, message):
    assert message in elsewhere(complaint, made_up / "xlm", JOB, flags)


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    """With one language and one block in a batch, nothing is left to the order of the batches."""
    flags = "--masked-lm-only --monolingual-langs de --batch-size 1 --train-subset valid"
    assert_same_training(tmp_path, made_up / "xlm", JOB, flags)
