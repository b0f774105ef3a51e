"""Flags, Hydra, logs and the errors at the start of a run."""

import dataclasses
import re

import numpy as np
import pytest
from fairseq.optim.lr_scheduler import LR_SCHEDULER_REGISTRY
from support.commands import (
    PLUGIN,
    gloo_ranks,
    reference,
    refusal,
    run,
    shell,
    train,
    xla,
)
from support.jobs import ADAM, DECODER, ENCODER, ONE_SHAPE, PRE_NORM, SMOOTHED, TRANSLATION
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fairseq_tpu.config.options import PluginConfig

slow = pytest.mark.slow
SHORT = f"{TRANSLATION} {ONE_SHAPE} --max-update 4 --no-save"


@slow
def test_hydra_gives_the_same_rawloss(pairs, tmp_path):
    shapes = "--input_shapes 8x14 4x28 --rawloss-per-replica --rawloss-interval 2 --dropout 0.1"
    flags = train(
        pairs, TRANSLATION, shapes, "--max-update 6 --no-save --task tpu_translation", xla(2)
    )
    stack = (
        "{layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2, normalize_before: true}"
    )
    (tmp_path / "job.yaml").write_text(f"""# @package _group_
model: {{_name: transformer, share_all_embeddings: true, encoder: {stack}, decoder: {stack}}}
task: {{_name: tpu_translation, data: {pairs}}}
criterion: {{_name: label_smoothed_cross_entropy, label_smoothing: 0.1}}
optimizer: {{_name: adam, adam_eps: 1e-6}}
lr_scheduler: {{_name: fixed}}
optimization: {{lr: [1e-2], max_update: 6}}
checkpoint: {{no_save: true}}
fairseq_tpu: {{input_shapes: [8x14, 4x28], rawloss_per_replica: true}}
""")
    keys = [
        ["--config-name job --config-dir", tmp_path],
        "common.user_dir=fairseq_tpu common.tpu=true distributed_training.distributed_world_size=2",
        "fairseq_tpu.rawloss_interval=2",
    ]
    hydra = run("hydra_train", keys)
    assert [update for update, *_ in flags.raw()] == [2, 2, 4, 4, 6, 6]
    assert hydra.raw() == flags.raw()
    assert re.findall(r"sample_size=\d+ rank=(\d)$", hydra.output, re.M) == ["0", "1"] * 3
    assert "8x14 (" in hydra.output


@slow
def test_every_flag_has_a_hydra_key():
    flags, keys = run("train", PLUGIN, "--help").output, run("hydra_train", "--cfg job").output
    for field in dataclasses.fields(PluginConfig):
        assert f"--{field.name.replace('_', '-')}" in flags
        assert f"\n  {field.name}: " in keys.partition("\nfairseq_tpu:")[2]
    stray = run("hydra_train", "fairseq_tpu.parity=true", fails=True)
    assert "common.user_dir=fairseq_tpu" in stray.output


@slow
def test_each_replica_sees_the_batch_of_its_gpu(pairs):
    job = (pairs, SHORT, "--parity --rawloss-per-replica --update-freq 2")
    np.testing.assert_allclose(
        train(*job, xla(4)).raw(), train(*job, reference(4)).raw(), rtol=1e-5
    )


@slow
def test_two_processes_without_tpu_make_the_same_updates(pairs, tmp_path):
    """As two GPUs would. The one-line split leaves a rank without a batch."""
    job = (
        pairs,
        TRANSLATION,
        "--batch-size 1 --num-batch-buckets 4 --update-freq 3 --parity --no-save",
    )
    job += (
        "--train-subset test --valid-subset test --max-epoch 3 --required-batch-size-multiple 1",
    )
    emulated = train(*job, reference(4))
    first = gloo_ranks(2, tmp_path, PLUGIN, *job, "--emulate-replicas 4")
    np.testing.assert_allclose(first.raw(), emulated.raw(), rtol=1e-5)
    np.testing.assert_allclose(
        first.values("valid", "loss"), emulated.values("valid", "loss"), 1e-5
    )


