"""HuBERT against stock fairseq, and its label files as they come."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from fairseq.criterions.hubert_criterion import HubertCriterion
from fairseq.models.hubert import HubertConfig, HubertModel
from fairseq.tasks.hubert_pretraining import HubertPretrainingConfig, HubertPretrainingTask
from support.commands import OPTIMISED, PLUGIN, run, shell, train, xla
from support.comparisons import assert_whole_set_parity
from support.examples import assert_stocks_examples
from support.jobs import WAVEFORM
from support.speech import assert_parity_across_a_stop, assert_stocks_batch

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.hubert.task import TpuHubertPretrainingTask

HUBERT = (
    "--task hubert_pretraining --arch hubert --criterion hubert --labels \"['km']\" "
    f"--label-rate 50 --loss-weights [10] --final-dim 8 {WAVEFORM}"
)
MODEL = {
    "conv_feature_layers": "[(8, 40, 20), (8, 20, 16)]",
    "encoder_layers": 2,
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 16,
    "encoder_attention_heads": 2,
    "conv_pos": 8,
    "conv_pos_groups": 2,
    "final_dim": 8,
    "mask_length": 3,
    "feature_grad_mult": 0.1,
}


@pytest.fixture
def data(clips, tmp_path):
    """Also with units at twice the rate, of a second kind, that end before their clips do."""
    folder = shutil.copytree(clips, tmp_path / "data")
    lines = [line.split() for line in (folder / "valid.km").read_text().splitlines()]
    for kind, divisor in (("fine", 1), ("coarse", 3)):
        doubled = (" ".join(f"{int(x) // divisor} {x}" for x in line[:-3]) for line in lines)
        (folder / f"valid.{kind}").write_text("".join(f"{line}\n" for line in doubled))
        shutil.copy(folder / "dict.km.txt", folder / f"dict.{kind}.txt")
    return folder


def task_for(data, kind=TpuHubertPretrainingTask, **options):
    options = {"labels": ["km"], "label_rate": 50.0, **options}
    return kind(HubertPretrainingConfig(data=str(data), **options))


def check(data, of_task, of_model, of_criterion):
    task = task_for(data, **of_task)
    torch.manual_seed(0)
    cfg = HubertConfig(**{**MODEL, "label_rate": task.cfg.label_rate, **of_model})
    weights = {"pred_masked_weight": 1, "pred_nomask_weight": 0, "loss_weights": [10]}
    criterion = HubertCriterion(task, **weights | of_criterion)
    assert_stocks_batch(task, HubertModel.build_model(cfg, task), criterion)


TWO_KINDS = {"labels": ["fine", "coarse"], "label_rate": 100.0}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        ({}, {}, {}),
        ({"kind": HubertPretrainingTask}, {"skip_nomask": True, "target_glu": True}, {}),
        (TWO_KINDS, {"untie_final_proj": True}, {"pred_nomask_weight": 0.5}),
        (
            TWO_KINDS | {"max_sample_size": 9000, "normalize": True},
            {"extractor_mode": "layer_norm", "layer_norm_first": True, "skip_masked": True},
            {"pred_masked_weight": 0, "pred_nomask_weight": 1, "loss_weights": None},
        ),
        (
            {"random_crop": False},
            {"mask_channel_prob": 0.3, "mask_channel_length": 2, "mask_selection": "uniform"},
            {},
        ),
        ({}, {"layer_type": "conformer", "checkpoint_activations": True}, {}),
    ],
)
def test_every_term_and_gradient_is_stocks(data, padded, options):
    check(data, options[0] | {"pad_audio": padded}, *options[1:])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (({"single_target": True}, {}, {}), "--single-target"),
        (({"label_rate": -1.0}, {}, {}), "--label-rate"),
        (({"labels": ["phones"]}, {}, {}), "dict.phones.txt"),
    ],
)
def test_what_cannot_work_is_named(data, options, named):
    with pytest.raises(UsageError, match=named):
        check(data, *options)


def test_files_as_they_come_give_stocks_examples(data, caplog):
    stock, ours = (
        task_for(data, kind, min_sample_size=9000, max_keep_size=19000)
        for kind in (HubertPretrainingTask, TpuHubertPretrainingTask)
    )
    stock.load_dataset("valid")
    expected = list(map(stock.dataset("valid").__getitem__, range(len(stock.dataset("valid")))))
    lines = (data / "valid.km").read_text().splitlines()
    assert 1 < len(expected) < len(lines)

    def write(*lines):
        (data / "valid.km").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
        ours.load_dataset("valid")

    write(*lines)
    torch.testing.assert_close([ours.dataset("valid")[n] for n in range(len(expected))], expected)
    ours = task_for(data)
    write(lines[0], "1 2 3", lines[2].replace("0", "zero"), *lines[3:])
    assert "valid.km, line 2: there are 3 labels" in caplog.text
    assert re.search(r"dict.km.txt lacks.* line 3", caplog.text)
    with pytest.raises(UsageError, match=r"valid.km, line 2: there are 0 labels"):
        write(lines[0], "", *lines[2:])
    with pytest.raises(UsageError, match=r"valid.km has 4 lines.* the empty line 4 counts"):
        write(*lines[:3])


def test_another_number_of_units_starts_at_random(data, caplog):
    task, state = task_for(data), {"model": {"label_embs_concat": torch.zeros(504, 8)}}
    task.adapt_checkpoint(state, "model.pt")
    assert state["model"]["label_embs_concat"].shape == (len(task.dictionaries[0]), 8)
    assert "model.pt has embeddings of 504 units" in caplog.text


@pytest.mark.slow
def test_against_fairseq_without_the_plugin(clips):
    fixed = ["--user-dir", Path(__file__).parent / "fixed_spans"]
    job = (clips, HUBERT, "--batch-size 1 --train-subset valid --attention-dropout 0")
    assert_whole_set_parity(job, plugin=[fixed, PLUGIN], stock_plugin=fixed)


@pytest.mark.slow
def test_the_demo_learns_and_its_model_is_fine_tuned(tmp_path):
    recipe = Path(__file__).parents[3] / "recipes/hubert.sh"
    flags = "--demo --max-update 120 --num-batch-buckets 1 --encoder-layers 1"
    output = shell(recipe, flags, env={**OPTIMISED, "DEMO_DIR": str(tmp_path)}).output
    units = (tmp_path / "hubert/data/valid.km").read_text().split()
    commonest = max(map(units.count, set(units))) / len(units)
    assert float(output.split()[-1]) > 1.4 * commonest

    task = "--task hubert_pretraining --fine-tuning --single-target --pad-audio --batch-size 1"
    task += " --labels \"['ltr']\""
    job = (
        *(tmp_path / "hubert/data", task, "--arch hubert_ctc --criterion ctc --zero-infinity"),
        "--apply-mask --mask-length 2 --mask-prob 0.2 --freeze-finetune-updates 1",
        "--optimizer adam --adam-eps 1e-6 --lr 1e-3 --batch-size 2 --w2v-path",
        tmp_path / "hubert/model/checkpoint_last.pt",
    )
    ours, stock = assert_parity_across_a_stop(tmp_path, job, devices=8, stop=2, end=4)
    assert ours.values("valid", "uer")[-1] == pytest.approx(stock.values("valid", "uer")[-1])
    # Cropped audio keeps its whole labels, for which the shapes need room.
    cropped = (job[0], task.replace("--pad-audio", ""), *job[2:], "--batch-size 8 --no-save")
    output = train(cropped, xla(1), "--max-update 3 --disable-validation")
    assert len(output.values("train_inner", "loss")) == 3
    path = tmp_path / "ours/checkpoint_last.pt"
    loaded = run("validate", job[0], task, "--log-format json --path", path)
    assert loaded.values("valid", "loss")[-1] == pytest.approx(
        ours.values("valid", "loss")[-1], rel=0.05
    )
    shutil.rmtree(tmp_path / "hubert/model")
    clip = min((tmp_path / "hubert/speech/audio").glob("*.*"))
    assert f"{clip}\t" in shell("fairseq-tpu transcribe", path, clip).output


@pytest.mark.slow
def test_each_update_has_stocks_clips(clips):
    assert_stocks_examples(clips, HUBERT, "--max-tokens 120000 --max-sample-size 20000")
