"""A few of fairseq's documented commands, through the script that prints the docs' table."""

import sys
from pathlib import Path

import pytest
from support.commands import shell

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_they_do_what_the_docs_say():
    names = ["iwslt", "lstm", "normformer"]
    output = shell(sys.executable, ROOT / "benchmarks/commands.py", names, "--devices 2").output
    results = [line.split(" | ")[:2] for line in output.splitlines() if line.startswith("| `")]
    assert [result for _, result in results] == ["trains", "refused", "trains"]
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert all(" | ".join(result) in page for result in results)
