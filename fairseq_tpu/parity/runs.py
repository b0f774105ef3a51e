"""Run a job on XLA and with stock modules, each in a process of its own."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq_tpu.machine.children import run

FP16 = ("--fp16", "--memory-efficient-fp16", "--amp")
HALVES = (*FP16, "--bf16", "--memory-efficient-bf16")
"""Each means bf16 on XLA."""
_OUTPUTS = ("--tensorboard-logdir", "--log-file", "--wandb-project", "--aim-repo", "--profile-dir")


def _without(
    words: Sequence[str], switches: Sequence[str], with_value: Sequence[str] = ()
) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] not in (*switches, *with_value) and before not in with_value
    ]


def comparable(words: Sequence[str], folder: Path, updates: int) -> list[str]:
    """The user's job without dropout, touching none of its files."""
    words = _without(words, ("--tpu", "--cpu", "--profile"), _OUTPUTS)
    words += ["--user-dir", "fairseq_tpu", "--max-update", str(updates)]
    logging = ["--rawloss-interval", "1", "--log-format", "simple"]
    return [*words, *logging, "--parity", "--no-save", "--save-dir", str(folder / "checkpoints")]


def run_both(words: Sequence[str], folder: Path) -> tuple[tuple[Path, Path], dict[str, Any]]:
    """Returns the logs of the reference and of the XLA side, and the latter's facts."""
    logs = folder / "reference.log", folder / "xla.log"
    facts = run("fairseq_cli.train", [*words, "--tpu"], logs[1], "training on XLA")
    on_devices = (
        "--distributed-world-size",
        "--ddp-backend",
        "--zero-sharding",
        "--emulate-replicas",
        "--coordinator",
        "--num-hosts",
        "--host-index",
    )
    plain = _without(words, (*HALVES, "--cpu-offload"), on_devices)
    plain = ["adam" if word == "cpu_adam" else word for word in plain]
    plain += ["--distributed-world-size", "1", "--emulate-replicas", str(facts["replicas"])]
    run("fairseq_cli.train", plain, logs[0], "training with fairseq's own modules")
    return logs, facts


def untested(words: Sequence[str], facts: dict[str, Any]) -> list[str]:
    """What the job has, and the two runs lacked."""
    scaling = "fp16 and its loss scaling: a TPU has bf16 in its place, which ran against fp32"
    return [*facts.get("untested", ()), *[scaling] * any(flag in words for flag in FP16)]


def locate(words: Sequence[str], folder: Path, tolerance: float) -> dict[str, Any] | None:
    result = folder / "module.json"
    words = [str(result), str(tolerance), *words, "--tpu"]
    run("fairseq_tpu.parity.locator", words, folder / "locator.log", "comparing the modules")
    return json.loads(result.read_text())
