"""Everyday flags and files, each against what stock fairseq makes of them."""

import argparse
import collections
import contextlib
import dataclasses
import logging
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import FairseqConfig
from fairseq.logging import meters
from omegaconf import OmegaConf, open_dict
from support.commands import refusal, run, train, xla
from support.jobs import ADAM, BART, DECODER, ENCODER, ONE_SHAPE, SMOOTHED, TRANSLATION

from fairseq_tpu.config import idle_flags, job
from fairseq_tpu.parity import logs

slow = pytest.mark.slow
WHOLE_SET = "--update-freq 999 --dropout 0 --attention-dropout 0 --max-update 2 --no-save"
"""Each update is then the gradient of all the data, so stock needs no plugin to agree."""
FEW = "--train-subset valid --max-tokens 512 --num-workers 0"
ONE_BUCKET = "--num-batch-buckets 1"


def assert_same_epochs(ours, stock):
    for tag, key in [("train", "loss"), ("train", "gnorm"), ("train", "wpb"), ("valid", "loss")]:
        np.testing.assert_allclose(ours.values(tag, key), stock.values(tag, key), rtol=1e-4)
    assert len(ours.values("train", "loss")) == 2


@slow
def test_bleu_with_a_beam_leaves_barts_training_alone(pairs):
    """With the scoring flags of fairseq's IWSLT command. Rows of 8 divide by the beam."""
    bart = (pairs, BART, "--arch bart_base", SMOOTHED, FEW, WHOLE_SET)
    bleu = (
        """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_a": 1.2, "max_len_b": 10}' """
        "--eval-bleu-detok moses --eval-bleu-remove-bpe --eval-bleu-print-samples "
        "--best-checkpoint-metric bleu --maximize-best-checkpoint-metric"
    )
    stock = train(*bart, "--cpu", plugin="")
    runs = [train(*bart, bleu, ONE_BUCKET, device) for device in (xla(1), "--cpu")]
    for ours in runs:
        assert_same_epochs(ours, stock)
        assert len(ours.values("valid", "bleu")) == 2
    on_xla, on_host = (re.findall("example hypothesis: .*", result.output) for result in runs)
    assert on_xla == on_host != []


@slow
@pytest.mark.parametrize(
    "limits",
    [
        "--max-tokens 999 --max-source-positions 250 --max-target-positions 250 "
        "--encoder-learned-pos --left-pad-target",
        "--max-tokens 250",
    ],
    ids=["positions", "tokens"],
)
def test_a_length_multiple_may_pad_beyond_a_limit(tmp_path, limits):
    (tmp_path / "dict.a.txt").write_text("x 1\ny 1\n")
    shutil.copy(tmp_path / "dict.a.txt", tmp_path / "dict.b.txt")
    for language, lengths in {"a": [249, 3, 243, 9], "b": [4, 249, 7, 5]}.items():
        lines = (" ".join(("x y " * n).split()[:n]) + "\n" for n in lengths)
        (tmp_path / f"valid.a-b.{language}").write_text("".join(lines))
    flags = "--dataset-impl raw --required-seq-len-multiple 8 --train-subset valid --num-workers 0"
    words = (tmp_path, TRANSLATION, WHOLE_SET, flags, limits)
    assert_same_epochs(train(*words, ONE_BUCKET, xla(1)), train(*words, "--cpu", plugin=""))


@slow
def test_further_parts_count_once_without_upsample_primary(own_pairs):
    for path in own_pairs.glob("valid.*"):
        shutil.copy(path, own_pairs / path.name.replace("valid", "train"))
    for path in own_pairs.glob("test.*"):
        shutil.copy(path, own_pairs / path.name.replace("test", "train1"))
    words = (
        own_pairs,
        TRANSLATION,
        WHOLE_SET,
        "--max-tokens 512 --num-workers 0 --disable-validation",
    )
    ours = train(*words, ONE_BUCKET, xla(1))
    assert_same_epochs(ours, train(*words, "--cpu --upsample-primary 1", plugin=""))
    assert ours.values("train", "bsz").tolist() == [46, 46]


