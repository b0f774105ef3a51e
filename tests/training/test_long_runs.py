"""Resuming, signals, non-finite gradients and failing disks."""

import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from support.commands import LOGGING, PLUGIN, TEST_PLUGIN, Started, reference, refusal, train, xla
from support.comparisons import load
from support.jobs import MBART, ONE_SHAPE, TRANSLATION, WAV2VEC

pytestmark = pytest.mark.slow

NOISY = "--dropout 0.1 --lr-scheduler inverse_sqrt --warmup-updates 10 --disable-validation"
JOB = f"{TRANSLATION} {NOISY} {ONE_SHAPE} --encoder-layerdrop 0.2"


def assert_equal_weights(a, b):
    a, b = load(a)["model"], load(b)["model"]
    # fairseq fills its fast path's copies of the weights when it loads a checkpoint, and only then.
    trained = [name for name in a if not name.endswith(("_float_tensor", "_weight", "_bias"))]
    assert all(torch.equal(a[name], b[name]) for name in trained)


@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("pairs", f"{JOB} --update-freq 2"),
        ("multilingual", f"{MBART} {NOISY} --pack --max-tokens 256"),
        (
            "speech",
            f"{WAV2VEC} {NOISY} --batch-size 1 --num-batch-buckets 1 --encoder-layerdrop 0.2",
        ),
    ],
    ids=["translation", "mbart-packed", "wav2vec"],
)
def test_20_updates_are_7_and_13(request, tmp_path, data, job):
    job = (request.getfixturevalue(data), job, xla(8))
    whole = train(*job, "--max-update 20 --save-interval-updates 7 --save-dir", tmp_path / "whole")
    assert (tmp_path / "whole/checkpoint1.pt").exists(), "the run must cross an epoch's end"
    for name in ("checkpoint_1_7.pt", "checkpoint1.pt"):
        rest = train(
            *job,
            "--max-update 20 --restore-file",
            tmp_path / "whole" / name,
            "--save-dir",
            tmp_path / name,
        )
        assert len(rest.raw()) == 13 or name == "checkpoint1.pt"
        assert rest.raw() == whole.raw()[-len(rest.raw()) :]
        assert_equal_weights(tmp_path / name, tmp_path / "whole")


def test_other_devices_finish_the_epoch_without_repeats(pairs, tmp_path):
    job = (pairs, JOB, "--sentence-avg --max-epoch 1 --save-dir", tmp_path)
    runs = [train(*job, reference(8), "--max-update 3")]
    runs.append(train(*job, xla(2), "--max-update 9 --batch-size 8 --update-freq 2"))
    runs.append(train(*job, reference(3), "--num-batch-buckets 3"))
    assert sum(size for run in runs for *_, size in run.raw()) == 600
    assert all("has not seen yet are batched anew" in run.output for run in runs[1:])


@pytest.fixture(scope="module")
def uninterrupted(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    job = (
        pairs,
        JOB,
        xla(2),
        "--max-update 200 --save-interval-updates 10 --keep-interval-updates 2",
    )
    return job, train(*job, "--save-dir", folder), folder


def test_signals_and_kills_lose_nothing(uninterrupted, tmp_path):
    job, whole, folder = uninterrupted
    job, seen, rng = (*job, "--num-workers 2 --save-dir", tmp_path), [], random.Random(0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        started = Started("train", PLUGIN, LOGGING, *job)
        started.wait_for("Preparing to save" if number == signal.SIGKILL else "RAWLOSS")
        time.sleep(rng.random() / 100)
        started.signal(number)
        result = started.result()
        assert result.raw()[0][0] == len(seen) + 1 or number == signal.SIGKILL
        seen += result.raw()
        if number != signal.SIGKILL:
            assert result.status == 75, result.output[-3000:]
            assert load(tmp_path)["optimizer_history"][-1]["num_updates"] == len(seen)
            with pytest.raises(ProcessLookupError):
                os.killpg(started.process.pid, 0)
    seen += train(*job).raw()
    assert sorted(set(seen)) == whole.raw()
    assert_equal_weights(tmp_path, folder)
    assert not train(*job).raw(), "a finished job trains no further"


def test_a_damaged_checkpoint_falls_back(uninterrupted, tmp_path):
    job, whole, folder = uninterrupted
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "checkpoint_last.pt", 20_000)
    newest = next(tmp_path.glob("checkpoint_*_200.pt"))
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 600] = b"x" * 600
    newest.write_bytes(content)
    resumed = train(*job, "--save-dir", tmp_path)
    assert "checkpoint_last.pt is damaged; going on from" in resumed.output
    assert resumed.raw() == whole.raw()[190:]

    for path in tmp_path.glob("*.pt"):
        os.truncate(path, 0)
    assert "no other checkpoint" in refusal(*job, "--save-dir", tmp_path)


def test_a_failed_write_stops_the_run_and_spares_older_files(uninterrupted, tmp_path):
    job, _, folder = uninterrupted
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    limit = {"MOST_BYTES": str(len(before["checkpoint_last.pt"]) - 5000)}
    job = (*job, "--max-update 9999 --num-workers 0 --log-interval 50 --save-dir", tmp_path)
    result = train(*job, plugin=TEST_PLUGIN, env=limit, fails=True)
    assert f"error: could not write a checkpoint to {tmp_path}" in result.output
    assert len(result.raw()) <= 20
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_url_holds_the_same_checkpoints(uninterrupted, tmp_path):
    job, whole, folder = uninterrupted
    url = ("--save-dir", [f"file://{tmp_path}/bucket"])
    train(*job, *url, "--max-update 33")
    assert train(*job, *url).raw() == whole.raw()[33:]
    assert sorted(os.listdir(tmp_path / "bucket")) == sorted(os.listdir(folder))


def test_a_non_finite_gradient_is_skipped_and_named(pairs, tmp_path):
    job = (pairs, JOB, "--arch habitual --log-interval 4", xla(2), "--save-dir", tmp_path)
    result = train(
        *job,
        "--max-update 6 --save-interval-updates 1",
        plugin=TEST_PLUGIN,
        env={"HABIT": "nan_at_3"},
    )
    assert "skipped update 3: the gradient was not finite" in result.output
    assert np.isfinite(result.losses()).tolist() == [True, True, False, True, True, True]
    assert np.isfinite(result.values("train", "loss")).all()
    before, after = (load(tmp_path, f"checkpoint_1_{n}.pt") for n in (2, 3))
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0, equal_nan=True)
    states = [checkpoint["last_optimizer_state"]["state"] for checkpoint in (after, before)]
    torch.testing.assert_close(*states, rtol=0, atol=0)

    last = (tmp_path / "checkpoint_last.pt").read_bytes()
    streak = {"plugin": TEST_PLUGIN, "env": {"HABIT": "nan_at_7_8_9"}, "fails": True}
    result = train(*job, "--max-update 9 --max-skipped-updates 3", **streak)
    assert "not finite in 3 updates in a row" in result.output
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == last
