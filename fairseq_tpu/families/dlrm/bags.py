"""Bags of embeddings on one static shape, without `EmbeddingBag`, which XLA runs on the host."""

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.masks import below

BAG_INPUTS = ("indices", "bag_sizes")
"""[row, table, place], and [row, table]: how many of a bag's places count."""


class Bags(nn.ModuleList):
    """Tables of one width, each of which sums the rows of one bag."""

    def forward(self, indices: Tensor, bag_sizes: Tensor) -> Tensor:
        counted, starts = below(bag_sizes, indices.size(-1)), bag_sizes.cumsum(dim=0) - bag_sizes
        pooled = [table(indices[:, n][counted[:, n]], starts[:, n]) for n, table in enumerate(self)]
        return torch.stack(pooled, dim=1)


def pool(table: Tensor, indices: Tensor, sizes: Tensor) -> Tensor:
    rows = table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    return (rows * below(sizes, indices.size(-1))[..., None]).sum(dim=-2)
