"""The recipes, as users start them."""

import json
import math
import re
from pathlib import Path

import jax
import pytest
from support.commands import OPTIMISED, shell, start

RECIPES = Path(__file__).parents[2] / "recipes"
pytestmark = pytest.mark.slow


def demo(name, folder, *flags, env=OPTIMISED):
    env = {**env, "DEMO_DIR": str(folder / "my demos")}
    return shell(RECIPES / f"{name}.sh", "--demo", *flags, env=env).output


def test_the_transformer_demo_learns(tmp_path):
    output = demo("transformer", tmp_path, "--max-epoch 6")
    references, translations = (
        re.findall(rf"^{name}: +(.*)", output, re.M) for name in ("reference", "translation")
    )
    assert len(translations) == 8
    assert sum(a == b for a, b in zip(references, translations, strict=True)) >= 4


def test_the_classifier_demo_learns(tmp_path):
    output = demo("classifier", tmp_path, "--max-update 150 --encoder-layers 1")
    assert max(map(float, re.findall(r"\| accuracy ([\d.]+)", output))) > 90


@pytest.mark.family("dlrm")
def test_the_dlrm_demo_learns(tmp_path):
    assert max(map(float, re.findall(r"\| auc ([\d.]+)", demo("dlrm", tmp_path)))) > 0.75


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("mbart_finetune", "translation:"),
        ("multilingual", "translation:"),
        ("roberta", "| loss"),
        pytest.param("wav2vec2_ctc", "heard:", marks=pytest.mark.family("wav2vec2")),
    ],
)
def test_the_other_demos_run(tmp_path, name, shows):
    flags = "--max-update 3 --num-batch-buckets 1 --validate-interval 1"
    output = demo(name, tmp_path, flags, env={})
    losses = re.findall(r"\| (?:valid|train) \| .*?\| loss (\S+)", output)
    assert shows in output and losses and all(0 < float(loss) < math.inf for loss in losses)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("transformer", "pairs"),
        ("mbart", "multilingual"),
        ("roberta", "monolingual"),
        ("wav2vec2", "speech"),
    ],
)
def test_the_full_size_updates_are_lowered_for_a_tpu(request, tmp_path, name, data):
    command = {"FAIRSEQ_TRAIN": f"python -m fairseq_tpu.planning.tracer {tmp_path} 8 tpu"}
    flags = "--min-sample-size 0 --num-batch-buckets 1" * (data == "speech")
    shell(RECIPES / f"{name}.sh", request.getfixturevalue(data), flags, env=command)
    job = json.loads((tmp_path / "job.json").read_text())
    update = jax.export.deserialize(bytearray(Path(job["graphs"][0]["file"]).read_bytes()))
    assert (update.platforms, update.nr_devices) == (("tpu",), 8) and job["weights"] > 8e7
    assert "mhlo.sharding" not in update.mlir_module()


TRAINER = """#!/usr/bin/env bash
trap 'echo "error: saved"; exit 75' TERM
echo "error: training"
while :; do sleep 0.05; done
"""


@pytest.mark.parametrize(("name", "data"), [("transformer", "data"), ("mbart_finetune", "--demo")])
def test_sigterm_reaches_the_trainer_and_its_status_comes_back(tmp_path, name, data):
    (trainer := tmp_path / "trainer").write_text(TRAINER)
    trainer.chmod(0o755)
    env = {"FAIRSEQ_TRAIN": str(trainer), "DEMO_DIR": str(tmp_path)}
    process = start(RECIPES / f"{name}.sh", data, env=env)
    next(line for line in process.stdout if line == "error: training\n")
    process.terminate()
    assert (process.communicate(timeout=60)[0], process.returncode) == ("error: saved\n", 75)


def test_usage_and_other_peoples_folders(tmp_path):
    assert "DATA [more fairseq flags]" in shell(RECIPES / "mbart.sh", fails=True).output
    (tmp_path / "dlrm").mkdir()
    assert (
        "is no demo's"
        in shell(RECIPES / "dlrm.sh", "--demo", env={"DEMO_DIR": str(tmp_path)}, fails=True).output
    )
