"""Start the tracer and the TPU compiler, show that they are at work, and read their results."""

import functools
import json
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine import children
from fairseq_tpu.machine.chips import Topology, count_tpu_chips

_COMPILER_ENVIRONMENT = {
    # With these four, libtpu has no question for a cloud metadata server.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v3-8",  # Whatever the target: other values abort the cost analysis.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
}


def check_compiler() -> None:
    if count_tpu_chips():
        raise UsageError(
            "this machine has TPU chips: start the job itself, which compiles every shape before "
            "update 1. `plan --shapes-only` works here too."
        )
    if not find_spec("libtpu"):
        raise UsageError(
            "the TPU compiler needs the `plan` extra "
            "(`make install EXTRAS=dev,plan` or `uv pip install '.[plan]'` in a checkout); "
            "--shapes-only does without"
        )


@functools.cache
def _without_network() -> list[str]:
    """A second lock on the door, where the system lets us have a network namespace."""
    for command in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return []


def trace(
    words: Sequence[str], topology: Topology, folder: Path, shapes_only: bool
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    facts = children.run(
        "fairseq_tpu.planning.tracer",
        [str(folder), str(topology.devices), "shapes" if shapes_only else "tpu", *words],
        folder / "trace.log",
        "reading the data" if shapes_only else "tracing the update",
    )
    return {**json.loads((folder / "job.json").read_text()), "notices": facts["notices"]}


def compile_graph(graph: dict[str, Any], topology: Topology) -> dict[str, Any]:
    path = Path(graph["file"])
    children.run(
        "fairseq_tpu.planning.tpu_compiler",
        [topology.name, str(path), json.dumps(graph["options"])],
        path.with_suffix(".log"),
        f"compiling {graph['name']} for {topology.name}, which can take minutes",
        _COMPILER_ENVIRONMENT,
        _without_network(),
    )
    return json.loads(path.with_suffix(".json").read_text())
