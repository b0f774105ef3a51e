"""Lightweight and dynamic convolutions."""

import pytest
from support.jobs import ADAM, DECODER, ENCODER, SMOOTHED
from support.on_the_host import assert_same_as_stock, complaint
from support.training import assert_same_training

JOB = (
    f"--arch lightconv {ENCODER} {DECODER} {ADAM} {SMOOTHED} "
    "--encoder-kernel-size-list [5] --decoder-kernel-size-list [3]"
)
LM = f"--task language_modeling --arch lightconv_lm {DECODER} --decoder-kernel-size-list [4]"


@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("mt", f"{JOB} --pack --decoder-conv-type lightweight --share-all-embeddings"),
        ("mt", f"{JOB} --encoder-conv-type lightweight --weight-softmax 0 --left-pad-target"),
        ("mt", f"{JOB} --decoder-kernel-size-list [31] --decoder-glu 0 --encoder-learned-pos"),
        ("lm", f"{LM} --sample-break-mode eos --pack"),
    ],
)
def test_options(elsewhere, made_up, data, job):
    elsewhere(assert_same_as_stock, made_up / data, job)


def test_an_even_kernel_is_named(elsewhere, made_up):
    assert "even size 4" in elsewhere(
        complaint, made_up / "mt", JOB, "--encoder-kernel-size-list [4]"
    )


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    flags = "--encoder-conv-type lightweight --input-dropout 0"
    assert_same_training(tmp_path, made_up / "mt", JOB, flags)
