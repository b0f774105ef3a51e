"""A user's own criteria, models, tasks and optimizers, against fairseq without the plugin."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq.tasks import FairseqTask
from support.commands import PLUGIN, reference, run, train, xla
from support.comparisons import (
    assert_same_run,
    assert_same_tensors,
    assert_same_updates,
    assert_whole_set_parity,
    load,
)
from support.jobs import (
    ADAM,
    CTC,
    ONE_SHAPE,
    ROBERTA,
    SMOOTHED,
    TRANSFORMER,
    TRANSLATION,
    WAV2VEC,
)

from fairseq_tpu.operations.one_device import OnOneDevice
from fairseq_tpu.training.task_hooks import TrainStep

slow = pytest.mark.slow
OWN = ["--user-dir", Path(__file__).parents[1] / "own_code"]
MODEL = f"{TRANSFORMER} --arch own {ADAM}"
JOB = f"{MODEL} {SMOOTHED}"
SHORT = f"{ONE_SHAPE} --max-update 6 --num-workers 0"


def parts(names):
    return {"plugin": [PLUGIN, OWN], "env": {"PARTS": names}}


def assert_as_stock(*job, having="", **options):
    ours = assert_whole_set_parity(*job, stock_plugin=OWN, **parts(having), **options)
    assert "traced anew" not in ours.output
    return ours


def assert_same_logs(ours, tag, *keys):
    for key in keys:
        np.testing.assert_allclose(ours.values(tag, key), ours.stock.values(tag, key), rtol=1e-3)


def test_a_criterion_with_its_own_logs_and_a_teacher_on_8_devices(pairs):
    job = (pairs, MODEL, "--criterion with_entropy --label-smoothing 0.1 --report-accuracy")
    ours = assert_as_stock(job, having="teacher", devices=8)
    assert_same_logs(ours, "train", "most_entropy", "accuracy", "bsz", "wpb")


@slow
def test_two_forward_passes_packed(pairs):
    job = (pairs, MODEL, "--criterion r_drop --max-tokens 512")
    ours = assert_as_stock(job, having="adapter constants", ours="--pack")
    assert_same_logs(ours, "train", "bsz")


@slow
def test_a_mean_for_each_sentence_with_weights_from_the_task(pairs):
    ours = assert_as_stock(pairs, MODEL, "--criterion by_sentence --task weighted", having="clamp")
    assert ours.values("train", "rows").tolist() == [600] * 3


@slow
@pytest.mark.parametrize("criterion", ["halved_masked_lm", "word_dropout"])
def test_subclasses_of_the_masked_lm_task_and_criterion(monolingual, criterion):
    flags = f"--task own_masked_lm --criterion {criterion} --attention-dropout 0"
    assert_as_stock(monolingual, ROBERTA, flags)


@slow
def test_subclasses_of_the_speech_task_and_criterion(speech, tmp_path):
    train(speech, WAV2VEC, SHORT, "--cpu --max-update 1 --disable-validation --save-dir", tmp_path)
    job = (speech, CTC.replace("--apply-mask", ""), "--task own_finetuning --criterion halved_ctc")
    job += ("--batch-size 1 --train-subset valid --w2v-path", tmp_path / "checkpoint_last.pt")
    assert_same_logs(assert_as_stock(job), "valid", "uer")


@slow
def test_hooks_of_a_task(pairs):
    job = (pairs, JOB, "--criterion renamed --task hooked")
    ours = assert_as_stock(job, late_graphs=True)
    assert_same_logs(ours, "valid", "hits")


@slow
def test_a_value_that_changes_once_and_a_hook_that_reads(pairs):
    ours = assert_as_stock(pairs, JOB, "--max-update 4", having="switch reads")
    assert "needs the values of the model's tensors" in ours.output


@slow
def test_values_in_a_large_array_a_large_dict_and_slots(pairs):
    job = (pairs, TRANSLATION, "--task changes_values --criterion reads_values --batch-size 4")
    ours = assert_same_run(job, "--max-update 7", devices=1, own=OWN)
    assert "traced anew" not in ours.output


@slow
@pytest.mark.parametrize("coin", ["coin", "torch_coin"])
def test_a_draw_on_the_host_is_not_frozen(pairs, coin):
    ours = train(pairs, JOB, SHORT, xla(1), "--no-save --disable-validation", **parts(coin))
    assert "traced anew, which is slower: a random generator keeps changing" in ours.output


@slow
def test_numbers_and_tensors_under_several_names(pairs):
    job = (pairs, MODEL, "--criterion both_sides --train-subset valid --max-update 4")
    assert_as_stock(job, having="swap snapshot", late_graphs=True)


@slow
def test_a_hook_draws_other_numbers_at_each_update(pairs, tmp_path):
    train(pairs, JOB, SHORT, xla(1), "--disable-validation --save-dir", tmp_path, **parts("noise"))
    assert len(set(load(tmp_path)["model"]["teacher"].tolist()) - {0}) == 5


def test_each_step_acts_as_if_it_called_train():
    class Counting(torch.nn.Module):
        calls = 0

        def train(self, mode=True):
            self.calls += 1

    model = torch.nn.Sequential(torch.nn.Sequential(dropout := torch.nn.Dropout().eval()))
    model.set_num_updates = lambda number: None
    step = TrainStep(FairseqTask(None), model, torch.nn.Module(), None)
    step(0, lambda: None)
    assert dropout.training
    model[0].append(counting := Counting())
    step(1, lambda: None)
    assert counting.calls == 1


def test_setting_data_leaves_its_old_names_alone():
    first, second = torch.zeros(1), torch.ones(1)
    with OnOneDevice():
        first.data, second.data = second.data, first.data
    assert [first.item(), second.item()] == [1, 0]


@slow
def test_batch_norm_is_per_replica_and_over_the_stock_batch(pairs, tmp_path):
    job = (pairs, JOB, SHORT, "--parity --batch-size 7 --update-freq 2 --adam-eps 1e-3 --save-dir")
    ours = train(*job, tmp_path / "a", xla(2), "--emulate-replicas 4", **parts("batch_norm"))
    stock = train(*job, tmp_path / "b", reference(4), **parts("batch_norm"))
    assert_same_updates(ours, stock)
    assert ours.graphs()[1] == 0
    assert ours.values("valid", "loss") == pytest.approx(stock.values("valid", "loss"), 1e-4)
    assert_same_tensors(*(load(tmp_path / side)["model"] for side in "ab"), tolerance=1e-3)


@slow
def test_the_teacher_and_the_average_are_stocks_and_survive_a_resume(pairs, tmp_path):
    job = (pairs, JOB, "--store-ema --ema-decay 0.7 --ema-fp32 --disable-validation")
    job += ("--batch-size 304 --update-freq 9 --dropout 0 --max-update 4 --num-workers 0",)
    ours = (*job, "--num-batch-buckets 1 --ddp-backend fully_sharded", xla(2))
    train(*job, "--cpu --save-dir", tmp_path / "stock", plugin=OWN, env={"PARTS": "teacher"})
    whole = train(*ours, "--save-dir", tmp_path / "whole", **parts("teacher"))
    middle = ("--restore-file", tmp_path / "whole/checkpoint2.pt")
    rest = train(*ours, middle, "--save-dir", tmp_path / "rest", **parts("teacher"))
    assert (rest.raw(), whole.graphs()[1]) == (whole.raw()[2:], 0)
    states = [load(tmp_path / name) for name in ("stock", "whole", "rest")]
    for stock, first, second in [
        [state["model"] for state in states],
        [state["extra_state"]["ema"] for state in states],
        [state["extra_state"]["ema_fp32_params"] for state in states],
    ]:
        # At its first step, fairseq's average loses a pre-norm model's last norms and its version.
        # Any load refreshes the copies of weights that only the encoder's fused path reads.
        unread = re.compile(r"version|encoder.*(proj|fc\d)_(weight|bias)")
        stock = {name: value for name, value in stock.items() if not unread.search(name)}
        assert_same_tensors({name: first[name] for name in stock}, stock)
        assert first["teacher"].any()
        for name in ("teacher", "decoder.embed_tokens.weight", "decoder.layers.0.fc1.bias"):
            assert torch.equal(first[name], second[name])
    more = ("--cpu --max-update 5 --save-dir", tmp_path / "rest")
    assert "Loading EMA" in train(*job, more, plugin=OWN).output


@slow
@pytest.mark.parametrize(
    "optimizer",
    [
        "adamax --lr 1e-2 --adamax-eps 1e-5 --weight-decay 0.1",
        "adagrad --lr 1e-2 --weight-decay 0.1",
        "adadelta --lr 1 --weight-decay 0.1",
        "two_groups --lr 1e-2",
    ],
    ids=lambda flags: flags.split()[0],
)
def test_further_optimizers(pairs, tmp_path, optimizer):
    job = (pairs, TRANSFORMER, SHORT, "--parity --disable-validation --optimizer", optimizer)
    ours = train(*job, xla(1), "--max-update 4 --save-dir", tmp_path, **parts(""))
    stock = train(*job, reference(1), "--no-save", **parts(""))
    rest = train(*job, reference(1), "--save-dir", tmp_path, **parts(""))
    np.testing.assert_allclose(ours.raw() + rest.raw(), stock.raw(), rtol=1e-5)


@slow
def test_composite_in_hydra_with_an_own_user_dir(pairs, tmp_path):
    stack = "{layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}"
    sizes = ", ".join(
        f"{side}_{x}" for side in ("encoder", "decoder") for x in stack[1:-1].split(", ")
    )
    group = "{{lr: [{}], optimizer: {{_name: {}}}, lr_scheduler: {{_name: fixed}}}}"
    (tmp_path / "job.yaml").write_text(f"""# @package _group_
