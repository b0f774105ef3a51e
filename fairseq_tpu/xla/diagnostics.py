"""What torch_xla has counted, and where in the user's code something went wrong."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import torch

import fairseq_tpu
from fairseq_tpu.xla.library import load_torch_xla


def compiles() -> tuple[int, float]:
    """How many graphs this process has compiled, and the seconds that took."""
    data = load_torch_xla().debug.metrics.metric_data("CompileTime")
    return (data[0], data[1] / 1e9) if data else (0, 0.0)


def host_operations() -> dict[str, int]:
    """How often each operation has run on the host, reads of a single value among them."""
    metrics = load_torch_xla().debug.metrics
    names = (name for name in metrics.counter_names() if name.startswith("aten::"))
    return {name: metrics.counter_value(name) for name in names}


def metrics_report() -> str:
    return load_torch_xla().debug.metrics.metrics_report()


def blamed_line(error: BaseException) -> str:
    """The innermost line outside torch and this package that led to `error`."""
    libraries = tuple(
        os.path.dirname(m.__file__ or "") + os.sep for m in (torch, load_torch_xla(), fairseq_tpu)
    )
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(libraries)), frames[-1])
    return f"{frame.filename}:{frame.lineno} (`{frame.line}`)"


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


def start_profile(folder: str) -> None:
    load_torch_xla().debug.profiler.start_trace(folder)


def stop_profile() -> None:
    load_torch_xla().debug.profiler.stop_trace()
