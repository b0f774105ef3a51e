"""Each family against fairseq in a process without the plugin, and the ways to add one."""

from pathlib import Path

import pytest
import torch
from support.commands import PLUGIN, train, xla
from support.comparisons import assert_whole_set_parity
from support.jobs import ADAM, BART, FCONV, LM, MBART, NOISE, ROBERTA, TRANSFORMER

from fairseq_tpu import Allows, Family, Stage, family, override, register_family
from fairseq_tpu.modules.static_model import Settings

slow = pytest.mark.slow
HERE = Path(__file__).parents[1]
FINETUNING = f"--task translation_from_pretrained_bart --langs en,es {BART} --attention-dropout 0"


@pytest.mark.parametrize(
    ("data", "job"),
    [
        ("monolingual", f"{ROBERTA} --attention-dropout 0"),
        pytest.param("monolingual", LM, marks=slow),
        pytest.param("pairs", FINETUNING, marks=slow),
        pytest.param("pairs", FCONV, marks=slow),
    ],
    ids=["roberta", "lm", "mbart-finetuning", "fconv"],
)
def test_text(request, data, job):
    assert_whole_set_parity(request.getfixturevalue(data), job)


@pytest.mark.parametrize(
    ("data", "job"),
    [
        # One block in each language, so that resampling leaves no choice.
        ("multilingual", f"{MBART} --tokens-per-sample 200 --train-subset test"),
        pytest.param(
            "monolingual", f"--task denoising {BART} {NOISE} --tokens-per-sample 32", marks=slow
        ),
    ],
    ids=["mbart", "bart"],
)
def test_denoising_without_noise(request, data, job):
    """Stock draws its noise otherwise, and cannot parse these tasks' flags without help."""
    quiet = "--mask 0 --permute-sentences 0 --attention-dropout 0"
    helped = ["--user-dir", HERE / "parsing_plugin"]
    assert_whole_set_parity(request.getfixturevalue(data), job, quiet, stock_plugin=helped)


@slow
def test_synthetic():
    sizes = "--dict-size 40 --tokens-per-sample 8 --dataset-size 64 --batch-size 8"
    job = (LM.replace("language_modeling", "dummy_lm"), sizes, "--dropout 0 --max-update 3")
    job += ("--no-save --disable-validation",)
    ours, stock = train(*job, xla(1)), train(*job, "--cpu", plugin="")
    for key in ("loss", "gnorm"):
        assert ours.values("train_inner", key) == pytest.approx(
            stock.values("train_inner", key), 1e-4
        )


def test_a_family_from_outside_the_package(pairs):
    job = (pairs, "--task lengths --arch word_weights --criterion squared_error", ADAM)
    user_dir = ["--user-dir", HERE / "outside_family"]
    ours = assert_whole_set_parity(
        job, plugin=[user_dir, PLUGIN], stock_plugin=user_dir, dropout=""
    )
    assert "traced anew" not in ours.output


def test_the_guide_is_that_family():
    source = (HERE / "outside_family/__init__.py").read_text()
    assert f"```python\n{source}```" in (HERE.parent / "docs/guides/families.md").read_text()


@slow
def test_a_scaled_fused_loss_accumulates(pairs):
    user_dir = ["--user-dir", HERE / "scaling_family"]
    job = (pairs, TRANSFORMER, ADAM, "--arch reading --criterion tripled")
    ours = assert_whole_set_parity(
        job, plugin=user_dir, stock_plugin=user_dir, env={"WITH_PLUGIN": "1"}
    )
    assert "traced anew" not in ours.output


def test_two_passes_of_one_stage_cannot_claim_one_method(monkeypatch):
    monkeypatch.setattr(family, "families", lambda known=[*family.families()]: known)  # noqa: B008

    def double(static):
        override(static.root, "forward", lambda self, x: 2 * x)

    doubling = Family("own", passes={Stage.REFINE: [double]})
    register_family(doubling)
    assert family.make_static(torch.nn.Linear(1, 1), Settings()).root(3) == 6
    doubling.passes = {Stage.REWRITE: [double]}
    with pytest.raises(RuntimeError, match=r"keep_sums_in_fp32 and double both replace Linear\."):
        family.make_static(torch.nn.Linear(1, 1), Settings())
    with pytest.raises(ValueError, match="registered already"):
        register_family(doubling)


@pytest.mark.family("wav2vec2")
def test_wav2vecs_encoder_allows_nothing_in_another_model():
    from fairseq.models.wav2vec import TransformerEncoder, Wav2Vec2Config

    encoder = TransformerEncoder(Wav2Vec2Config(encoder_layers=1, encoder_embed_dim=48))
    static = family.make_static(torch.nn.Sequential(encoder), Settings())
    assert static.against(Allows.REPLAY) == ["TransformerEncoder"]
