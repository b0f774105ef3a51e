"""Run a module in a process of its own, and learn as data what it has found or refused.

The child is `python -m fairseq_tpu.machine.children REPORT MODULE ARGS`. A log record adds to its
report with `extra={"facts": {...}}`.
"""

import argparse
import json
import logging
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from fairseq_tpu.errors import Refusal, UsageError

_SECONDS_BETWEEN_SIGNS = 30


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(
    module: str,
    words: Sequence[str],
    log: Path,
    doing: str,
    environment: Mapping[str, str] | None = None,
    launcher: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns the child's facts, and its warnings under `notices`. Its output goes to `log`."""
    began, report = time.monotonic(), log.with_suffix(".report.json").absolute()
    report.unlink(missing_ok=True)
    _say(f"{doing} ...")
    command = [*launcher, sys.executable, "-m", __name__, str(report), module, *words]
    with log.open("w") as output:
        env = {**os.environ, **(environment or {})}
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        while process.returncode is None:
            try:
                process.wait(_SECONDS_BETWEEN_SIGNS)
            except subprocess.TimeoutExpired:
                _say(f"  still at it after {time.monotonic() - began:.0f} s")
    finally:
        process.kill()
    facts = json.loads(report.read_text()) if report.exists() else {}
    if process.returncode:
        lines = log.read_text(errors="replace").splitlines()
        raise UsageError(facts.get("error") or "\n".join([f"{doing} failed:", *lines[-25:]]))
    return facts


class _Reporter(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[str, Any] = {"notices": []}

    def emit(self, record: logging.LogRecord) -> None:
        self.facts.update(getattr(record, "facts", {}))
        if record.levelno == logging.WARNING:
            self.facts["notices"].append(record.getMessage())


def _main(report: Path, module: str) -> None:
    reporter, stock_error = _Reporter(), argparse.ArgumentParser.error

    def error(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        reporter.facts["error"] = message
        stock_error(parser, message)

    # Not on the root, where any handler would keep fairseq from adding its own.
    for name in ("fairseq", "fairseq_cli", "fairseq_tpu"):
        logging.getLogger(name).addHandler(reporter)
    try:
        with mock.patch.object(argparse.ArgumentParser, "error", error):
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except Refusal as refusal:
        reporter.facts["error"] = refusal.reason
        raise
    finally:
        report.write_text(json.dumps(reporter.facts))


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)), sys.argv.pop(1))
