"""Adaptive input and softmax."""

import re

import numpy as np
import pytest
from support.commands import PLUGIN, run, xla
from support.jobs import ADAM, DECODER, ENCODER, LM
from support.on_the_host import assert_same_as_stock, complaint
from support.training import assert_same_training

# With the cutoff at 5, a frequent word has the pad's number in its band.
LOSS = "--criterion adaptive_loss --ddp-backend legacy_ddp --adaptive-softmax-cutoff 5,150"
INPUT = "--adaptive-input --adaptive-input-cutoff 5,150 --adaptive-input-factor 2"
TIED = (
    f"{INPUT} --adaptive-softmax-factor 2 --tie-adaptive-weights "
    "--decoder-input-dim 16 --decoder-output-dim 16"
)
CONV = (
    f"--task language_modeling --tokens-per-sample 32 --arch fconv_lm {ADAM} "
    "--decoder-embed-dim 16 --decoder-layers '[(16, 4)]'"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("lm", f"{LM} {LOSS} {TIED} --sample-break-mode eos --pack --sentence-avg"),
        ("lm", f"{LM} {LOSS} {INPUT} --decoder-input-dim 8 --decoder-output-dim 8"),
        ("lm", f"{LM} {INPUT} --sample-break-mode complete"),
        ("lm", f"{CONV} {LOSS} --sample-break-mode eos"),
        ("mt", f"--arch transformer {ENCODER} {DECODER} {LOSS}"),
    ],
)
def test_options(elsewhere, made_up, data, job):
    elsewhere(assert_same_as_stock, made_up / data, job)


def test_the_loss_needs_the_softmax(elsewhere, made_up):
    job = (made_up / "lm", LM, LOSS.rsplit(maxsplit=2)[0])
    assert "needs --adaptive-softmax-cutoff" in elsewhere(complaint, *job)


@pytest.mark.slow
@pytest.mark.parametrize("model", [f"{LM} {TIED} --tie-adaptive-proj", CONV], ids=["tied", "conv"])
def test_training_and_perplexity_are_stocks(made_up, tmp_path, model):
    assert_same_training(tmp_path, made_up / "lm", model, LOSS)
    job = (made_up / "lm", "--path", tmp_path / "ours/checkpoint_last.pt", "--max-tokens 128")
    job += ("--tokens-per-sample 32 --context-window 8 --num-workers 0",)
    runs = run("eval_lm", job, PLUGIN, xla(2)), run("eval_lm", job, "--cpu")
    losses = [float(re.search(r"Loss \(base 2\): ([\d.]+)", result.output)[1]) for result in runs]
    np.testing.assert_allclose(*losses, atol=2e-4)
