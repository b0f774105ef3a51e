"""wav2vec 2.0 through the real commands."""

import re
import shutil
from pathlib import Path

import fairseq
import numpy as np
import pytest
from support.commands import OPTIMISED, run, shell, train, xla
from support.comparisons import assert_parity, assert_same_run, assert_same_updates, load
from support.examples import assert_stocks_examples
from support.jobs import CTC, WAV2VEC
from support.sharding import assert_really_sharded, dump_graphs, read_graphs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("padding", ["", "--enable-padding --extractor-mode layer_norm"])
def test_pretraining_parity_on_8_devices(speech, padding):
    job = (
        "--batch-size 2 --num-batch-buckets 2 --mask-channel-prob 0.2 "
        "--mask-channel-length 2 --max-update 30"
    )
    ours, stock = assert_parity(speech, WAV2VEC, padding, job, tolerance=1e-3)
    for key in ("prob_perplexity", "code_perplexity", "temp", "loss_1", "loss_2"):
        np.testing.assert_allclose(
            ours.values("train_inner", key), stock.values("train_inner", key), 1e-2, 2e-3
        )
    assert len(set(ours.values("train_inner", "temp"))) > 10


def test_every_kind_of_negative_stays_on_the_device(speech):
    kinds = (
        "--cross-sample-negatives 3 --codebook-negatives 2 --negatives-from-everywhere --target-glu"
    )
    job = (
        "--pos-conv-depth 2 --checkpoint-activations --batch-size 2 --num-batch-buckets 1 "
        "--max-update 4"
    )
    assert_parity(speech, WAV2VEC, kinds, job, devices=2, tolerance=1e-3)


def test_pretraining_is_really_sharded_and_has_no_tensor_per_negative(speech, tmp_path):
    job = (speech, WAV2VEC, "--max-sample-size 8000 --num-negatives 37")
    assert_really_sharded(tmp_path, *job, rows=1, length=8000)
    shapes = [shape for i in read_graphs(tmp_path / "8", "before")[0] for shape in i.shapes]
    assert not [shape for shape in shapes if 37 in shape]


