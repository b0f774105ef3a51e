import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import TEST_PLUGIN, shell, words
from support.jobs import LM, ONE_SHAPE, TRANSLATION, WAV2VEC

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import parse_topology, peak_flops
from fairseq_tpu.planning import processes, report


@pytest.fixture
def plan(capsys):
    def run(*parts, status=0):
        if "--shapes-only" not in words(*parts):
            try:
                processes.check_compiler()
            except UsageError as error:
                pytest.skip(str(error))
        capsys.readouterr()
        returned, printed = main(words("plan", *parts)), capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status == 2 else printed.out

    return run


def test_without_the_compiler_plan_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(processes, "find_spec", lambda name: None)
    monkeypatch.setattr(processes, "count_tpu_chips", lambda: 0)
    assert main(words("plan --topology v5e-8 data")) == 2
    assert "make install EXTRAS=dev,plan" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "devices", "grid"),
    [
        ("v3-8", 8, "v3:2x2"),
        ("v3-512", 512, "v3:16x16"),
        ("v4-8", 4, "v4:2x2x1"),
        ("v5litepod-8", 8, "v5e:2x4"),
        ("v5p-512", 256, "v5p:4x8x8"),
        ("v6e-256", 256, "v6e:16x16"),
    ],
)
def test_clouds_names(name, devices, grid):
    topology = parse_topology(name)
    assert (topology.devices, topology.compiler_name) == (devices, grid)


def test_unknown_chips_are_not_guessed():
    assert peak_flops("v9") is None
    with pytest.raises(UsageError, match="v5e-4, v5e-8"):
        parse_topology("v5e-7")
    with pytest.raises(UsageError, match="v3, v4, v5e, v5p, v6e"):
        parse_topology("a100")


@given(st.integers(0, 120), st.floats(0.002, 1), st.floats(1, 1.3), st.integers(1, 10**5))
def test_the_search_ends_near_the_largest_batch_that_fits(fixed, slope, power, start):
    def memory(tokens):
        return fixed + slope * 64 * (tokens / 64) ** power

    largest = max((n for n in range(64, 60_000, 64) if memory(n) <= 100), default=None)
    found = report.search(lambda tokens: (memory(tokens), fixed), start, 64, 100)
    assert found == largest or 0.9 * largest <= found <= largest


@pytest.mark.slow
def test_largest_only_takes_the_shape_with_the_most_attention_too(plan, pairs):
    job = (pairs, TRANSLATION, "--input-shapes 16x12 4x44 2x48")
    compiled = json.loads(plan("--topology v5e-8 --largest-only --json", *job))
    assert [graph["name"] for graph in compiled["graphs"]] == ["16x12", "4x44"]
    assert "only the largest shapes were compiled" in compiled["notices"][-1]


@pytest.mark.slow
def test_shapes_only(plan, pairs):
    job = json.loads(
        plan(
            "--topology v5e-16 --shapes-only --json", pairs, TRANSLATION, "--max-tokens 256 --pack"
        )
    )
    assert job["replicas"] == 16
    assert [shape["rows"] for shape in job["shapes"]] == [2]
    assert "fits" not in job


@pytest.mark.slow
def test_the_tpu_compiler_takes_an_8_chip_update(plan, pairs, tmp_path):
    job = (
        pairs,
        TRANSLATION,
        "--bf16 --dropout 0.1 --input-shapes 7x40 --save-dir",
        tmp_path / "model",
    )
    compiled = json.loads(plan("--topology v5e-8 --json --keep", tmp_path, *job))
    gradient, optimizer = compiled["graphs"]
    assert compiled["fits"]
    assert (gradient["collectives"], set(optimizer["collectives"])) == ({}, {"all-reduce"})
    assert gradient["model_flops"] < gradient["flops"] < 2 * gradient["model_flops"]
    assert gradient["new_output_bytes"] < gradient["argument_bytes"] / 10, (
        "outputs overwrite their inputs"
    )
    shapes = set(re.findall(r"\[([\d,]+)\]", (tmp_path / "0.txt").read_text()))
    assert "7,40" in " ".join(shapes)
    assert not [shape for shape in shapes if re.search(r"\b(56|2240|8,7,40|8,40,7)\b", shape)]
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_an_oversized_job_gets_figures_and_advice(plan, monolingual):
    wide = (
        "--decoder-embed-dim 8192 --decoder-ffn-embed-dim 262144 --sample-break-mode none "
        "--max-tokens 32"
    )
    printed = plan("--topology v5e-8", monolingual, LM, wide, status=1)
    assert float(re.search(r"DOES NOT FIT: ([\d.]+) of 15.75 GiB", printed)[1]) > 16
    assert "--ddp-backend fully_sharded" in printed


@pytest.mark.slow
def test_a_host_read_is_reported_with_its_line(plan, pairs, monkeypatch):
    monkeypatch.setenv("HABIT", "reads")
    printed = plan(
        "--topology v5e-8", pairs, TRANSLATION, ONE_SHAPE, TEST_PLUGIN, "--arch habitual", status=2
    )
    assert re.search(r"user_plugin/__init__\.py:\d+ .* reads a tensor's value", printed)


@pytest.mark.slow
def test_wav2vec_traces_without_weights(speech, tmp_path):
    job = words(speech, WAV2VEC, "--batch-size 2 --num-batch-buckets 1 --user-dir fairseq_tpu")
    traced = processes.trace(job, parse_topology("v5e-8"), tmp_path, shapes_only=False)
    assert len(traced["graphs"]) == 1


COMPILES_AN_EXPORT = """
import json, jax, torch
from fairseq_tpu.planning.tpu_compiler import figures_of
from fairseq_tpu.xla.exports import ExportingDevices, compile_exported
from fairseq_tpu.xla.program import Policy
from fairseq_tpu.xla.tracing import enter, leave

def step(total, rows):
    return {"total": total + leave(enter(rows, 0).T @ enter(rows, 0)).view(4, 64, 64).sum(dim=0)}

devices = ExportingDevices(4, platform="cpu")
total, rows = devices.upload([torch.zeros(64, 64), torch.zeros(32, 64)], [None, 0])
Policy().program("a step", step, devices)({"rows": rows}, {"total": total})
(exported,) = devices.exported
compiled = compile_exported(exported.content, jax.devices(), **exported.options)
print(json.dumps(figures_of(compiled, compiled.as_text())))
"""


@pytest.mark.slow
def test_an_export_is_compiled_with_its_shards_and_donations(tmp_path):
    """By XLA:CPU, so that all of plan's path but libtpu itself runs without it."""
    (tmp_path / "export.py").write_text(COMPILES_AN_EXPORT)
    figures = json.loads(shell(sys.executable, tmp_path / "export.py").output.splitlines()[-1])
    assert figures["collectives"] == {"all-reduce": 1} and figures["new_output_bytes"] < 64
    assert figures["argument_bytes"] == pytest.approx(4 * (64 * 64 + 8 * 64), abs=16)
    assert figures["flops"] == pytest.approx(2 * 8 * 64 * 64, rel=0.2)
