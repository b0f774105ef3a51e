"""Run a job on XLA and with stock modules, each in a process of its own."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq_tpu.children import run


def _without(
    words: Sequence[str], switches: Sequence[str], with_value: Sequence[str] = ()
) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] not in (*switches, *with_value) and before not in with_value
    ]


def comparable(words: Sequence[str], folder: Path, updates: int) -> list[str]:
    """The user's job without fp16 and dropout, touching none of its files."""
    outputs = (
        "--tensorboard-logdir",
        "--log-file",
        "--wandb-project",
        "--aim-repo",
        "--profile-dir",
    )
    words = _without(
        words,
        ("--tpu", "--cpu", "--fp16", "--memory-efficient-fp16", "--amp", "--profile"),
        outputs,
    )
    words += ["--user-dir", "fairseq_tpu", "--max-update", str(updates)]
    logging = ["--rawloss-interval", "1", "--log-format", "simple"]
    return [*words, *logging, "--parity", "--no-save", "--save-dir", str(folder / "checkpoints")]


def run_both(words: Sequence[str], folder: Path) -> tuple[tuple[Path, Path], str]:
    """Returns the logs of the reference and of the XLA side, and what the latter ran on."""
    logs = folder / "reference.log", folder / "xla.log"
    facts = run("fairseq_cli.train", [*words, "--tpu"], logs[1], "training on XLA")
    on_devices = (
        "--distributed-world-size",
        "--ddp-backend",
        "--zero-sharding",
        "--emulate-replicas",
    )
    plain = _without(words, ("--bf16", "--memory-efficient-bf16", "--cpu-offload"), on_devices)
    plain = ["adam" if word == "cpu_adam" else word for word in plain]
    plain += ["--distributed-world-size", "1", "--emulate-replicas", str(facts["replicas"])]
    run("fairseq_cli.train", plain, logs[0], "training with fairseq's own modules")
    return logs, facts["devices"]


def locate(words: Sequence[str], folder: Path, tolerance: float) -> dict[str, Any] | None:
    result = folder / "module.json"
    words = [str(result), str(tolerance), *words, "--tpu"]
    run("fairseq_tpu.parity.locator", words, folder / "locator.log", "comparing the modules")
    return json.loads(result.read_text())
