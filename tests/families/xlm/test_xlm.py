"""XLM."""

import pytest
from support.comparisons import assert_parity
from support.jobs import ADAM, ENCODER
from support.on_the_host import complaint
from support.training import assert_same_training

JOB = (
    f"--task cross_lingual_lm --criterion legacy_masked_lm_loss --arch xlm_base {ENCODER} {ADAM} "
    "--tokens-per-sample 32 --monolingual-langs de,en --num-segment 2 --attention-dropout 0"
)


def test_too_few_segments_are_named(elsewhere, made_up):
    flags = "--masked-lm-only --num-segment 1"
    assert "--num-segment is 1" in elsewhere(complaint, made_up / "xlm", JOB, flags)


@pytest.mark.slow
def test_two_languages_are_the_stock_modules(made_up):
    flags = "--masked-lm-only --shuffle --batch-size 4 --max-update 3 --num-batch-buckets 1"
    assert_parity(made_up / "xlm", JOB, flags, devices=2)


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    """With one language and one block in a batch, nothing is left to the order of the batches."""
    flags = "--masked-lm-only --monolingual-langs de --batch-size 1 --train-subset valid"
    assert_same_training(tmp_path, made_up / "xlm", JOB, flags)
