"""Embedding tables that are sharded over a group of devices, and updated only where they were read.

The tables lie one under the other in a single tensor, of which each device of a group holds some
columns. So tables of any sizes load the devices evenly, and only pooled vectors are exchanged.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.batching.shapes import round_up
from fairseq_tpu.modules.bags import BAG_INPUTS, bag_mask, pool
from fairseq_tpu.training.groups import Turn
from fairseq_tpu.xla.devices import ACROSS_GROUPS, WITHIN_GROUP, Devices
from fairseq_tpu.xla.downloads import SplitDownloads

_COLUMNS = (None, WITHIN_GROUP)


class Tables:
    def __init__(self, weights: Sequence[Tensor], devices: Devices) -> None:
        self._weights, self._devices = weights, devices
        self._downloads = SplitDownloads(devices)
        self.tensors: list[Tensor] = []
        """The joined table on the devices, if the model has any."""
        if weights:
            self._width = weights[0].size(1)
            self._spare = round_up(self._width, devices.group_size) - self._width
            self._starts = np.cumsum([0, *map(len, weights)]).tolist()
            joined = torch.cat([weight.detach() for weight in weights])
            joined = F.pad(joined, (0, self._spare)) if self._spare else joined
            self.tensors = devices.upload([joined], [_COLUMNS])

    def _bags(self, inputs: Turn, split: tuple[str | None]) -> tuple[Tensor, Tensor]:
        devices = self._devices
        indices, sizes = (
            devices.enter(devices.lay_out(inputs[name], split), split) for name in BAG_INPUTS
        )
        rows = [own + start for own, start in zip(indices.unbind(-2), self._starts, strict=False)]
        return torch.stack(rows, dim=-2), sizes

    def look_up(self, tensors: Sequence[Tensor], inputs: Turn) -> dict[str, Tensor]:
        """In a trace: the pooled vectors of one replica's bags."""
        if not tensors:
            return {}
        devices = self._devices
        columns = pool(devices.enter(tensors[0], _COLUMNS), *self._bags(inputs, (ACROSS_GROUPS,)))
        pooled = devices.lay_out(
            devices.leave(columns, (ACROSS_GROUPS, None, None, WITHIN_GROUP)), 0
        )
        return {"pooled": devices.enter(pooled, 0)[0, ..., : self._width].detach()}

    def trace_update(self, tensors: list[Tensor], inputs: Turn) -> list[Tensor]:
        """Each group makes every replica's update to its own copy, in the same order."""
        devices, by_columns = self._devices, (None, None, None, WITHIN_GROUP)
        rows, sizes = self._bags(inputs, (None,))
        grads = F.pad(inputs["gradient"], (0, self._spare))
        grads = devices.enter(devices.lay_out(grads, by_columns), by_columns)
        rate = devices.enter(inputs["rate"])
        changes = torch.where(
            bag_mask(rows, sizes)[..., None] & (rate != 0), grads[..., None, :] * -rate, 0.0
        )
        table = devices.enter(tensors[0], _COLUMNS).index_add(
            0, rows.flatten(), changes.flatten(end_dim=-2)
        )
        return [devices.leave(table, _COLUMNS)]

    def copy_to_host(self) -> None:
        for tensor in self.tensors:
            joined = self._downloads(tensor, _COLUMNS)
            for weight, rows in zip(
                self._weights, joined.split([len(w) for w in self._weights]), strict=True
            ):
                weight.data = rows[:, : self._width].contiguous()
