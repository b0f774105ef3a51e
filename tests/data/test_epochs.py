"""What happens around an epoch: shards, and planning ahead."""

import os
import shutil
import signal
import threading

import pytest
from fairseq.data import indexed_dataset
from support.commands import reference, train
from support.jobs import MBART, ROBERTA, TRANSLATION

from fairseq_tpu.compat import data_checks
from fairseq_tpu.data.feeding.background import Ahead
from fairseq_tpu.data.feeding.remembered import remembered
from fairseq_tpu.errors import UsageError


def test_a_wait_for_the_plan_heeds_signals_and_outlasts_its_failure():
    release = threading.Event()

    def work():
        release.wait()
        raise OSError("the next shard is gone")

    def stop(seconds):
        raise SystemExit(signal.SIGTERM)

    ahead = Ahead(work)
    with pytest.raises(SystemExit):
        ahead.result(stop)
    assert ahead.result(lambda seconds: release.set()) is None


def test_a_scan_is_remembered_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file, scans = tmp_path / "file", iter(range(9))

    def ask(question="size"):
        return remembered([file], question, lambda: next(scans))

    file.write_text("a")
    assert [ask(), ask(), ask("other")] == [0, 0, 1]
    file.write_text("bb")
    assert [ask(), ask()] == [2, 2]
    for entry in (tmp_path / "cache/fairseq_tpu").iterdir():
        entry.write_text("[cut")
    assert [ask(), ask()] == [3, 3]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # No folder can be made there.
    assert [ask(), ask()] == [4, 5]


def test_remembered_tokens_still_meet_the_dictionary(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load, messages = data_checks.checking_tokens(indexed_dataset.make_dataset), set()
    for name, value in [("_AGAIN", ""), ("_TOKENS_AT_ONCE", 100), ("_largest_token", print)]:
        monkeypatch.setattr(data_checks, name, value)
        with pytest.raises(UsageError, match="is beyond") as error:
            load(str(pairs / "train.en-es.en"), "mmap", dictionary=range(50))
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "job", "shards"),
    [("pairs", TRANSLATION, 2), ("monolingual", ROBERTA, 2), ("multilingual", MBART, 1)],
    ids=["translation", "roberta", "mbart"],
)
def test_an_epoch_that_is_planned_ahead_is_the_same(request, tmp_path, data, job, shards):
    folders = [shutil.copytree(request.getfixturevalue(data), tmp_path / n) for n in "ab"[:shards]]
    for file in folders[1].glob("valid.*") if shards > 1 else ():
        shutil.copy(file, file.with_name(file.name.replace("valid", "train")))
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    job = ([os.pathsep.join(map(str, folders))], job, "--batch-size 64", reference(2))
    job += ("--pack",) * (data == "pairs")
    job += ("--disable-validation --max-epoch 2 --save-dir", tmp_path)
    whole = train(*job, env=env)
    rest = train(
        *job,
        "--restore-file",
        tmp_path / "checkpoint1.pt",
        "--save-dir",
        tmp_path / "rest",
        env=env,
    )
    assert rest.raw() and rest.raw() == whole.raw()[-len(rest.raw()) :]
    assert "could not prepare" not in whole.output
    assert "loading train data for epoch 2" not in whole.output
    scans = [result.output.count("reading the lengths of shard") for result in (whole, rest)]
    assert scans == [data == "pairs", 0], "only shapes need the lengths of each shard"
