"""Run a job on XLA and with stock modules, each in a process of its own."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError


def _has(words: Sequence[str], *flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in words)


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
    if not _has(words, "--user-dir"):
        words += ["--user-dir", "fairseq_tpu"]
    words += ["--max-update", str(updates)]
    logging = ["--rawloss-interval", "1", "--log-format", "simple"]
    return [*words, *logging, "--parity", "--no-save", "--save-dir", str(folder / "checkpoints")]


def run(module: str, words: Sequence[str], log: Path, doing: str) -> str:
    print(f"{doing} ...", file=sys.stderr, flush=True)
    with log.open("w") as output:
        status = subprocess.run(
            [sys.executable, "-m", module, *words], stdout=output, stderr=output
        ).returncode
    text = log.read_text(errors="replace")
    if status:
        errors = re.findall(r"^(?:\S+: )?error: (.*)", text, re.M)
        raise UsageError(
            errors[-1] if errors else f"{doing} failed:\n" + "\n".join(text.splitlines()[-25:])
        )
    return text


def run_both(words: Sequence[str], folder: Path) -> tuple[Path, Path]:
    """Returns the logs of the reference and of the XLA side."""
    logs = folder / "reference.log", folder / "xla.log"
    text = run("fairseq_cli.train", [*words, "--tpu"], logs[1], "training on XLA")
    replicas = re.findall(r"shapes for each of ([0-9]+) replicas", text)[0]
    on_devices = (
        "--distributed-world-size",
        "--ddp-backend",
        "--zero-sharding",
        "--emulate-replicas",
    )
    plain = _without(words, ("--bf16", "--memory-efficient-bf16"), on_devices)
    plain += ["--distributed-world-size", "1", "--emulate-replicas", replicas]
    run("fairseq_cli.train", plain, logs[0], "training with fairseq's own modules")
    return logs


def locate(words: Sequence[str], folder: Path, tolerance: float) -> dict[str, Any] | None:
    result = folder / "module.json"
    words = [str(result), str(tolerance), *words, "--tpu"]
    run("fairseq_tpu.parity.locator", words, folder / "locator.log", "comparing the modules")
    return json.loads(result.read_text())
