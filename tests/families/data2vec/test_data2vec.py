"""data2vec against the code in fairseq's examples."""

import copy
from argparse import Namespace
from pathlib import Path

import fairseq
import pytest
import torch
from fairseq.criterions.model_criterion import ModelCriterion
from fairseq.models import MODEL_DATACLASS_REGISTRY, MODEL_REGISTRY
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from support.commands import PLUGIN, run, train, xla
from support.comparisons import assert_same_tensors
from support.jobs import WAVEFORM
from support.speech import assert_parity_across_a_stop, assert_stocks_batch, flat_state

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.tasks import TpuAudioPretrainingTask
from fairseq_tpu.family import make_static, objective_for
from fairseq_tpu.modules.static_model import Settings

FOLDER = Path(fairseq.__file__).parent / "examples/data2vec"
LOGGED = ["ema_decay", "target_var", "pred_var"]
DATA2VEC = (
    f'--task audio_pretraining --arch data2vec_audio --criterion model --log-keys "{LOGGED}" '
    f"{WAVEFORM} --lr 1e-2 --pos-conv-depth 2 --instance-norm-target-layer "
    "--ema-decay 0.5 --ema-end-decay 0.9"
)
MODEL = {
    "conv_feature_layers": "[(8, 40, 20), (8, 20, 16)]",
    "encoder_layers": 3,
    "average_top_k_layers": 2,
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 16,
    "encoder_attention_heads": 2,
    "conv_pos": 8,
    "conv_pos_groups": 2,
    "pos_conv_depth": 2,
    "mask_length": 3,
    "ema_decay": 0.6,
    "ema_anneal_end_step": 10,
    "required_seq_len_multiple": 2,
}


def model_behind_its_teacher(**changes):
    fairseq.utils.import_user_module(Namespace(user_dir=str(FOLDER)))
    torch.manual_seed(0)
    cfg = MODEL_DATACLASS_REGISTRY["data2vec_audio"](**MODEL | changes)
    model = MODEL_REGISTRY["data2vec_audio"](cfg)
    model.set_num_updates(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"instance_norm_target_layer": True, "extractor_mode": "layer_norm"},
        {"batch_norm_target_layer": True, "group_norm_target_layer": True, "loss_beta": 0.5},
        {"group_norm_target_layer": True, "instance_norm_targets": True, "loss_scale": 0.3},
        {"layer_norm_target_layer": True, "layer_norm_targets": True, "layer_norm_first": True},
        {"instance_norm_target_layer": True, "instance_norm_targets": True, "mask_dropout": 0.2},
        {"ema_transformer_only": False, "ema_layers_only": False, "require_same_masks": False},
        {"average_top_k_layers": 8, "mask_channel_prob": 0.3, "mask_channel_length": 2},
        {"layer_type": "conformer", "crop_seq_to_multiple": 4},
        {"checkpoint_activations": True, "ema_layers_only": False},
    ],
    ids="-".join,
)
def test_every_term_and_gradient_and_the_teacher_are_stocks(clips, padded, changes):
    task = TpuAudioPretrainingTask(AudioPretrainingConfig(data=str(clips), enable_padding=padded))
    weights = {"regression": 2.0} if padded else {}
    criterion = ModelCriterion(task, weights, LOGGED[padded:])
    assert_stocks_batch(task, model_behind_its_teacher(**changes), criterion)

    ours, stock = (model_behind_its_teacher(**changes) for _ in range(2))
    before = copy.deepcopy(stock.ema.fp32_params)
    make_static(ours, Settings())
    for model in (ours, stock):
        model.set_num_updates(5)
    torch.testing.assert_close(ours.state_dict()["_ema"], stock.state_dict()["_ema"])
    assert any(not x.equal(stock.ema.fp32_params[name]) for name, x in before.items())


def test_a_collapse_stops_the_run(clips):
    task = TpuAudioPretrainingTask(AudioPretrainingConfig(data=str(clips)))
    model = model_behind_its_teacher()
    objective = objective_for(ModelCriterion(task, {}, []), model)
    watched = make_static(model, Settings()).knobs["watched"]
    sums = {"loss": 1.0, "target_var": 0.15, "pred_var": 1.0}
    assert objective.logging_outputs(sums | {"watched": watched(5000)}, 2)[0] == {"loss": 1.0}
    with pytest.raises(UsageError, match=r"target_var is 0.075, below min_target_var"):
        objective.logging_outputs(sums | {"watched": watched(5001)}, 2)


@pytest.mark.slow
def test_each_replica_moves_its_teacher_before_each_batch(clips, tmp_path):
    # The decay moves towards its end by --max-update, which differs across the stop.
    job = (
        clips,
        DATA2VEC,
        "--ema-end-decay 0.5 --batch-size 2 --update-freq 2 --disable-validation",
    )
    plugin = ["--user-dir", FOLDER, PLUGIN]
    ours, stock = assert_parity_across_a_stop(
        tmp_path, job, devices=2, stop=2, end=8, plugin=plugin
    )
    for key in LOGGED:
        assert ours.values("train_inner", key) == pytest.approx(
            stock.values("train_inner", key), abs=2e-3
        )


@pytest.mark.slow
def test_against_fairseq_without_the_plugin(clips, tmp_path):
    """One batch holds all the data, so both sides move their teacher as often."""
    fixed = ["--user-dir", Path(__file__).parent / "fixed_masks"]
    data = "--enable-padding --batch-size 32 --required-batch-size-multiple 1"
    job = (clips, DATA2VEC, data, "--train-subset valid --dropout 0 --attention-dropout 0")
    job += ("--max-update 4 --num-workers 0 --disable-validation --save-dir",)
    ours = train(job, tmp_path / "ours", xla(1), "--num-batch-buckets 1", plugin=[fixed, PLUGIN])
    stock = train(job, tmp_path, "--cpu", plugin=fixed)
    for key in ("loss", "gnorm"):
        assert ours.values("train", key) == pytest.approx(stock.values("train", key), rel=1e-4)
    assert_same_tensors(flat_state(tmp_path / "ours"), flat_state(tmp_path), 1e-3)
    validate = (clips, fixed, "--task audio_pretraining --log-format json", data, "--path")
    losses = [
        run("validate", validate, folder / "checkpoint_last.pt").values("valid", "loss")[-1]
        for folder in (tmp_path / "ours", tmp_path)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
