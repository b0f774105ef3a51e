"""Read a tensor whose pieces lie on different devices."""

import math

import torch
from torch import Tensor

from fairseq_tpu.xla.devices import Devices, Split
from fairseq_tpu.xla.program import Policy

MOST_ELEMENTS = 2**26
"""Of a tensor that one device is given at a time: 256 MiB in fp32."""


class SplitDownloads:
    """On a pod, other hosts hold some pieces, so a graph has to gather them: one for each shape."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._split: Split = None
        self._gather = Policy().program("a download", self._trace, devices)

    def __call__(self, tensor: Tensor, split: Split) -> Tensor:
        devices = self._devices
        if split is None:
            return devices.download([tensor])[0]
        if devices.hosts == 1:
            return devices.download_split(tensor)
        self._split, variant, rows = split, (tensor.shape, split), len(tensor)
        at_once = max(1, MOST_ELEMENTS // math.prod(tensor.shape[1:]))
        if rows <= at_once or devices.partition(tensor.dim(), split)[0] is not None:
            return devices.download(self._gather([tensor], {}, variant=variant))[0]
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for start in range(0, rows, at_once):
            start = min(start, rows - at_once)
            (chosen,) = devices.upload([torch.arange(start, start + at_once, dtype=torch.int32)])
            slab = self._gather([tensor], {"rows": chosen}, variant=variant)
            (whole[start : start + at_once],) = devices.download(slab)
        return whole

    def _trace(self, tensors: list[Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
        devices, (tensor,) = self._devices, tensors
        own = devices.enter(tensor, self._split)
        if inputs:
            own = own.index_select(0, devices.enter(inputs["rows"]))
        return [devices.lay_out(devices.leave(own, self._split))]
