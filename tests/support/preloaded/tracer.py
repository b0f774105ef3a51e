"""The plugin's modules and torch_xla too. The plugin is still off, and no client has started."""

import inspect
import os
from unittest import mock

import jaxlib.mlir.dialects.mhlo  # noqa: F401

import support.preloaded.stock  # noqa: F401
from fairseq_tpu.family import families
from fairseq_tpu.training import launch  # noqa: F401
from fairseq_tpu.xla.library import load_torch_xla

families()
with mock.patch.dict(os.environ, PJRT_DEVICE="CPU", TF_CPP_MIN_LOG_LEVEL="2"):
    load_torch_xla()
inspect.stack()  # As Hydra does, for which `inspect` lists the files of all new modules.