@slow
def test_meters_cover_every_update_in_every_format(pairs, tmp_path):
    job = (pairs, SHORT, "--max-update 16 --log-interval 8 --log-format simple --profile", xla(2))
    result = train(*job, "--tensorboard-logdir", tmp_path, "--save-dir", tmp_path)
    last = np.array(result.raw())[8:]
    line = dict(re.findall(r"(\w+)=([\d.]+)", re.findall(r"train_inner \| .*", result.output)[-1]))
    expected = last[:, 1].sum() / last[:, 2].sum() / np.log(2)
    assert float(line["loss"]) == pytest.approx(expected, rel=1e-4)
    assert float(line["wpb"]) == pytest.approx(last[:, 2].mean(), abs=0.1)
    assert float(line["wps"]) == pytest.approx(float(line["wpb"]) * float(line["ups"]), rel=0.05)
    assert "tflops" in line
    assert "mfu" not in line, "a CPU's peak is unknown"
    events = EventAccumulator(str(tmp_path / "train_inner")).Reload()
    assert events.Scalars("loss")[-1].value == pytest.approx(expected, rel=1e-4)
    assert [
        path.stat().st_size > 0 for path in tmp_path.glob("profile/plugins/profile/*/*.xplane.pb")
    ] == [True]
    assert re.search(
        r"summary: .* compile time .* step time .* input wait .* real tokens", result.output
    )


@slow
@pytest.mark.parametrize(
    "schedule",
    [
        "reduce_lr_on_plateau --lr-threshold 0.9 --warmup-updates 2",
        "tri_stage --warmup-steps 2 --hold-steps 1 --decay-steps 4",
        "step --lr-deacy-period 2 --lr-decay 0.5 --min-lr 2e-3",
        """manual --update2lr "{'3': 0.001}" """,
    ],
    ids=lambda schedule: schedule.split()[0],
)
def test_the_other_schedulers(pairs, schedule):
    assert schedule.split()[0] in LR_SCHEDULER_REGISTRY
    job = (
        pairs,
        TRANSLATION,
        "--batch-size 304 --num-batch-buckets 1 --max-epoch 4 --parity --no-save --lr-scheduler",
        schedule,
    )
    ours, stock = train(*job, xla(1)), train(*job, reference(1))
    np.testing.assert_allclose(ours.raw(), stock.raw(), rtol=1e-4)
    assert len(set(ours.values("train_inner", "lr"))) > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-shapes 4x8", "--max-source-positions and --max-target-positions 8"),
        ("--dropout 1.5", "--dropout (model.dropout) is 1.5"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("--use-bmuf", "--tpu does not support --use-bmuf"),
                ("--max-source-positions 10", "--skip-invalid-size-inputs-valid-test"),
                ("--valid-subset dev", "Dataset not found: dev"),
                ("--criterion nat_loss", "--criterion nat_loss"),
            ]
        ),
    ],
)
def test_flags_that_cannot_be_honoured(pairs, flags, message):
    job = f"--arch transformer {ENCODER} {DECODER} --optimizer adam --batch-size 4"
    assert message in refusal(pairs, job, flags, xla(2))


@slow
def test_a_recurrent_model_is_refused_by_name(pairs):
    lstm = "--arch lstm --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8"
    assert "does not support LSTM (encoder.lstm)" in refusal(pairs, lstm, ADAM, ONE_SHAPE, xla(1))
    zipped = "--task multilingual_translation --arch multilingual_transformer --lang-pairs en-es"
    assert len(train(pairs, SHORT, zipped, "--cpu").raw()) == 4


@slow
def test_stock_commands_work_without_the_plugin(text, tmp_path):
    data, model = tmp_path / "data", tmp_path / "checkpoint_last.pt"
    splits = [(f"--{split}pref", text / split) for split in ("train", "valid", "test")]
    shell("fairseq-preprocess -s en -t es --joined-dictionary --destdir", data, splits)
    post_norm = TRANSLATION.replace(PRE_NORM, "").replace(SMOOTHED, "")
    train(
        data,
        post_norm,
        "--max-tokens 999 --num-batch-buckets 2 --max-update 2 --save-dir",
        tmp_path,
        plugin="",
    )
    assert run(
        "validate", data, "--task translation --max-tokens 99 --log-format json --path", model
    ).records("valid")
    assert (
        "Generate test with beam=5" in run("generate", data, "--max-len-b 5 --path", model).output
    )
