"""`speech_to_text` against stock fairseq, and its manifests as they come."""

import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy_with_ctc import (
    LabelSmoothedCrossEntropyWithCtcCriterion,
)
from fairseq.models import ARCH_CONFIG_REGISTRY
from fairseq.tasks.speech_to_text import SpeechToTextTask
from support.commands import train
from support.comparisons import assert_same_run, assert_whole_set_parity
from support.generation import assert_generates_as_stock
from support.jobs import ADAM, DECODER, ENCODER, SMOOTHED
from support.speech import assert_parity_across_a_stop, assert_stocks_batch

from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.families.speech_to_text.task import TpuSpeechToTextTask
from fairseq_tpu.family import source_for

S2T = f"--task speech_to_text {ENCODER} {DECODER} --conv-channels 8 {SMOOTHED} {ADAM} --lr 1e-3"
HEADER = "id\taudio\tn_frames\ttgt_text\ttgt_lang"
AUGMENTED = {
    "transforms": {"_train": ["utterance_cmvn", "specaugment"], "*": ["utterance_cmvn"]},
    "specaugment": {
        **{"freq_mask_N": 1, "freq_mask_F": 9},
        **{"time_mask_N": 2, "time_mask_T": 9, "time_mask_p": 1.0},
    },
}


def configure(folder, **config):
    (folder / "config.yaml").write_text(yaml.dump(config))


def write(path, rows):
    path.write_text("".join(f"{row}\n" for row in (HEADER, *rows)))


