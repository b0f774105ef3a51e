"""Start the tracer and the TPU compiler, show that they are at work, and read their results."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fairseq_tpu.chips import Topology, count_tpu_chips
from fairseq_tpu.errors import UsageError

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
    # As torch_xla sets them on a TPU VM.
    "LIBTPU_INIT_ARGS": "--xla_latency_hiding_scheduler_rerun=1 "
    "--xla_tpu_prefer_async_allgather_to_allreduce=true --xla_tpu_enable_flash_attention=false",
}
_SECONDS_BETWEEN_SIGNS = 30


def check_compiler() -> None:
    if count_tpu_chips():
        raise UsageError(
            "this machine has TPU chips: start the job itself, which compiles every shape before "
            "update 1. `plan --shapes-only` works here too."
        )
    if sys.version_info < (3, 11) or not (find_spec("jax") and find_spec("libtpu")):
        raise UsageError(
            "the TPU compiler needs Python 3.11 or later and the `plan` extra "
            "(`make install EXTRAS=dev,plan` or `uv pip install '.[plan]'` in a checkout); "
            "--shapes-only needs neither"
        )


@functools.cache
def _without_network() -> list[str]:
    """A second lock on the door, where the system lets us have a network namespace."""
    for command in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return []


def _run(command: Sequence[str], environment: dict[str, str], doing: str, log: Path) -> None:
    began = time.monotonic()
    print(f"{doing} ...", file=sys.stderr, flush=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env={**os.environ, **environment}, stdout=output, stderr=output
        )
    try:
        while process.returncode is None:
            try:
                process.wait(_SECONDS_BETWEEN_SIGNS)
            except subprocess.TimeoutExpired:
                print(
                    f"  still at it after {time.monotonic() - began:.0f} s",
                    file=sys.stderr,
                    flush=True,
                )
    finally:
        process.kill()
    if process.returncode:
        lines = log.read_text(errors="replace").splitlines()
        errors = [
            line.partition("error: ")[2]
            for line in lines
            if line.startswith(("error: ", "fairseq-train: error: "))
        ]
        raise UsageError(errors[-1] if errors else f"{doing} failed:\n" + "\n".join(lines[-25:]))


def trace(
    words: Sequence[str], topology: Topology, folder: Path, shapes_only: bool
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    mode = "shapes" if shapes_only else "graphs"
    command = [
        sys.executable,
        "-m",
        "fairseq_tpu.planning.tracer",
        str(folder),
        str(topology.devices),
        mode,
    ]
    log = folder / "trace.log"
    _run([*command, *words], {}, "reading the data" if shapes_only else "tracing the update", log)
    job = json.loads((folder / "job.json").read_text())
    lines = log.read_text(errors="replace").splitlines()
    return {
        **job,
        "notices": [line.split(" | ", 3)[-1] for line in lines if " | WARNING | " in line],
    }


def compile_graph(graph: dict[str, Any], topology: Topology) -> dict[str, Any]:
    path = Path(graph["file"])
    command = [sys.executable, "-m", "fairseq_tpu.planning.tpu_compiler", topology.name, str(path)]
    doing = f"compiling {graph['name']} for {topology.name}, which can take minutes"
    _run(
        [*_without_network(), *command, json.dumps(graph["donated"])],
        _COMPILER_ENVIRONMENT,
        doing,
        path.with_suffix(".log"),
    )
    return json.loads(path.with_suffix(".json").read_text())
