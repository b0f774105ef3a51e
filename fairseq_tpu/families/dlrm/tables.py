"""Embedding tables that are sharded over a group of devices, and updated only where they were read.

The tables lie one under the other in a single tensor, of which each device of a group holds some
columns. So tables of any sizes load the devices evenly, and only pooled vectors are exchanged.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.data.batching.shapes import round_up
from fairseq_tpu.data.feeding.groups import MicroBatch
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.bags import BAG_INPUTS, Bags, pool
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.separate_weights import SeparateWeights
from fairseq_tpu.modules.static_model import StaticModel, override
from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.downloads import SplitDownloads
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.splits import ACROSS_GROUPS, WITHIN_GROUP
from fairseq_tpu.xla.tracing import enter, lay_out, leave

logger = logging.getLogger(__name__)

_COLUMNS = (None, WITHIN_GROUP)


class Tables(SeparateWeights):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._weights, self._width = weights, weights[0].size(1)
        self._starts = np.cumsum([0, *map(len, weights)]).tolist()

    def move_to(self, devices: Devices, group_size: int, policy: Policy) -> None:
        if devices.count % group_size:
            raise UsageError(
                f"--tpu-model-parallel-group-len {group_size} must divide the "
                f"{devices.count} devices"
            )
        logger.info("only the rows that were looked up are updated; gnorm leaves the tables out")
        devices.form_groups(group_size)
        self._downloads = SplitDownloads(devices)
        self._scatter = policy.program("the tables", self._trace_update, devices)
        self._spare = round_up(self._width, group_size) - self._width
        joined = torch.cat([weight.detach() for weight in self._weights])
        joined = F.pad(joined, (0, self._spare)) if self._spare else joined
        self.tensors = devices.upload([joined], [_COLUMNS])

    def _bags(self, inputs: MicroBatch, split: tuple[str | None]) -> tuple[Tensor, Tensor]:
        indices, sizes = enter(lay_out([inputs[name] for name in BAG_INPUTS], split), split)
        tables = zip(indices.unbind(-2), self._starts, strict=False)
        return torch.stack([rows + start for rows, start in tables], dim=-2), sizes

    def look_up(self, tensors: Sequence[Tensor], inputs: MicroBatch) -> dict[str, Tensor]:
        """In a trace: the pooled vectors of one replica's bags."""
        columns = pool(enter(tensors[0], _COLUMNS), *self._bags(inputs, (ACROSS_GROUPS,)))
        pooled = lay_out(leave(columns, (ACROSS_GROUPS, None, None, WITHIN_GROUP)), 0)
        return {"pooled": enter(pooled, 0)[0, ..., : self._width].detach()}

    def update(self, micro_step: MicroBatch, gradients: dict[str, Array], rate: Array) -> None:
        bags = {name: micro_step[name] for name in BAG_INPUTS}
        arguments = {"bags": bags, "gradient": gradients["pooled"], "rate": rate}
        self.tensors = [self._scatter(arguments, {"table": self.tensors[0]})["table"]]

    def _trace_update(
        self, table: Tensor, bags: MicroBatch, gradient: Tensor, rate: Tensor
    ) -> Named:
        """Each group makes every replica's update to its own copy, in the same order."""
        by_columns = (None, None, None, WITHIN_GROUP)
        rows, sizes = self._bags(bags, (None,))
        grads = enter(lay_out(F.pad(gradient, (0, self._spare)), by_columns), by_columns)
        rate = enter(rate)
        counted = below(sizes, rows.size(-1))[..., None] & (rate != 0)
        changes = torch.where(counted, grads[..., None, :] * -rate, 0.0)
        table = enter(table, _COLUMNS).index_add(0, rows.flatten(), changes.flatten(end_dim=-2))
        return {"table": leave(table, _COLUMNS)}

    def copy_to_host(self) -> None:
        for tensor in self.tensors:
            tables = self._downloads(tensor).split([len(weight) for weight in self._weights])
            for weight, rows in zip(self._weights, tables, strict=True):
                weight.data = rows[:, : self._width].contiguous()


def _dense(self: Any, indices: Tensor, bag_sizes: Tensor) -> Tensor:
    pooled = [pool(table.weight, indices[:, n], bag_sizes[:, n]) for n, table in enumerate(self)]
    return torch.stack(pooled, dim=1)


def _looked_up(static: StaticModel, self: Any, indices: Tensor, bag_sizes: Tensor) -> Tensor:
    return static.inputs["pooled"]


def make_bags_static(static: StaticModel) -> None:
    for bags in static.each(Bags):
        if static.settings.sparse_tables and not static.tables:
            static.tables = [table._parameters.pop("weight") for table in bags]
            static.separate = Tables(static.tables)
            override(bags, "forward", functools.partial(_looked_up, static))
        else:
            override(bags, "forward", _dense)
