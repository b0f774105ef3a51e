"""BART, mBART, masked and causal language models."""

import re

import numpy as np
import pytest
from support.commands import PLUGIN, reference, refusal, run, train, xla
from support.comparisons import assert_parity, load
from support.jobs import (
    ADAM,
    BART,
    DECODER,
    ENCODER,
    LM,
    MBART,
    NOISE,
    ROBERTA,
    SMOOTHED,
    TRANSFORMER,
)
from support.sharding import assert_really_sharded, dump_graphs, read_graphs

pytestmark = pytest.mark.slow

BATCHES = "--max-tokens 128 --num-batch-buckets 2 --required-batch-size-multiple 1"
FINETUNING = f"--task translation_from_pretrained_bart {BART} {SMOOTHED}"
JOBS = {
    "mbart": ("multilingual", MBART),
    "bart": (
        "monolingual",
        f"--task denoising {BART} {NOISE} --insert 0.1 --mask-random 0.2 --rotate 0.5 "
        "--tokens-per-sample 24 --sample-break-mode complete",
    ),
    "finetuning": ("pairs", f"{FINETUNING} --langs en,es"),
    "roberta": ("monolingual", f"{ROBERTA} --sample-break-mode eos"),
    "lm": (
        "monolingual",
        f"{LM} --sample-break-mode complete --add-bos-token --tokens-per-sample 28",
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_parity_on_8_devices(request, name):
    data, job = JOBS[name]
    assert_parity(request.getfixturevalue(data), job, BATCHES, "--max-update 30")


@pytest.mark.parametrize("name", ["mbart", "roberta", "lm"])
def test_parity_when_packed(request, name):
    data, job = JOBS[name]
    assert_parity(
        request.getfixturevalue(data), job, "--pack --max-tokens 256 --max-update 6", devices=2
    )


@pytest.mark.parametrize("name", ["mbart", "finetuning", "roberta", "lm"])
def test_really_sharded(request, tmp_path, name):
    data, job = JOBS[name]
    assert_really_sharded(tmp_path, request.getfixturevalue(data), job, rows=16, length=40)


@pytest.fixture(scope="module")
def pretrained(multilingual, tmp_path_factory):
    """The published mBART command, shrunk, over two shards."""
    folder = tmp_path_factory.mktemp("mbart")
    result = train(
        [f"{multilingual}:{multilingual}"],
        MBART,
        "--layernorm-embedding --lr-scheduler polynomial_decay --min-lr -1 --total-num-update 500",
        "--max-tokens 1056 --max-sentences 16 --num-buckets 2 --no-whole-word-mask-langs es",
        "--max-source-positions 34 --max-target-positions 34 --no-bos --no-input-eos",
        "--skip-invalid-size-inputs-valid-test --max-epoch 3",
        xla(8),
        "--save-dir",
        folder,
    )
    return folder, result


def test_pretraining_keeps_its_shapes_and_reports_each_language(pretrained):
    _, result = pretrained
    assert result.graphs()[1] == 0
    start, _, overview = result.output.partition("ready to train")
    assert [text.count("taking it as --stop-min-lr") for text in (start, overview)] == [1, 1]
    whole, *languages = (result.records(tag) for tag in ("valid", "valid_en", "valid_es"))
    assert len(whole) == 3
    for both, *each in zip(whole, *languages, strict=True):
        # Each language fits into one step, so its wpb is its number of tokens.
        mean = np.average([log["loss"] for log in each], weights=[log["wpb"] for log in each])
        assert both["loss"] == pytest.approx(mean, rel=1e-5)


def test_validate_command_gives_the_training_runs_loss(pretrained, multilingual):
    folder, trained = pretrained
    job = (multilingual, PLUGIN, "--task multilingual_denoising --max-tokens 256 --log-format json")
    job += ("--valid-subset valid,valid_es --path", folder / "checkpoint_last.pt")
    for result in (run("validate", *job, xla(8)), run("validate", *job, "--cpu")):
        for tag in ("valid", "valid_es"):
            assert result.values(tag, "loss")[-1] == pytest.approx(
                trained.values(tag, "loss")[-1], rel=1e-4
            )


def test_finetuning_then_generating_without_the_plugin(pretrained, pairs, tmp_path):
    job = (pairs, FINETUNING, BATCHES, "--max-source-positions 34 --max-target-positions 34")
    job += ("--finetune-from-model", pretrained[0] / "checkpoint_last.pt", "--max-update 3")
    for wrong in ("es,en", "en"):
        message = refusal(*job, xla(1), "--langs", wrong)
        assert f"--langs is {wrong}," in message
        assert "trained with en,es" in message
    train(*job, xla(2), "--langs en,es --save-dir", tmp_path)
    task = "--task translation_from_pretrained_bart --langs en,es --max-len-b 8 --path"
    assert (
        len(
            re.findall(
                "^H-", run("generate", pairs, task, tmp_path / "checkpoint_last.pt").output, re.M
            )
        )
        == 6
    )


def test_a_language_can_join_a_pretrained_model(pretrained, multilingual, tmp_path):
    job = (
        multilingual,
        MBART,
        BATCHES,
        "--max-source-positions 34 --max-target-positions 34 --cpu",
    )
    job += ("--finetune-from-model", pretrained[0] / "checkpoint_last.pt", "--max-update 1 --lr 0")
    assert "trained with en,es" in refusal(*job, "--langs fr,en,es")
    train(*job, "--langs en,es,fr --disable-validation --save-dir", tmp_path)
    old, new = (load(f)["model"]["encoder.embed_tokens.weight"] for f in (pretrained[0], tmp_path))
    assert len(new) == len(old) + 1
    assert (new[:-2] == old[:-1]).all()
    assert (new[-1] == old[-1]).all()


def test_masked_lm_projects_only_masked_places(monolingual, tmp_path):
    dump_graphs(tmp_path, monolingual, ROBERTA, "--input-shapes 64x32", xla(1))
    words = len((monolingual / "dict.txt").read_text().splitlines()) + 5
    shapes = [i.shapes[0] for i in read_graphs(tmp_path, "before")[0] if i.operation == "dot"]
    rows = max(np.prod(shape) // words for shape in shapes if words in shape)
    assert 0.15 * 64 * 32 < rows < 0.25 * 64 * 32


def test_whole_word_masks_in_unbroken_text(monolingual):
    bpe = (
        "--mask-whole-words --bpe sentencepiece --sentencepiece-model",
        monolingual / "sentencepiece.model",
    )
    assert_parity(
        monolingual, ROBERTA, BATCHES, bpe, "--sample-break-mode none --max-update 4", devices=1
    )


@pytest.mark.parametrize(
    "job",
    [
        "--task dummy_masked_lm --masked-lm-only --criterion masked_lm_loss "
        f"--arch bert_large --num-segment 0 {ENCODER} --tokens-per-sample 32",
        f"--task dummy_lm --arch transformer_lm {DECODER} --tokens-per-sample 32",
        f"--task dummy_mt {TRANSFORMER}",
    ],
    ids=["bert", "lm", "mt"],
)
def test_synthetic_tasks(job):
    sizes = "--dict-size 100 --dataset-size 64 --max-sentences 8 --max-epoch 1 --disable-validation"
    ours, _ = assert_parity(job, ADAM, sizes, devices=2)
    assert len(ours.raw()) == 4
    assert ("old spelling" in ours.output) == ("masked_lm_loss" in job)


@pytest.fixture(scope="module")
def language_model(monolingual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm")
    train(monolingual, LM, BATCHES, "--max-update 40", reference(2), "--save-dir", folder)
    return folder / "checkpoint_last.pt"


@pytest.mark.parametrize(
    ("devices", "flags"),
    [
        (1, "--context-window 20"),
        (8, "--context-window 31"),
        (8, "--context-window 8 --sample-break-mode complete"),
        (2, "--sample-break-mode eos"),
    ],
)
def test_eval_lm_gives_stocks_scores(monolingual, language_model, devices, flags):
    job = (
        monolingual,
        "--gen-subset valid --tokens-per-sample 32 --max-tokens 256 --output-word-probs",
    )
    job += (flags, "--path", language_model)
    ours, stock = run("eval_lm", *job, PLUGIN, xla(devices)), run("eval_lm", *job, "--cpu")

    def scores(result):
        lines = re.findall(r"eval_lm \| (\d+) (.*)", result.output)
        return [float(x) for _, line in sorted(lines) for x in re.findall(r"\[(-[\d.]+)\]", line)]

    assert len(scores(stock)) > 400
    np.testing.assert_allclose(scores(ours), scores(stock), atol=1e-4)
    perplexities = [float(re.search(r"Perplexity: ([\d.]+)", r.output)[1]) for r in (ours, stock)]
    assert perplexities[0] == pytest.approx(perplexities[1], abs=0.011)