@pytest.fixture
def data(clips, tmp_path):
    """`valid` and `train_audio` have audio files, and `train` has features in a zip."""
    root, *entries = (clips / "valid.tsv").read_text().splitlines()
    texts, rng = (clips / "valid.ltr").read_text().splitlines(), np.random.default_rng(0)
    frames = [(int(entry.split("\t")[1]) - 400) // 160 + 1 for entry in entries]
    with zipfile.ZipFile(tmp_path / "features.zip", "w") as archive:
        for number, size in enumerate(frames):
            with archive.open(f"{number}.npy", "w") as file:
                np.save(file, rng.standard_normal((size, 80), np.float32))
    stored = [
        f"{archive.filename}:{info.header_offset + 30 + len(info.filename)}:{info.file_size}"
        for info in archive.infolist()
    ]
    audio = [Path(root, entry.split("\t")[0]) for entry in entries]
    for split, paths, language in (
        ("train", stored, "en"),
        ("train_audio", audio[:5], "de"),
        ("valid", audio, "en"),
    ):
        rows = enumerate(zip(paths, frames, texts, strict=False))
        write(tmp_path / f"{split}.tsv", ("\t".join(map(str, (n, *x, language))) for n, x in rows))
    words = (clips / "dict.ltr.txt").read_text()
    (tmp_path / "dict.txt").write_text(f"{words}<lang:en> 1\n<lang:de> 1\n")
    configure(tmp_path, transforms={"*": ["utterance_cmvn"]})
    return tmp_path


def job_for(data, arch="s2t_transformer", kind=TpuSpeechToTextTask, **options):
    sizes = {"layers": 2, "embed_dim": 16, "ffn_embed_dim": 16, "attention_heads": 2}
    sizes = {f"{side}_{name}": n for name, n in sizes.items() for side in ("encoder", "decoder")}
    args = Namespace(
        **{"data": str(data), "config_yaml": "config.yaml", "seed": 1, "conv_channels": 8},
        **{"max_source_positions": 6000, "max_target_positions": 1024, "fp16": False},
        **{"arch": arch, **sizes, **options},
    )
    ARCH_CONFIG_REGISTRY[arch](args)
    task = kind.setup_task(args)
    torch.manual_seed(0)
    return task, task.build_model(args)


@pytest.mark.parametrize(
    "options",
    [
        {"share_decoder_input_output_embed": True, "kind": SpeechToTextTask},
        {"conv_kernel_sizes": "3,7,5", "encoder_normalize_before": False, "ctc_weight": 0.3},
        {"encoder_freezing_updates": 9, "no_scale_embedding": True, "decoder_learned_pos": True},
        {"arch": "s2t_conformer"},
        {"arch": "s2t_conformer", "attn_type": "espnet", "pos_enc_type": "rel_pos"},
        {"arch": "s2t_conformer", "attn_type": "espnet", "pos_enc_type": "rope"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_term_and_gradient_is_stocks(data, options):
    joint = "ctc_weight" in options
    tags = "prepend_tgt_lang_tag" if joint else "prepend_bos_and_append_tgt_lang_tag"
    configure(data, **AUGMENTED, **{tags: True})
    task, model = job_for(data, **options)
    flags = (task, False, 0.1, int(joint), True)
    criterion = LabelSmoothedCrossEntropyCriterion(*flags)
    if joint:
        criterion = LabelSmoothedCrossEntropyWithCtcCriterion(*flags, options["ctc_weight"])
    assert_stocks_batch(task, model, criterion, "train")


def test_resampled_manifests_have_stocks_examples_and_shapes_for_any_epoch(data):
    configure(data, sampling_alpha=0.3, prepend_tgt_lang_tag=True)
    (ours, model), (stock, _) = job_for(data), job_for(data, kind=SpeechToTextTask)
    split = "train,train_audio"
    for task in (ours, stock):
        task.load_dataset(split)
    source = source_for(ours, ours.dataset(split), model, True)
    longest = source.histogram(source.lengths(None), (6000, 1024)).longest.max(axis=0)
    for epoch in (1, 2, 3):
        for task in (ours, stock):
            task.dataset(split).set_epoch(epoch)
        for index, lengths in enumerate(source.lengths(None).tolist()):
            found, expected = (vars(task.dataset(split)[index]) for task in (ours, stock))
            torch.testing.assert_close(found, expected)
            assert lengths == [len(expected["source"]), len(expected["target"])]
            assert (lengths <= longest).all()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("1\tgone.npy\t9\tA\ten", r"gone.npy \(.*train.tsv, line 3\) does not exist"),
        ("1\tdict.txt\t9\tA\ten", r"line 3\) cannot be read"),
        ("1\tnarrow.npy\t9\tA\ten", r"line 3\) has the shape \[9, 40\]"),
        ("1\tright.npy\tmany\tA\ten", r"train.tsv, line 3: n_frames is 'many'"),
        ("1 right.npy 9 A en", r"line 3: there are 1 columns"),
        ("1\tright.npy\t9\tA\tfr", r"line 3: dict.txt lacks '<lang:fr>'"),
    ],
)
def test_a_bad_line_is_named(data, row, problem):
    configure(data, audio_root=str(data), prepend_tgt_lang_tag=True)
    np.save(data / "right.npy", np.zeros((9, 80), np.float32))
    np.save(data / "narrow.npy", np.zeros((9, 40), np.float32))
    write(data / "train.tsv", ["0\tright.npy\t9\tA\ten", row])
    with pytest.raises(UsageError, match=problem):
        job_for(data)[0].load_dataset("train")


def test_a_bom_crlf_stereo_and_a_wrong_length_just_work(data, caplog):
    soundfile.write(data / "stereo.wav", np.random.default_rng(0).normal(0, 0.1, (4000, 2)), 8000)
    rows = [HEADER, f"0\t{data}/stereo.wav\t7\tA\ten", "", ""]
    (data / "train.tsv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    task, _ = job_for(data)
    task.load_dataset("train")
    assert list(task.dataset("train").measured) == [len(task.dataset("train")[0].source)] == [48]
    assert "line 2) has 48 frames, not 7" in caplog.text


def test_what_cannot_work_is_named(data):
    for arch, config, error, named in [
        ("convtransformer", {}, UnsupportedError, "ConvTransformerModel"),
        ("s2t_transformer", {"input_feat_per_channel": 40}, UsageError, "input_feat_per_channel"),
        ("s2t_transformer", {"use_audio_input": True}, UsageError, "use_audio_input"),
    ]:
        configure(data, **config)
        task, model = job_for(data, arch)
        task.load_dataset("valid")
        with pytest.raises(error, match=named):
            source_for(task, task.dataset("valid"), model, True)


@pytest.mark.slow
def test_audio_and_features_against_fairseq_without_the_plugin(data):
    job = (data, S2T, "--arch s2t_transformer --train-subset train,train_audio --batch-size 1")
    assert_whole_set_parity(job, "--criterion label_smoothed_cross_entropy_with_ctc")


@pytest.mark.slow
def test_a_conformer_with_specaugment_on_8_devices(data):
    configure(data, **AUGMENTED)
    job = (data, S2T, "--arch s2t_conformer --attn-type espnet --pos-enc-type rel_pos")
    job += ("--batch-size 2 --disable-validation",)
    assert_parity_across_a_stop(data, job, devices=8, stop=2, end=4)
    flags = "--task speech_to_text --gen-subset valid --beam 2 --max-len-b 5 --batch-size 16 --path"
    assert_generates_as_stock(data, flags, data / "ours/checkpoint_last.pt")


@pytest.mark.slow
def test_a_transformer_generates_as_in_stock(data):
    brief = "--arch s2t_transformer --batch-size 4 --max-update 3 --disable-validation --cpu"
    train(data, S2T, brief, "--num-workers 0 --save-dir", data / "model", plugin="")
    flags = "--task speech_to_text --gen-subset valid --beam 3 --max-len-b 6 --batch-size 3 --path"
    assert_generates_as_stock(data, flags, data / "model/checkpoint_last.pt")


@pytest.mark.slow
def test_each_update_is_stocks(data):
    job = "--arch s2t_transformer_xs --attention-dropout 0 --activation-dropout 0 --batch-size 2"
    assert_same_run(data, S2T, job, "--train-subset train,train_audio")
