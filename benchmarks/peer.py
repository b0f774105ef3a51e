"""Our update against the plain JAX one of jax_transformer.py.

Both go through one compiler, JAX's XLA:CPU. Ours is traced as `fairseq-tpu plan` traces it.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax_transformer import Size, build
from runs import ADAM, transformer

from fairseq_tpu.xla.exports import compile_exported

SMALL = Size()
MBART_BASE = Size(layers=6, width=768, heads=12, words=32000, rows=16, length=512, bf16=True)
JOBS = {"fp32": SMALL, "bf16": replace(SMALL, bf16=True), "mbart_base": MBART_BASE}
ROUNDS = 12


@dataclass
class Compiled:
    flops: float
    bytes_accessed: float
    temporary_bytes: int
    compile_seconds: float
    run: Callable[[], None] | None = None


def cpu_seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def weighed(cost: Any, memory: Any, seconds: float) -> Compiled:
    return Compiled(cost["flops"], cost["bytes accessed"], memory.temp_size_in_bytes, seconds)


def peer(size: Size) -> Compiled:
    update, state, batch = build(size)
    executable, seconds = cpu_seconds(update.lower(state, batch).compile)

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(executable(state, batch))

    return replace(
        weighed(executable.cost_analysis(), executable.memory_analysis(), seconds), run=run
    )


def exported(size: Size) -> tuple[bytes, dict[str, int]]:
    """The update's graph, and its options."""
    flags = (
        f"--task dummy_mt --dict-size {size.words - 4} --src-len {size.length - 1} "
        f"--tgt-len {size.length - 1} --dataset-size {4 * size.rows} --batch-size {size.rows} "
        f"--input-shapes {size.rows}x{size.length} --arch transformer --share-all-embeddings "
        f"{transformer(size.layers, size.width)} --encoder-attention-heads {size.heads} "
        f"--decoder-attention-heads {size.heads} --dropout 0.1 --attention-dropout 0.1 "
        f"--criterion label_smoothed_cross_entropy --label-smoothing 0.1 {ADAM} --clip-norm 1 "
        f"--disable-validation --user-dir fairseq_tpu {'--bf16' * size.bf16}"
    )
    with tempfile.TemporaryDirectory() as folder:
        tracer = [sys.executable, "-m", "fairseq_tpu.planning.tracer", folder, "1", "cpu"]
        run = subprocess.run([*tracer, *shlex.split(flags)], capture_output=True)
        if run.returncode:
            sys.exit(f"tracing failed:\n{run.stderr.decode()[-3000:]}")
        (graph,) = json.loads(Path(folder, "job.json").read_text())["graphs"]
        return Path(graph["file"]).read_bytes(), graph["options"]


def ours(size: Size) -> Compiled:
    content, options = exported(size)
    executable, seconds = cpu_seconds(lambda: compile_exported(content, jax.devices(), **options))
    inputs: list[Any] = []

    @jax.enable_x64(True)
    def run() -> None:
        """On made-up values, so only its time means something."""
        if not inputs:
            inputs.extend(map(made_up, executable.in_avals[0]))
        donated = options["donated"]
        inputs[:donated] = jax.block_until_ready(executable(*inputs))[:donated]

    figures = executable.cost_analysis(), executable.memory_analysis()
    return replace(weighed(*figures, seconds), run=run)


def made_up(kind: Any) -> Any:
    values = np.random.default_rng(0).uniform(2, 3, kind.shape)
    return jax.numpy.array(values if kind.dtype.kind in "iub" else values / 100, kind.dtype)


def step_seconds(*sides: Any) -> list[float]:
    """In turns, so that all meet the same neighbours on a shared machine."""
    rounds = [[cpu_seconds(side.run)[1] for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--no-depth", action="store_true", help="leave out 6+6 against 1+1 layers")
    args = parser.parse_args()
    print("| Ours over the peer's | FLOPs | Bytes accessed | Temporary memory | CPU time |")
    print("|---" * 5 + "|")
    for name in args.jobs:
        size = JOBS[name]
        mine, its = ours(size), peer(size)
        cells = [
            f"{getattr(mine, figure) / getattr(its, figure):.2f}"
            for figure in ("flops", "bytes_accessed", "temporary_bytes")
        ]
        timed = "" if size is MBART_BASE else f"{np.divide(*step_seconds(mine, its)):.2f}"
        print(f"| {name} | {' | '.join(cells)} | {timed} |", flush=True)
    if not args.no_depth:
        deep, flat = (ours(replace(SMALL, layers=layers)).compile_seconds for layers in (6, 1))
        print(f"\n6+6 layers compile in {deep:.0f} CPU s, {deep / flat:.1f} times as long as 1+1")


if __name__ == "__main__":
    main()
