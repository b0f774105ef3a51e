"""With default flags, each update is that of fairseq without the plugin."""

import re
import shutil

import numpy as np
import pytest
from support.commands import PLUGIN, gloo_ranks, reference, train, xla
from support.comparisons import assert_same_logs_at_each_update, assert_same_run
from support.examples import NAMING, assert_stocks_examples, batches_of
from support.jobs import LM, MBART, NOISE, ROBERTA, TRANSLATION

slow = pytest.mark.slow
PAIRS = f"{TRANSLATION} --max-tokens 300"


def test_translation_is_packed(pairs):
    ours = assert_same_run(pairs, PAIRS)
    assert "packed shapes for each of 8 devices" in ours.output
    assert len(ours.shapes()) <= 3


@slow
@pytest.mark.parametrize(
    "job",
    [
        f"{LM} --max-tokens 256",
        f"{LM} --batch-size 12 --sample-break-mode eos --pad-to-fixed-bsz --pad-to-fixed-length",
        f"{ROBERTA} --attention-dropout 0 --max-tokens 256 --sample-break-mode complete "
        "--skip-invalid-size-inputs-valid-test",
    ],
    ids=["lm", "lm-of-fixed-size", "masked-lm"],
)
def test_language_models(monolingual, job):
    assert_same_run(monolingual, job)


@slow
@pytest.mark.parametrize(("devices", "replicas"), [(2, 3), (4, 1)])
def test_the_gpus_need_not_divide_the_devices(pairs, devices, replicas):
    job = (pairs, PAIRS, "--max-tokens 900 --sentence-avg --curriculum 1")
    assert_same_run(job, devices=devices, replicas=replicas)


@slow
def test_an_updates_steps_are_packed_together(pairs):
    job = (pairs, PAIRS, "--dropout 0 --max-epoch 2 --no-save --num-workers 0")
    ours = train(*job, xla(2), "--update-freq 3,2")
    assert_same_logs_at_each_update(ours, train(*job, "--cpu --update-freq 6,4", plugin=""))
    assert ours.graphs()[1] == 0


@slow
def test_grouped_shuffling_is_that_of_stocks_processes(pairs, tmp_path):
    job = (pairs, PAIRS, "--max-tokens 700 --dropout 0 --max-epoch 2 --no-save --num-workers 0")
    job += ("--grouped-shuffling --update-ordered-indices-seed --skip-remainder-batch",)
    assert_same_logs_at_each_update(train(*job, xla(2)), gloo_ranks(2, tmp_path, *job))


@slow
@pytest.mark.parametrize("shards", [1, 2])
def test_mbarts_updates_hold_stocks_examples(multilingual, shards):
    assert_stocks_examples([":".join([str(multilingual)] * shards)], MBART, "--max-tokens 400")


@slow
def test_barts_updates_hold_stocks_examples(monolingual):
    job = MBART.partition("--add-lang-token")[0].replace("multilingual_denoising", "denoising")
    assert_stocks_examples(monolingual, job, NOISE, "--tokens-per-sample 32 --max-tokens 200")


@slow
@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("pairs", f"{PAIRS} --input-shapes 4x64"),
        ("multilingual", f"{MBART} --pack --max-tokens 300"),
    ],
    ids=["named", "packed"],
)
def test_batches_of_our_own_come_with_stocks_count_of_updates(request, data, job):
    job = (request.getfixturevalue(data), job, "--max-epoch 1 --no-save --disable-validation")
    ours = train(*job, reference(2), "--update-freq 2", plugin=[PLUGIN, NAMING])
    stock_job = re.sub(r"--pack|--input-shapes \S+", "", job[1])
    stock = train(job[0], stock_job, job[2], "--cpu --update-freq 4", plugin=NAMING)
    counts = [len(run.records("train_inner")) for run in (ours, stock)]
    assert counts[0] != counts[1]
    assert "{} updates per epoch, where stock fairseq makes {};".format(*counts) in ours.output


@slow
def test_checkpoints_go_from_gpus_to_tpus_and_back_within_an_epoch(pairs, tmp_path):
    job = (pairs, PAIRS, "--max-tokens 500 --dropout 0 --num-workers 0 --disable-validation")
    job += ("--update-freq 2 --no-epoch-checkpoints",)
    whole = gloo_ranks(2, tmp_path, *job, "--max-update 7 --no-save")
    saving = ("--save-dir", tmp_path / "run")
    runs = [gloo_ranks(2, tmp_path, *job, saving, "--max-update 2")]
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    runs.append(train(*job, saving, xla(2), "--max-update 4"))
    runs.append(gloo_ranks(2, tmp_path, *job, saving, "--max-update 7"))
    other = train(*job, xla(4), "--update-freq 1 --max-update 7 --save-dir", tmp_path / "other")
    for key in ("loss", "gnorm", "bsz"):
        expected = whole.values("train_inner", key)
        found = np.concatenate([run.values("train_inner", key) for run in runs])
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        np.testing.assert_allclose(other.values("train_inner", key), expected[2:], rtol=1e-4)


@slow
@pytest.mark.parametrize("flags", [("--pack", ""), ("", "--pack")], ids=["from-pack", "to-pack"])
def test_mbart_finishes_the_sample_that_its_epoch_began_with(multilingual, tmp_path, flags):
    def examples(*parts):
        job = (multilingual, MBART, "--max-tokens 400 --max-epoch 1 --disable-validation", *parts)
        run = train(*job, reference(2), plugin=[PLUGIN, NAMING])
        return re.findall(r"\(\d+, \d+\)", " ".join(batches_of(run)))

    begun = examples(flags[0], "--max-update 3 --save-dir", tmp_path)
    rest = examples(flags[1], "--save-dir", tmp_path)
    assert sorted(begun + rest) == sorted(examples(flags[0], "--no-save"))
