"""Start JAX, once per process: on the chips, or else on virtual devices."""

import logging
import os
import warnings
from importlib.util import find_spec

import jax

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import count_tpu_chips
from fairseq_tpu.xla.compile_cache import CompileCache
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.hosts import Hosts, meet
from fairseq_tpu.xla.library import load_tracer

logger = logging.getLogger(__name__)

_started: list[tuple[Devices, Hosts]] = []


def wants_tpu(chips: int) -> bool:
    """Whether to run on the chips. Only an explicit PJRT_DEVICE=CPU passes them over."""
    if not chips or os.environ.get("PJRT_DEVICE") == "CPU":
        return False
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UsageError(
            f"this machine has {chips} TPU chips, but libtpu is not installed. Install the `tpu` "
            "extra: `make install EXTRAS=dev,tpu` in a checkout, or `uv pip install '.[tpu]'`."
        )
    return True


def configure(virtual_devices: int | None) -> None:
    """Without `virtual_devices`, for the chips."""
    jax.config.update("jax_platforms", "cpu" if virtual_devices else "tpu")
    jax.config.update("jax_num_cpu_devices", virtual_devices or 1)
    jax.config.update("jax_enable_x64", True)  # A trace's seeds and indices have 64 bits.
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jax").setLevel(logging.WARNING)
    # The loader's workers only read data, and never touch JAX.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
    load_tracer()


def describe(devices: Devices) -> str:
    hosts = f", on {devices.hosts} hosts"
    if jax.default_backend() == "tpu":
        return f"{devices.count} TPU devices{hosts} ({devices.generation})"
    virtual = f"XLA:CPU with {devices.count} virtual device{'s' * (devices.count > 1)}"
    return virtual + hosts * (devices.hosts > 1)


def _announce(devices: Devices, chips: int, on_tpu: bool) -> None:
    facts = {"facts": {"devices": (found := describe(devices))}}
    if on_tpu:
        logger.info("running on %s", found, extra=facts)
        return
    why = f"PJRT_DEVICE=CPU passes over {chips} TPU chips" if chips else "no TPU found"
    logger.warning("%s: running on %s. This checks a job; it is not fast.", why, found, extra=facts)


def start(options: PluginConfig, virtual_devices: int = 0) -> tuple[Devices, Hosts]:
    """Without chips, the hosts share so many virtual devices, or have one each."""
    if _started:
        return _started[0]
    chips, hosts = count_tpu_chips(), options.num_hosts or 1
    on_tpu = wants_tpu(chips)
    options.check_pod(on_tpu)
    if virtual_devices % hosts and not on_tpu:
        raise UsageError(
            f"--num-hosts {hosts} cannot share {virtual_devices} virtual devices; make "
            "--distributed-world-size a multiple of it"
        )
    configure(None if on_tpu else max(1, virtual_devices // hosts))
    pod = meet(options, on_tpu)
    devices = Devices(CompileCache.open(options.compile_cache), pod)
    if devices.hosts != pod.count:
        raise UsageError(
            f"these chips have {devices.hosts} hosts, which could not be found; give "
            "--coordinator, --num-hosts and --host-index"
        )
    # On chips, JAX numbers the hosts by where they lie, and not by how they have met.
    pod.renumber(devices.host)
    _started.append((devices, pod))
    _announce(devices, chips, on_tpu)
    if options.parity:  # By default a TPU rounds the inputs of an fp32 matmul to bf16.
        load_tracer()._XLAC._xla_set_mat_mul_precision("highest")
    return devices, pod


def start_for_inference(options: PluginConfig, world_size: int) -> Devices:
    """Every host of a pod reads all the input, and gets all the results."""
    devices, _ = start(options, world_size)
    if world_size and world_size != devices.count:
        logger.warning("--distributed-world-size has no effect: all %d devices work", devices.count)
    return devices
