"""Checkpoints in the forms of fairseq's released models, and of its git main."""

from argparse import Namespace

import pytest
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from support.commands import words
from support.jobs import BART, CTC, ROBERTA, WAV2VEC

from fairseq_tpu.saving.contents import plain_config


def parsed(*job):
    return options.parse_args_and_arch(options.get_training_parser(), words(*job))


def built(*job):
    cfg = convert_namespace_to_omegaconf(parsed(*job))
    model = tasks.setup_task(cfg.task).build_model(cfg.model)
    return {
        "args": None,
        "cfg": plain_config(cfg),
        "model": model.state_dict(),
        "optimizer_history": [{"lr_scheduler_state": {}}],
        "extra_state": {},
    }


def assert_loads(state, path):
    torch.save(state, path)
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    task.build_criterion(cfg.criterion)
    name, weight = [*model.named_parameters()][-1]
    assert weight.equal(state["model"][name])


@pytest.mark.parametrize(
    "keys",
    [
        {"eval_wer": False, "eval_wer_config": {"print_alignment": False}, "autoregressive": False},
        {"multiple_train_files": True},
        {"multi_corpus_keys": None, "rebuild_batches": True, "subsample": 1.0, "seed": 1},
    ],
    ids=["XLSR-53", "XLS-R", "main"],
)
def test_speech_models_load_and_are_fine_tuned(speech, tmp_path, keys):
    state, path = built(speech, WAV2VEC), tmp_path / "pretrained.pt"
    state["cfg"]["task"] |= keys
    assert_loads(state, path)
    tuned = built(speech, CTC, "--w2v-path", path)
    name = "encoder.layers.0.fc1.weight"
    assert tuned["model"][f"w2v_encoder.w2v_model.{name}"].equal(state["model"][name])
    tuned["cfg"]["model"]["w2v_args"] = state["cfg"]
    tuned["cfg"]["task"]["eval_wer_config"]["beam_mt"] = 0
    tuned["cfg"]["criterion"]["wer_sil_weight"] = 0
    path.unlink()
    assert_loads(tuned, tmp_path / "tuned.pt")


def test_mains_masked_lm(monolingual, tmp_path):
    state = built(monolingual, ROBERTA)
    state["cfg"]["task"] |= {"include_index": True, "skip_masking": False, "d2v2_multi": False}
    assert_loads(state, tmp_path / "model.pt")


def test_mains_denoising_has_a_config_for_its_task(pairs, monolingual, tmp_path):
    state = built(pairs, BART)
    state["cfg"]["task"] = {"_name": "denoising", "data": str(monolingual), "seed": 1}
    state["cfg"]["task"] |= {"max_source_positions": 1024, "max_target_positions": 1024}
    for name, weight in state["model"].items():
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            state["model"][name] = torch.cat([weight, weight[:1]])  # For <mask>.
    assert_loads(state, tmp_path / "model.pt")


def test_mbart50_names_an_arch_that_was_never_public(pairs, tmp_path):
    state = built(pairs, BART)
    args = Namespace(**vars(parsed(pairs, BART)) | {"arch": "denoising_large"})
    assert_loads(state | {"cfg": None, "args": plain_config(args)}, tmp_path / "model.pt")
