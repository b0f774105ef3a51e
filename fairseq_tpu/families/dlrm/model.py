"""`--arch dlrm`."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Optional

import numpy as np
import torch
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from torch import Tensor, nn

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.bags import Bags


def described(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def sizes_in(text: Any, flag: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]*(-[1-9][0-9]*)*", str(text)):
        raise UsageError(
            f"{flag} is {text}; write sizes above 0 with dashes between, as in 13-512-64"
        )
    return [int(size) for size in str(text).split("-")]


INTERACTIONS: Any = ChoiceEnum(["dot", "cat"])


@dataclass
class DlrmConfig(FairseqDataclass):
    arch_embedding_size: Optional[str] = described(
        None, "rows of each table; prepared data knows its own"
    )
    arch_sparse_feature_size: int = described(16, "width of the tables")
    arch_mlp_bot: str = described("13-512-256-64-16", "the dense input's width, then each layer's")
    arch_mlp_top: str = described("512-256-1", "each layer's width")
    arch_interaction_op: INTERACTIONS = described("dot", "how the vectors meet")
    arch_interaction_itself: bool = described(False, "also take each vector's product with itself")
    numpy_rand_seed: Optional[int] = described(
        None, "for weights and random data (default: --seed)"
    )


def _mlp(widths: list[int], last_relu: bool) -> nn.Sequential:
    layers = [step for pair in itertools.pairwise(widths) for step in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*(layers if last_relu else layers[:-1]))


@register_model("dlrm", dataclass=DlrmConfig)
class DlrmModel(BaseFairseqModel):
    def __init__(self, cfg: DlrmConfig, table_sizes: list[int], seed: int) -> None:
        super().__init__()
        width, vectors = cfg.arch_sparse_feature_size, len(table_sizes) + 1
        bottom = sizes_in(cfg.arch_mlp_bot, "--arch-mlp-bot")
        top = sizes_in(cfg.arch_mlp_top, "--arch-mlp-top")
        if bottom[-1] != width:
            raise UsageError(f"--arch-mlp-bot must end in {width}, the --arch-sparse-feature-size")
        if top[-1] != 1:
            raise UsageError(f"--arch-mlp-top {cfg.arch_mlp_top} must end in 1, the click's score")
        self.tables = Bags(
            nn.EmbeddingBag(size, width, mode="sum", _weight=torch.empty(size, width))
            for size in table_sizes
        )
        rows, columns = np.tril_indices(vectors, 0 if cfg.arch_interaction_itself else -1)
        pairs = torch.from_numpy(rows * vectors + columns).int()
        self.dot = str(cfg.arch_interaction_op) == "dot"
        self.register_buffer("pairs", pairs, persistent=False)
        self.bottom = _mlp(bottom, last_relu=True)
        interactions = width + len(pairs) if self.dot else width * vectors
        self.top = _mlp([interactions, *top], last_relu=False)
        if not self.top[0].weight.is_meta:
            self._initialise(np.random.RandomState(seed))

    def _initialise(self, random: np.random.RandomState) -> None:
        """DLRM's own distributions and order, so that its seed gives its weights."""
        table: Any
        for table in self.tables:
            bound = table.num_embeddings**-0.5
            for rows in table.weight.data.split(2**16):
                rows.copy_(torch.from_numpy(random.uniform(-bound, bound, rows.shape)))
        for layer in (step for step in (*self.bottom, *self.top) if isinstance(step, nn.Linear)):
            outputs, inputs = layer.weight.shape
            variances = [(layer.weight, 2 / (outputs + inputs)), (layer.bias, 1 / outputs)]
            for tensor, variance in variances:
                tensor.data.copy_(torch.from_numpy(random.normal(0, variance**0.5, tensor.shape)))

    @classmethod
    def build_model(cls, cfg: DlrmConfig, task: Any) -> "DlrmModel":
        if not hasattr(task, "table_sizes"):
            raise UsageError("--arch dlrm needs --task dlrm")
        return cls(cfg, task.table_sizes, task.seed)

    def forward(self, dense: Tensor, indices: Tensor, bag_sizes: Tensor) -> Tensor:
        """Each row's logit."""
        dense_vector = self.bottom(dense)
        pooled = self.tables(indices, bag_sizes).to(dense_vector.dtype)
        vectors = torch.cat([dense_vector[:, None], pooled], dim=1)
        if not self.dot:
            return self.top(vectors.flatten(1))[:, 0]
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense_vector, products], dim=1))[:, 0]