@pytest.fixture(scope="module")
def pretrained(speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wav2vec")
    flags = "--num-batch-buckets 1 --required-batch-size-multiple 4 --max-sentences 4 --max-epoch 3"
    result = train(
        speech, WAV2VEC, flags, "--encoder-layerdrop 0.2 --bf16", xla(8), "--save-dir", folder
    )
    assert result.graphs() == (2, 0)
    assert np.isfinite(result.losses()).all()
    return folder / "checkpoint_last.pt"


def test_finetuning_parity_through_unfreezing(speech, pretrained):
    job = "--batch-size 2 --num-batch-buckets 2 --freeze-finetune-updates 5 --max-update 30"
    ours, stock = assert_parity(speech, CTC, "--w2v-path", pretrained, job, tolerance=1e-3)
    for key in ("uer", "wer"):
        np.testing.assert_allclose(ours.values("valid", key), stock.values("valid", key), atol=0.5)


def test_wrong_lengths_and_an_empty_label_train_as_in_stock(speech, pretrained, tmp_path):
    """One update holds all the data, so fairseq without the plugin must give the same loss."""
    root, *clips = (speech / "train.tsv").read_text().splitlines()[:5]
    off = [
        f"{name}\t{int(size) + error}"
        for (name, size), error in zip(map(str.split, clips), (-1, 1, -700, 700), strict=True)
    ]
    (tmp_path / "train.tsv").write_text("\n".join([root, *off, ""]))
    labels = (speech / "train.ltr").read_text().splitlines()[:3]
    (tmp_path / "train.ltr").write_text("\n".join([*labels, "", ""]))
    shutil.copy(speech / "dict.ltr.txt", tmp_path)
    job = (
        tmp_path,
        CTC.replace("--apply-mask", ""),
        "--batch-size 1 --update-freq 4 --max-update 2 --no-save --disable-validation",
        "--valid-subset train --w2v-path",
        pretrained,
    )
    ours, stock = train(job, xla(1), "--num-batch-buckets 1"), train(job, "--cpu", plugin="")
    for key in ("loss", "gnorm", "ntokens"):
        np.testing.assert_allclose(
            ours.values("train_inner", key), stock.values("train_inner", key), 1e-4
        )
    assert "4 clips differ in length from the manifest" in ours.output


def test_ctc_as_it_was_spelt_in_2020(speech, pretrained, tmp_path):
    job = (
        speech,
        "--batch-size 2 --max-update 2 --disable-validation --cpu --w2v-path",
        pretrained,
    )
    old = train(job, CTC.replace("finetuning", "pretraining"), "--save-dir", tmp_path)
    assert old.raw() == train(job, CTC, "--no-save").raw() != []
    assert load(tmp_path)["cfg"]["task"]["_name"] == "audio_finetuning"


def test_ctc_is_really_sharded_and_its_graph_does_not_grow(speech, pretrained, tmp_path):
    job = (speech, CTC, "--w2v-path", pretrained)
    assert_really_sharded(tmp_path, *job, rows=1, length=24000)
    dump_graphs(tmp_path / "long", *job, xla(1), "--input-shapes 8x96000")
    short, long = (read_graphs(tmp_path / name, "before")[0] for name in ("1", "long"))
    assert [i.operation for i in short].count("while") == 1
    assert len(long) == pytest.approx(len(short), rel=0.02)


def test_replay_is_tracing_with_dropout_layer_drop_annealing_and_unfreezing(speech, pretrained):
    noisy = (
        "--batch-size 2 --num-batch-buckets 1 --max-update 40 --no-save --disable-validation "
        "--dropout 0.1"
    )
    for job in (
        (WAV2VEC, "--encoder-layerdrop 0.3"),
        (CTC, "--w2v-path", pretrained, "--layerdrop 0.3 --freeze-finetune-updates 9"),
    ):
        replayed, traced = (train(speech, job, noisy, xla(2), flag) for flag in ("", "--no-replay"))
        assert replayed.raw() == traced.raw()
        assert "differs" not in replayed.output
        assert replayed.graphs()[1] == traced.graphs()[1] == 0


def test_stock_commands_read_the_finetuned_model(speech, pretrained, tmp_path):
    job = (
        speech,
        CTC,
        "--w2v-path",
        pretrained,
        "--batch-size 1 --num-batch-buckets 1 --max-update 3",
    )
    trained = train(*job, xla(2), "--save-dir", tmp_path)
    assert any(key.endswith("pos_conv.0.weight_g") for key in load(tmp_path)["model"])
    model = tmp_path / "checkpoint_last.pt"
    stock = run(
        "validate",
        speech,
        "--task audio_finetuning --labels ltr --batch-size 1 --log-format json --path",
        model,
    )
    assert stock.values("valid", "loss")[-1] == pytest.approx(
        trained.values("valid", "loss")[-1], rel=1e-4
    )
    clip = speech.parent / "audio" / "0001.flac"
    assert re.search(
        rf"^{re.escape(str(clip))}\t.*$",
        shell("fairseq-tpu transcribe", model, clip).output,
        re.M,
    )


@pytest.mark.parametrize("name", ["wav2vec2_base_librispeech", "wav2vec2_large_librivox_tpu"])
def test_fairseqs_own_yamls(speech, name):
    configs = Path(fairseq.__file__).parent / "examples/wav2vec/config/pretraining"
    shrunk = {
        "encoder_layers": 1,
        "encoder_embed_dim": 32,
        "encoder_ffn_embed_dim": 32,
        "encoder_attention_heads": 2,
        "conv_feature_layers": "'[(16, 40, 20), (16, 16, 16)]'",
    }
    job = ["--config-dir", configs, "--config-name", name, [f"task.data={speech}"]]
    yaml = (configs / f"{name}.yaml").read_text()
    job += [
        f'"{"+" * (f" {key}:" not in yaml)}model.{key}={value}"' for key, value in shrunk.items()
    ]
    job += [
        "common.user_dir=fairseq_tpu common.fp16=false common.log_interval=1 "
        "fairseq_tpu.parity=true"
    ]
    job += [
        "task.min_sample_size=1000 dataset.max_tokens=40000 dataset.num_workers=1 "
        "optimization.max_update=3"
    ]
    job += [
        "fairseq_tpu.num_batch_buckets=1 dataset.disable_validation=true checkpoint.no_save=true"
    ]
    ours = run("hydra_train", job, "common.tpu=true distributed_training.distributed_world_size=2")
    stock = run(
        "hydra_train",
        job,
        "common.tpu=false distributed_training.distributed_world_size=1 "
        "fairseq_tpu.emulate_replicas=2",
    )
    assert_same_updates(ours, stock, 1e-3)


def test_each_pretraining_update_has_stocks_clips(speech):
    assert_stocks_examples(speech, WAV2VEC, "--max-tokens 120000 --max-sample-size 20000")


def test_each_update_of_ctc_is_stocks(speech, pretrained):
    job = (speech, CTC.replace("--apply-mask", ""), "--w2v-path", pretrained)
    flags = "--lr 1e-3 --max-tokens 200000 --required-batch-size-multiple 1"
    assert_same_run(job, flags, env=OPTIMISED)
