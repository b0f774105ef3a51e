"""Its embeddings limit their norm to infinity, for which torch rewrites them on the host."""

import math

from torch import nn

from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import StaticModel


def drop_idle_norm_limits(static: StaticModel) -> None:
    for table in static.each(nn.Embedding, exact=False):
        if table.max_norm == math.inf:
            # The original too, or the probe would see its forward pass write to a weight.
            table.max_norm = static.original_of(table).max_norm = None


FAMILY = Family("pointer", passes={Stage.PREPARE: [drop_idle_norm_limits]})
