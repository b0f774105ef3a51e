"""A run never goes back behind its newest checkpoint, overwrites none, and saves what it can."""

import re
import signal
from pathlib import Path

import pytest
from support.commands import (
    FAULTY,
    LOGGING,
    PLUGIN,
    Started,
    reference,
    refusal,
    run,
    shell,
    train,
    xla,
)
from support.jobs import CTC, ONE_SHAPE, TRANSLATION, WAV2VEC

pytestmark = pytest.mark.slow

JOB = f"{TRANSLATION} {ONE_SHAPE} --lr-scheduler inverse_sqrt --warmup-updates 10 --num-workers 0"


@pytest.fixture
def job(pairs, tmp_path):
    return pairs, JOB, reference(2), "--disable-validation --save-dir", tmp_path


@pytest.fixture(scope="module")
def whole(pairs, tmp_path_factory):
    """An epoch and a bit, without a stop."""
    folder = tmp_path_factory.mktemp("whole")
    flags = "--disable-validation --update-freq 2 --max-update 40 --save-dir"
    return train(pairs, JOB, reference(2), flags, folder), folder / "checkpoint_last.pt"


def faulty(*job, **env):
    return train(*job, plugin=FAULTY, env={k: str(v) for k, v in env.items()}, fails=True)


def updates(result):
    return [update for update, *_ in result.raw()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.pt")}


def test_a_stale_last_checkpoint_is_passed_over(job):
    job = (*job, "--no-last-checkpoints --save-interval-updates 20")
    assert faulty(*job, SIGTERM_AT=11).status == 75
    assert updates(train(*job, "--max-update 40"))[0] == 12
    again = train(*job, "--max-update 41")
    assert updates(again) == [41]
    assert "checkpoint_last.pt is of update 11; going on from" in again.output


@pytest.mark.parametrize(
    "flags",
    [
        "--finetune-from-model",
        "--reset-optimizer --reset-dataloader --reset-meters --restore-file",
    ],
)
def test_fine_tuning_goes_on_from_its_own_checkpoints(job, whole, tmp_path, flags):
    job = (*job, "--save-interval-updates 2", flags, whole[1])
    assert updates(train(*job, "--max-update 4")) == [1, 2, 3, 4]
    (tmp_path / "checkpoint_last.pt").unlink()
    before = contents(tmp_path)
    assert updates(train(*job, "--max-update 5")) == [5]
    assert contents(tmp_path)["checkpoint_1_2.pt"] == before["checkpoint_1_2.pt"]


def test_going_back_on_purpose_sets_the_later_checkpoints_aside(job, tmp_path):
    job = (*job, "--save-interval-updates 2")
    train(*job, "--max-update 6")
    before = contents(tmp_path)
    back = ("--lr 1e-4 --restore-file", tmp_path / "checkpoint_1_2.pt")
    assert updates(train(*job, *back, "--max-update 3")) == [3]
    del before["checkpoint_1_2.pt"]
    assert contents(tmp_path / "earlier-1") == before
    assert updates(train(*job, "--max-update 4")) == [4]
    before = contents(tmp_path)
    assert updates(train(*job, "--reset-optimizer --max-update 1")) == [1]
    assert contents(tmp_path / "earlier-2") == before
    assert list(contents(tmp_path)) == ["checkpoint_last.pt"]


def test_a_stop_keeps_the_optimizer_whatever_the_flags(job, whole):
    job = (*job, "--update-freq 2 --no-save-optimizer-state")
    faulty(*job, SIGTERM_AT=5)
    assert train(*job, "--max-update 8").raw() == whole[0].raw()[5:8]
    later = train(*job, "--max-update 9")
    assert later.raw() == whole[0].raw()[8:9]
    assert later.values("train_inner", "lr") == whole[0].values("train_inner", "lr")[8]
    assert "goes on from update 8 with a fresh optimizer" in later.output


@pytest.mark.parametrize(
    ("side", "stop"),
    [
        (reference(1), {"SIGTERM_AT": 7}),
        (xla(1), {"SIGTERM_IN_VALIDATION": 6}),
        (reference(1), {"SIGTERM_IN_VALIDATION": 10}),
    ],
)
def test_patience_ends_at_stocks_update_despite_a_stop(pairs, tmp_path, side, stop):
    # The loss cannot improve at a rate of 0, so the fifth validation is the last.
    job = (pairs, JOB, "--lr 0 --warmup-init-lr 0 --patience 4 --validate-interval-updates 2")
    stock = train(*job, "--cpu --no-save --num-batch-buckets 0", plugin="")
    job = (*job, side, "--save-dir", tmp_path)
    runs = [faulty(*job, **stop), train(*job)]
    validated = [n for result in runs for n in result.values("valid", "num_updates")]
    assert validated == stock.values("valid", "num_updates").tolist() == [2, 4, 6, 8, 10]
    assert "has run out of --patience" in train(*job).output


def test_a_second_run_stops_and_a_killed_one_blocks_nothing(job, tmp_path):
    first = Started("train", PLUGIN, LOGGING, *job, "--num-workers 1")
    try:
        first.wait_for("RAWLOSS @ 2 ")
        first.signal(signal.SIGSTOP)
        assert f"another run (process {first.process.pid} on" in refusal(*job)
        first.result(timeout=0)  # Kills it, and leaves its stopped worker.
        assert "done" in train(*job, "--max-update 2").output
    finally:
        first.signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("side", "fault", "flags", "message"),
    [
        (reference(2), "raises", "", "LookupError: example 77 is unreadable"),
        (xla(2), "SIGKILL", "", "has died with status -9"),
        (reference(2), "SIGSTOP", "--heartbeat-timeout 4", "no batch has come in --heartbeat"),
        (xla(2), "SIGSTOP", "", "stopped by SIGTERM after update"),
    ],
)
def test_a_failing_loader_loses_no_update(job, whole, tmp_path, side, fault, flags, message):
    job = (job[0], JOB, "--disable-validation --update-freq 2 --max-update 40 --save-dir", tmp_path)
    env = {"WORKER": fault}
    started = Started("train", FAULTY, LOGGING, *job, side, flags, "--num-workers 2", env=env)
    if "SIGTERM" in message:
        started.wait_for("the worker gets SIGSTOP")
        started.wait_until_silent(3)
        started.signal(signal.SIGTERM)
    stopped = started.result()
    assert message in stopped.output
    assert stopped.status == (75 if "SIGTERM" in message else 1)
    rest = train(*job, reference(2))
    assert stopped.raw()
    sizes = [[(n, size) for n, _, size in result.raw()] for result in (stopped, rest, whole[0])]
    assert sizes[0] + sizes[1] == sizes[2]