common: {{user_dir: {OWN[1]}, log_format: json, log_interval: 1}}
model: {{_name: own, {sizes}, dropout: 0.0}}
task: {{_name: translation, data: {pairs}}}
criterion: {{_name: cross_entropy}}
dataset: {{batch_size: 304, disable_validation: true, num_workers: 0}}
optimizer:
  _name: composite
  groups:
    default: {group.format(0.01, "adam, adam_eps: 1e-5")}
    encoder: {group.format(0.5, "nag")}
lr_scheduler: {{_name: pass_through}}
optimization: {{max_update: 3, update_freq: [9]}}
checkpoint: {{no_save: true}}
""")
    job = ("hydra_train", "--config-name job --config-dir", tmp_path)
    ours, stock = run(*job, "common.tpu=true fairseq_tpu.num_batch_buckets=1"), run(*job)
    assert "common.tpu switches fairseq_tpu on" in ours.output
    assert (len(ours.raw()), stock.raw()) == (3, [])
    np.testing.assert_allclose(ours.values("train", "loss"), stock.values("train", "loss"), 1e-4)


@slow
def test_a_gpu_command_as_it_is(pairs):
    job = (pairs, TRANSLATION, ONE_SHAPE, "--max-update 2 --no-save --disable-validation --tpu")
    flags = "--memory-efficient-fp16 --optimizer cpu_adam --cpu-offload --distributed-world-size 16"
    ours = train(*job, flags, plugin=OWN)
    start, _, overview = ours.output.partition("ready to train")
    assert start.count("switches fairseq_tpu on") == 1 and "Warning:" not in start
    for notice in ("becomes --bf16", "becomes adam", "is dropped", "batches of 16 replicas"):
        assert start.count(notice) == overview.count(notice) == 1
    for fact in ("8 virtual devices", "bf16 matmuls", "shapes for each", "updates per epoch"):
        assert fact in overview
    assert "through TokenSource and" in overview and "layout     packed\n" in overview
    assert ours.raw() == train(*job, xla(8), "--amp --emulate-replicas 16").raw()


@slow
@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        ("--criterion counts_padding", ["--criterion counts_padding: padding changes its result"]),
        (
            "--criterion selects --optimizer signed --use-bmuf",
            ["criteria.py:", "`loss = net_output", "--optimizer signed", "--use-bmuf"],
        ),
        ("--arch own --criterion warms_up", ["--criterion warms_up: padding changes its result"]),
        ("--task clips_gradients", ["--task clips_gradients", "tasks.py:", "uses a gradient"]),
    ],
)
def test_what_cannot_run_is_refused_at_once(pairs, flags, messages):
    result = train(
        pairs, TRANSFORMER, ONE_SHAPE, "--optimizer sgd", flags, xla(2), fails=True, **parts("")
    )
    said = result.output[result.output.index("\nerror: ") :]
    assert not [message for message in messages if message not in said]
    assert not [x for x in ("compiling", "Traceback", "Analysis") if x in result.output]
