"""Checkpoints between us and stock fairseq."""

import fractions
import re

import numpy as np
import pytest
import torch
from support.commands import reference, refusal, run, train, xla
from support.comparisons import load
from support.jobs import ONE_SHAPE, TRANSLATION

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving.contents import drop_fused_copies, fused_copies

SCHEDULE = "--lr-scheduler inverse_sqrt --warmup-updates 20 --dropout 0"
# One update an epoch, which does not depend on who makes the batches.
WHOLE_SET = f"{TRANSLATION} {SCHEDULE} --batch-size 64 --update-freq 99"


@pytest.fixture(scope="module")
def stock(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(pairs, WHOLE_SET, "--cpu --max-epoch 6 --save-dir", folder, plugin="")


@pytest.mark.slow
def test_stock_fairseq_reads_our_checkpoint(pairs, tmp_path):
    ours = train(pairs, TRANSLATION, ONE_SHAPE, xla(8), "--max-update 5 --save-dir", tmp_path)
    path = tmp_path / "checkpoint_last.pt"
    needed = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert not [name for name in needed if "fairseq_tpu" in name or "xla" in name]
    saved = torch.load(path, weights_only=False)
    assert not [name for name in saved["model"] if re.search("_(weight|bias)$", name)]
    saved = load(tmp_path)
    assert "fairseq_tpu" not in str(saved["cfg"])
    assert not saved["cfg"].common.tpu
    assert saved["model"]["encoder.embed_tokens.weight"].equal(
        saved["model"]["decoder.output_projection.weight"]
    )
    stock = run(
        "validate", pairs, "--task translation --batch-size 8 --log-format json --path", path
    )
    np.testing.assert_allclose(
        stock.values("valid", "loss")[-1], ours.values("valid", "loss"), 1e-5
    )
    resumed = train(
        pairs, TRANSLATION, "--batch-size 4 --max-update 6 --save-dir", tmp_path, plugin=""
    )
    assert resumed.values("train_inner", "num_updates").tolist() == [6]


def trained_names(state):
    tied = ("decoder.embed_tokens.weight", "decoder.output_projection.weight")
    return [x for x in state["model"] if not x.endswith(("version", "_float_tensor", *tied))]


def as_fp16_run(state, step_in_group):
    """What FP16Optimizer stores: the state of one flat vector of all weights, and a loss scale."""
    saved = state["last_optimizer_state"]
    shapes = dict(enumerate(state["model"][name].shape for name in trained_names(state)))
    assert len(shapes) == len(saved["param_groups"][0]["params"])
    flat = {
        key: torch.cat(
            [
                saved["state"].get(n, {}).get(key, torch.zeros(shape)).flatten()
                for n, shape in shapes.items()
            ]
        )
        for key in ("exp_avg", "exp_avg_sq")
    }
    (saved["param_groups"][0] if step_in_group else flat)["step"] = saved["state"][0]["step"]
    saved["param_groups"][0]["params"] = [0]
    saved.update(state={0: flat}, loss_scale=128.0)
    state["optimizer_history"][-1]["optimizer_name"] = "FP16Optimizer"


def as_git_main_saves_it(state):
    """Its encoder layers have no fused copies, so its optimizer numbers fewer weights."""
    copies, saved = fused_copies(state["model"]), state["last_optimizer_state"]
    kept = [place for place, name in enumerate(trained_names(state)) if name not in copies]
    assert len(copies) == 8
    saved["state"] = {kept.index(place): slots for place, slots in saved["state"].items()}
    saved["param_groups"][0]["params"] = list(range(len(kept)))
    drop_fused_copies(state["model"])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "flat-apex", "main-flat"])
def test_a_stock_checkpoint_resumes(stock, pairs, tmp_path, form):
    folder, whole = stock
    state = torch.load(folder / "checkpoint3.pt", weights_only=False)
    if "main" in form:
        as_git_main_saves_it(state)
    if form != "plain":
        as_fp16_run(state, step_in_group=form == "flat-apex")
    torch.save(state, tmp_path / "checkpoint_last.pt")
    ours = train(
        pairs, WHOLE_SET, "--num-batch-buckets 1 --max-epoch 6", xla(2), "--save-dir", tmp_path
    )
    for key in ("loss", "gnorm", "lr", "num_updates"):
        np.testing.assert_allclose(
            ours.values("train", key), whole.values("train", key)[3:], rtol=1e-4
        )


@pytest.mark.slow
def test_a_plateau_is_counted_across_a_resume(pairs, tmp_path):
    job = (pairs, TRANSLATION, "--train-subset test --batch-size 8 --num-workers 0 --cpu")
    job += ("--lr-scheduler reduce_lr_on_plateau --lr-patience 2 --lr-threshold 0.9 --max-epoch",)
    whole = train(*job, "6 --no-save", plugin="").values("train", "lr").tolist()
    parts = [train(*job, epochs, "--save-dir", tmp_path) for epochs in (3, 6)]
    assert [rate for part in parts for rate in part.values("train", "lr")] == whole
    assert whole[-1] < whole[2]


@pytest.mark.slow
def test_a_newer_format_is_refused_and_other_data_restarts_the_epoch(pairs, tmp_path):
    job = (pairs, TRANSLATION, ONE_SHAPE, reference(1), "--disable-validation --save-dir", tmp_path)
    train(*job, "--max-update 2")
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    assert "so epoch 1 starts again" in train(*job, "--max-update 3 --seed 9").output
    assert state["extra_state"]["train_iterator"]["fairseq_tpu"]["version"] == 3
    state["extra_state"]["train_iterator"]["fairseq_tpu"]["version"] = 4
    torch.save(state, tmp_path / "checkpoint_last.pt")
    assert "newer fairseq_tpu" in refusal(*job, "--max-update 3")


@pytest.mark.slow
def test_a_checkpoint_that_could_run_code_needs_an_opt_in(stock, tmp_path, monkeypatch):
    state = torch.load(stock[0] / "checkpoint_last.pt", weights_only=False)
    torch.save({**state, "extra": fractions.Fraction(1, 3)}, tmp_path / "checkpoint_last.pt")
    with pytest.raises(
        UsageError, match=r"fractions\.Fraction.*TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
    ):
        load(tmp_path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert load(tmp_path)["extra"] == fractions.Fraction(1, 3)
