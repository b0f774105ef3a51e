"""Classification, regression and ranking."""

import shutil

import numpy as np
import pytest
from support.commands import train
from support.comparisons import assert_same_run
from support.jobs import ADAM, DECODER, ENCODER
from support.on_the_host import assert_same_as_stock, complaint
from support.training import assert_same_training

GLUE = "--task sentence_prediction --criterion sentence_prediction --init-token 0 --num-classes 2"
RACE = "--task sentence_ranking --criterion sentence_ranking --init-token 0 --num-classes 4"
ROBERTA = f"--arch roberta_base {ENCODER} --max-positions 64 --attention-dropout 0"
BART = f"--arch bart_base {ENCODER} {DECODER} --attention-dropout 0 --add-prev-output-tokens"
SCORES = "--regression-target --num-classes 1"


@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("glue", f"{GLUE} {ROBERTA} --mha-reg-scale-factor 0.01 --ffn-reg-scale-factor 0.02"),
        ("glue", f"{GLUE} {ROBERTA} {SCORES} --max-positions 20 --shorten-method random_crop"),
        ("glue", f"{GLUE} {BART} --separator-token 2 --spectral-norm-classification-head"),
        ("race", f"{RACE} {ROBERTA} --max-option-length 6 --separator-token 2 --no-shuffle"),
        ("race", f"{RACE} {ROBERTA} --spectral-norm-classification-head"),
    ],
)
def test_options(elsewhere, made_up, data, job):
    elsewhere(assert_same_as_stock, made_up / data, job)


def test_several_scores_in_a_file_from_windows(elsewhere, made_up, tmp_path):
    data = shutil.copytree(made_up / "glue", tmp_path / "glue")
    lines = "".join(f"{n / 100} -1e-1\r\n" for n in range(200))
    (data / "label/train.label").write_text(f"\ufeff{lines}\r\n")
    elsewhere(assert_same_as_stock, data, GLUE, ROBERTA, SCORES, "--num-classes 2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "job", "labels", "message"),
    [
        ("glue", f"{GLUE} {ROBERTA} --num-classes 1", None, "class 2, but --num-classes is 1"),
        ("glue", f"{GLUE} {ROBERTA} {SCORES}", "1\nnan\n", "train.label, line 2: 'nan' is not"),
        ("glue", f"{GLUE} {ROBERTA} {SCORES}", "1\n2\n", "train.label has 2"),
        ("glue", f"{GLUE} {BART} --max-positions 20 --shorten-method truncate", None, "</s> off"),
        ("glue", f"{GLUE} {BART.rpartition(' ')[0]}", None, "needs --add-prev-output-tokens"),
        ("race", f"{RACE} {ROBERTA}", "0\n1\n4\n", "line 3: '4' is not an option from 0 to 3"),
        ("race", f"{RACE} {ROBERTA} --num-classes 5", None, "input5/train.idx"),
        ("race", f"{RACE} {ROBERTA} --save-predictions /dev/null", None, "--save-predictions"),
    ],
)
def test_what_is_wrong_is_named(elsewhere, made_up, tmp_path, data, job, labels, message):
    data = shutil.copytree(made_up / data, tmp_path / data)
    if labels:
        (data / "label/train.label").write_text(labels)
    assert message in elsewhere(complaint, data, job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "job"), [("glue", f"{GLUE} {BART}"), ("race", f"{RACE} {ROBERTA}")]
)
def test_training_and_accuracy_are_stocks(made_up, tmp_path, data, job):
    # From BERT's initial weights all options score alike, and their gradients cancel to noise.
    job, start = (made_up / data, job, ADAM), tmp_path / "start"
    shake = "--cpu --batch-size 8 --lr 0.1 --adam-eps 1e-12 --max-update 2 --disable-validation"
    train(job, shake, "--num-workers 0 --save-dir", start, plugin="")
    ours = assert_same_training(
        tmp_path, job, "--finetune-from-model", start / "checkpoint_last.pt"
    )
    for tag in ("train", "valid"):
        np.testing.assert_equal(ours.values(tag, "accuracy"), ours.stock.values(tag, "accuracy"))


@pytest.mark.slow
def test_each_update_is_stocks(made_up):
    ours = assert_same_run(made_up / "glue", GLUE, ROBERTA, ADAM, "--lr 1e-3 --batch-size 8")
    assert "batch shapes for each of 8 devices" in ours.output
