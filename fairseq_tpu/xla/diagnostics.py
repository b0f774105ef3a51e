"""What the runtime has done, and where in the user's code something went wrong."""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Iterator

import jax
import torch

import fairseq_tpu
from fairseq_tpu.xla.library import load_tracer

start_profile, stop_profile = jax.profiler.start_trace, jax.profiler.stop_trace
"""Only this package imports JAX."""


class Metrics:
    """How often the host has done each thing, and for how many seconds."""

    NAMES = (
        "GraphTime",
        "CompileTime",
        "ExecuteTime",
        "TransferToDeviceTime",
        "TransferFromDeviceTime",
    )
    """A graph is lowered, and then compiled or read from the cache. To execute is to start one,
    and a transfer from the devices waits for them."""

    def __init__(self) -> None:
        self.counts, self.seconds = dict.fromkeys(self.NAMES, 0), dict.fromkeys(self.NAMES, 0.0)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.counts[name] += 1
        self.seconds[name] += time.perf_counter() - began


METRICS = Metrics()


def compiles() -> tuple[int, float]:
    """How many graphs this process has, and the seconds in which it compiled some of them."""
    return METRICS.counts["GraphTime"], METRICS.seconds["CompileTime"]


def cached_graphs() -> int:
    return METRICS.counts["GraphTime"] - METRICS.counts["CompileTime"]


def host_operations() -> dict[str, int]:
    """How often each operation has run on the host, reads of a single value among them."""
    metrics = load_tracer().debug.metrics
    names = (name for name in metrics.counter_names() if name.startswith("aten::"))
    return {name: metrics.counter_value(name) for name in names}


def metrics_report() -> str:
    lines = [
        f"Metric: {name}\n  TotalSamples: {count}\n  Accumulator: {METRICS.seconds[name]:.3f}s"
        for name, count in METRICS.counts.items()
    ]
    lines += [f"Counter: {name}\n  Value: {count}" for name, count in host_operations().items()]
    return "\n".join(lines)


def blamed_frame(error: BaseException) -> traceback.FrameSummary:
    """The innermost line outside torch and this package that led to `error`."""
    libraries = tuple(
        os.path.dirname(m.__file__ or "") + os.sep for m in (torch, load_tracer(), fairseq_tpu)
    )
    frames = traceback.extract_tb(error.__traceback__)
    return next((f for f in reversed(frames) if not f.filename.startswith(libraries)), frames[-1])


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """torch_xla prints an analysis of each forbidden read, which our error says better."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, contextlib.ExitStack() as restore:
        for number in (1, 2):
            restore.callback(os.close, copy := os.dup(number))
            restore.callback(os.dup2, copy, number)
            os.dup2(nowhere.fileno(), number)
        yield