def test_the_heartbeat_ends_a_run_that_hangs(pairs):
    flags = "--no-save --validate-interval-updates 2 --heartbeat-timeout 2"
    result = faulty(pairs, JOB, xla(1), flags, HANG_IN_VALIDATION=2)
    assert "Timeout (0:00:07)" in result.output


def test_the_host_stays_two_updates_ahead(pairs):
    flags = "--no-save --disable-validation --log-interval 50 --max-update 9"
    result = train(pairs, JOB, xla(1), flags, plugin=FAULTY, env={"COUNT_REPORTS": "1"})
    assert re.findall(r"on the devices: (\d+)", result.output) == ["0", "1", *"2222222"]
    assert updates(result) == list(range(1, 10))


def test_a_job_that_cannot_save_learns_so_first(job):
    message = refusal(*job, plugin=FAULTY, env={"UNPICKLABLE": "1"})
    assert "checkpoint['task_state']['tokenizer'] cannot be pickled" in message


def test_ctc_saves_after_pretraining_with_adafactor(speech, tmp_path):
    common = "--batch-size 2 --num-batch-buckets 1 --disable-validation --max-update 1 --save-dir"
    pretraining = WAV2VEC.replace("--optimizer adam --adam-eps 1e-6", "--optimizer adafactor")
    train(speech, pretraining, reference(1), common, tmp_path / "pretrained")
    job = (speech, CTC, "--w2v-path", tmp_path / "pretrained/checkpoint_last.pt", reference(1))
    train(*job, common, tmp_path)
    assert updates(train(*job, common, tmp_path, "--max-update 2")) == [2]
    path = tmp_path / "checkpoint_last.pt"
    flags = "--task audio_finetuning --labels ltr --batch-size 4 --log-format json --path"
    assert len(run("validate", speech, flags, path).values("valid", "loss"))


@pytest.mark.parametrize("order", [{}, {"FIRST_RANK_LINGERS": "1"}], ids=["any", "first-last"])
def test_spawned_ranks_fall_back_together_and_wait_for_the_last_save(pairs, tmp_path, order):
    flags = "--cpu --distributed-world-size 2 --distributed-backend gloo --disable-validation"
    flags += " --ddp-backend legacy_ddp"
    job = ("fairseq-train", FAULTY, pairs, JOB, flags, "--save-interval-updates 2 --save-dir")
    train(*job[2:4], reference(2), "--save-interval-updates 2 --max-update 2 --save-dir", tmp_path)
    (tmp_path / "checkpoint_last.pt").unlink()
    env = {"GLOO_RANKS": "2", "MOST_BYTES": "50000", **order}
    result = shell(*job, tmp_path, "--max-update 3", env=env, fails=True)
    assert updates(result) == [3], result.output[-3000:]
    assert "error: could not write a checkpoint" in result.output
    assert "Traceback" not in result.output


@pytest.mark.parametrize(("statuses", "last"), [("75 76 0", 0), ("76 1", 1)])
def test_the_documented_loop_restarts_and_keeps_the_status(tmp_path, statuses, last):
    page = (Path(__file__).parents[2] / "docs/reference/long-runs.md").read_text()
    loop = re.search(r"```bash\n(.*?)```", page, re.S)[1]
    recipe = tmp_path / "recipes/transformer.sh"
    recipe.parent.mkdir()
    recipe.write_text(f"#!/bin/bash\necho >>runs; s=(- {statuses}); exit ${{s[$(wc -l <runs)]}}")
    recipe.chmod(0o755)
    (tmp_path / "loop.sh").write_text(loop)
    assert shell("bash loop.sh", cwd=tmp_path, fails=last > 0).status == last
    assert len((tmp_path / "runs").read_text()) == len(statuses.split())


@pytest.mark.slow
def test_a_model_to_fine_tune_may_lie_in_the_save_dir(pairs, tmp_path):
    job = (pairs, TRANSLATION, ONE_SHAPE, "--cpu --disable-validation --save-dir", tmp_path)
    train(job, "--max-update 3 --no-epoch-checkpoints")
    model = (tmp_path / "checkpoint_last.pt").rename(tmp_path / "checkpoint_best.pt")
    tuned = train(job, "--max-update 2 --lr 1e-4 --finetune-from-model", model)
    assert [update for update, *_ in tuned.raw()] == [1, 2]
    assert (tmp_path / "earlier-1/checkpoint_best.pt").exists()
    again = train(job, "--max-update 3 --lr 1e-4 --finetune-from-model", model)
    assert [update for update, *_ in again.raw()] == [3]
