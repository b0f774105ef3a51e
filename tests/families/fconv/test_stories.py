"""`fconv_self_att`. Its loss depends on a batch's padding, so it is compared batch by batch."""

import pytest
from support.comparisons import assert_parity
from support.jobs import FCONV, ONE_SHAPE
from support.on_the_host import assert_same_as_stock

JOB = f"{FCONV} --arch fconv_self_att --self-attention True --project-input True"


@pytest.mark.parametrize(
    "flags",
    [
        "--gated-attention True --downsample True --multihead-self-attention-nheads 2",
        "--encoder-attention True --multihead-attention-nheads 2 --project-input False",
    ],
)
def test_options(elsewhere, made_up, flags):
    elsewhere(assert_same_as_stock, made_up / "mt", JOB, flags)


@pytest.mark.slow
def test_training_is_the_stock_modules(made_up):
    assert_parity(made_up / "mt", JOB, ONE_SHAPE, "--max-update 3", devices=2)