@slow
def test_mbart_finetunes_on_languages_without_a_tag(own_pairs):
    for path in list(own_pairs.iterdir()):
        name = re.sub(r"\bes\b", "simple", re.sub(r"\ben\b", "complex", path.name))
        path.rename(own_pairs / name)
    task = "--task translation_from_pretrained_bart --langs en,es -s complex -t simple"
    words = (own_pairs, task, BART, SMOOTHED, FEW, WHOLE_SET)
    ours = train(*words, ONE_BUCKET, xla(1))
    assert_same_epochs(ours, train(*words, "--cpu", plugin=""))
    assert re.findall(r"'(\w+)' has no tag in --langs en,es", ours.output) == ["complex", "simple"]


@slow
def test_a_loss_near_zero_passes_the_probe():
    model = f"--arch transformer {ENCODER} {DECODER} --share-all-embeddings {ADAM}"
    wide = "--encoder-embed-dim 512 --decoder-embed-dim 512"
    task = "--task dummy_mt --dict-size 100 --dataset-size 2 --batch-size 2 --disable-validation"
    ours = train(task, model, wide, WHOLE_SET, xla(1))
    stock = train(task, model, wide, WHOLE_SET, "--cpu", plugin="")
    losses = [result.values("train", "loss") for result in (ours, stock)]
    assert losses[1][0] < 0.05
    np.testing.assert_allclose(losses[0][0], losses[1][0], atol=1e-5)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_checkpoint_of_2019_loads(tmp_path, zipped):
    kinds = (meters.AverageMeter, meters.StopwatchMeter, meters.TimeMeter)
    old_meters = collections.OrderedDict((kind.__name__, kind()) for kind in kinds)
    old_meters["AverageMeter"].update(torch.tensor(3.0), 2)
    state = {
        "args": argparse.Namespace(arch="transformer", task="translation", data="data"),
        "model": {"weight": torch.ones(2)},
        "optimizer_history": [{"criterion_name": "", "lr_scheduler_state": {"best": None}}],
        "extra_state": {"train_meters": old_meters, "val_loss": np.float64(1.5)},
    }
    path = tmp_path / "model.pt"
    with contextlib.ExitStack() as renamed:
        for kind in kinds:
            renamed.enter_context(mock.patch.object(kind, "__module__", "fairseq.meters"))
        torch.save(state, path, _use_new_zipfile_serialization=zipped)
    assert b"fairseq.meters\nAverageMeter" in path.read_bytes()
    loaded = checkpoint_utils.load_checkpoint_to_cpu(str(path))["extra_state"]["train_meters"]
    assert tuple(map(type, loaded.values())) == kinds
    assert loaded["AverageMeter"].sum == 6


def test_a_checkpoint_with_a_pickled_config_loads(tmp_path):
    """Around the start of 2021, fairseq saved the config as omegaconf's own objects."""
    cfg = OmegaConf.create({"model": {"_name": "transformer", "sizes": [1, 2.5], "path": None}})
    OmegaConf.set_struct(cfg, True)
    history = [{"criterion_name": "", "lr_scheduler_state": {}}]
    torch.save({"cfg": cfg, "optimizer_history": history, "extra_state": {}}, tmp_path / "model.pt")
    assert checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "model.pt"))["cfg"] == cfg


def test_the_log_file_has_the_rawloss_lines(pairs, tmp_path):
    path = tmp_path / "log"
    flags = "--cpu --max-update 3 --no-save --emulate-replicas 2 --rawloss-per-replica --log-file"
    result = train(pairs, TRANSLATION, ONE_SHAPE, flags, path)
    printed, kept = logs.parse(result.output.splitlines(keepends=True)), logs.read(path)
    assert list(kept.updates) == [1, 2, 3]
    assert kept == printed
    assert path.read_text().count("RAWLOSS") == 6


