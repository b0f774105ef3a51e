"""Read an array whose pieces lie on different devices."""

import math

import torch
from torch import Tensor

from fairseq_tpu.xla.devices import Array, Devices, torch_dtype
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.splits import Split
from fairseq_tpu.xla.tracing import enter, lay_out, leave

MOST_ELEMENTS = 2**26
"""Of an array that one device is given at a time: 256 MiB in fp32."""


class SplitDownloads:
    """On a pod, other hosts hold some pieces, so a graph has to gather them: one for each shape."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._split: Split = None
        self._gather = Policy().program("a download", self._trace, devices)

    def __call__(self, array: Array) -> Tensor:
        download, rows = self._devices.download, array.shape[0] if array.shape else 1
        if array.is_fully_addressable or array.is_fully_replicated:
            return download(array)
        self._split = spec = array.sharding.spec
        at_once = max(1, MOST_ELEMENTS // math.prod(array.shape[1:]))
        if rows <= at_once or spec[0] is not None:
            return download(self._gather({"array": array})["whole"])
        whole = torch.empty(array.shape, dtype=torch_dtype(array.dtype))
        for start in range(0, rows, at_once):
            start = min(start, rows - at_once)
            chosen = torch.arange(start, start + at_once, dtype=torch.int32)
            slab = self._gather({"array": array, "rows": chosen})["whole"]
            whole[start : start + at_once] = download(slab)
        return whole

    def _trace(self, array: Tensor, rows: Tensor | None = None) -> Named:
        if rows is not None:
            array = leave(enter(array, self._split).index_select(0, enter(rows)), self._split)
        return {"whole": lay_out(array)}
