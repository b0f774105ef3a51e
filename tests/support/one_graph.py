"""Run a function of tensors as one graph. It starts JAX, so use it in a process of its own."""

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.xla import runtime
from fairseq_tpu.xla.program import Policy


def on_a_device(function, *tensors):
    devices, _ = runtime.start(PluginConfig())
    program = Policy().program("a test", lambda tensors: {"found": function(*tensors)}, devices)
    return devices.download(program({"tensors": tensors})["found"])