def test_a_hydra_error_ends_in_its_own_message():
    output = run("hydra_train", "common.cpu=true", fails=True).output
    assert "print_exception" not in output
    assert re.search(r"^omegaconf.errors.\w+: ", output, re.M)
    stray = run("hydra_train", "fairseq_tpu.parity=true", fails=True).output
    assert "error: the fairseq_tpu.* keys need the plugin" in stray
    assert "Traceback" not in stray


def test_the_old_forks_flags_get_a_hint(pairs):
    message = refusal(pairs, TRANSLATION, "--num_cores=8 --log_steps 20 --max_update 3")
    for hint in ("--distributed-world-size", "use --log-interval", "is spelt --max-update"):
        assert hint in message


def notices(caplog, ours=None, **groups):
    cfg = OmegaConf.merge(OmegaConf.structured(FairseqConfig), groups)
    OmegaConf.set_struct(cfg, False)
    with open_dict(cfg):
        cfg.fairseq_tpu = ours or {}
    with caplog.at_level(logging.WARNING):
        caplog.clear()
        job.settle_options(cfg)
        job.take_xla_settings(cfg)
    return [message.split()[0] for message in caplog.messages]


def test_flags_without_effect_are_announced(caplog):
    assert not notices(caplog)
    grouped = {"dataset": {"grouped_shuffling": True}}
    assert not notices(caplog, **grouped)
    assert notices(caplog, {"pack": True}, **grouped) == ["--grouped-shuffling"]
    assert notices(
        caplog,
        dataset={"data_buffer_size": 0, "update_epoch_batch_itr": True},
        distributed_training={"ddp_comm_hook": "fp16"},
    ) == ["--data-buffer-size", "--ddp-comm-hook"]


WORKING = {
    "common": "no_progress_bar log_interval log_format log_file aim_repo aim_run_hash seed tpu "
    "tensorboard_logdir wandb_project azureml_logging bf16 user_dir model_parallel_size profile "
    "reset_logging suppress_crashes use_plasma_view plasma_path fp16 memory_efficient_fp16 amp",
    "distributed_training": "distributed_world_size ddp_backend heartbeat_timeout zero_sharding "
    "fp16 memory_efficient_fp16 tpu",
    "dataset": "num_workers skip_invalid_size_inputs_valid_test max_tokens batch_size dataset_impl "
    "required_batch_size_multiple required_seq_len_multiple train_subset valid_subset gen_subset "
    "combine_valid_subsets ignore_unused_valid_subsets validate_interval validate_after_updates "
    "validate_interval_updates disable_validation max_tokens_valid batch_size_valid "
    "max_valid_steps curriculum num_shards shard_id",
    "optimization": "max_epoch max_update stop_time_hours clip_norm sentence_avg update_freq lr "
    "stop_min_lr",
    "eval_lm": "output_word_probs output_word_stats context_window",
}


@pytest.mark.parametrize("group", WORKING)
def test_each_stock_flag_works_or_is_refused_or_announced(group):
    tables = (idle_flags.WITH_OUR_LOADER, idle_flags.WITH_OUR_BATCHES, idle_flags.ON_XLA)
    told = {*job._REFUSED, *job._ANNOUNCED, *(p for t in tables for ps in t.values() for p in ps)}
    told = {path.partition(".")[2] for path in told if path.startswith(f"{group}.")}
    names = {field.name for field in dataclasses.fields(getattr(FairseqConfig, group))}
    assert names - {"_name"} == told | set(WORKING[group].split())


@slow
def test_a_task_without_static_shapes_runs_without_tpu_as_in_stock(pairs):
    job = (
        pairs,
        "--task multilingual_translation --lang-pairs en-es,es-en --arch multilingual_transformer",
        f"{ENCODER} {DECODER} {ADAM} --batch-size 8",
        "--max-update 3 --no-save --disable-validation --num-workers 0 --cpu",
    )
    ours, stock = train(*job), train(*job, plugin="")
    assert len(ours.raw()) == 3
    assert ours.values("train", "loss").tolist() == stock.values("train", "loss").tolist()
