"""Importing DLRM's parts also registers them with fairseq, which has none of them."""

from torch import nn

from fairseq_tpu.families.dlrm import bags, criterion, model, schedule, tables, task  # noqa: F401
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import Allows

FAMILY = Family(
    "dlrm",
    objectives={"dlrm": criterion.Dlrm},
    passes={Stage.REWRITE: [tables.make_bags_static]},
    modules=dict.fromkeys((nn.EmbeddingBag, bags.Bags, model.DlrmModel), Allows.ALL),
)
