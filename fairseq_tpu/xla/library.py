"""Import torch_xla safely. Nothing here needs torch until it is called."""

import ctypes
import functools
import importlib
import logging
import os
import sys
import sysconfig
from typing import Any
from unittest import mock

from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import count_tpu_chips


def _preload_libpython() -> None:
    """torch_xla links against libpython, which may lie outside the loader's search path."""
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    folders = ["", sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
    for folder in folders:
        try:
            ctypes.CDLL(os.path.join(folder, name))
        except OSError:
            continue
        return
    raise UsageError(
        f"torch_xla needs {name}, which this Python lacks. Install it (on Debian and Ubuntu: apt "
        f"install libpython{sysconfig.get_python_version()}), or use a Python that uv installs."
    )


@functools.cache
def load_torch_xla() -> Any:
    if not count_tpu_chips():
        os.environ.setdefault("PJRT_DEVICE", "CPU")
    _preload_libpython()
    root = logging.getLogger()
    handlers = root.handlers[:]
    torch_xla = importlib.import_module("torch_xla")
    root.handlers[:] = handlers  # It calls basicConfig, which would disable fairseq's own call.
    for module in ("backends", "core.xla_model", "core.xla_builder", "debug.metrics", "runtime"):
        importlib.import_module(f"torch_xla.{module}")
    return torch_xla


@functools.cache
def load_tracer() -> Any:
    """torch_xla with one CPU device, which never opens the chips, and lowers as for a TPU."""
    # Importing it sets flags for a libtpu of its own time, and JAX's would read those.
    with mock.patch.dict(os.environ, PJRT_DEVICE="CPU", CPU_NUM_DEVICES="1"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        xla = load_torch_xla()
        xla.runtime.use_spmd()
        xla.runtime.global_runtime_device_count()  # This starts its client.
    # Under SPMD its lowerings go by this variable, which is kept from Python's `os.environ`.
    os.putenv("XLA_USE_SPMD", "1")
    os.putenv("PJRT_DEVICE", "TPU")
    return xla


def xla_model() -> Any:
    """What fairseq calls `xm`."""
    return load_torch_xla().core.xla_model
