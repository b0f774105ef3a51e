"""Score one padded batch under the table of operations, in a trace or in the probe."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.data.sources.source import COUNTS
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.operations import names
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.operations.selection import kept_of
from fairseq_tpu.operations.table import Rewrites

CHECKS = ("failed_checks", "numbers_of_checks")


def classes_of(static: StaticModel, objective: Objective) -> set[type]:
    """Those whose code runs, if any of it is a user's."""
    modules = [module for root in static.roots() for module in root.modules()]
    owners = [*modules, objective.task] if static.has_own_code else []
    return {kind for owner in owners if owner is not None for kind in type(owner).__mro__}


def score(
    static: StaticModel, objective: Objective, batch: dict[str, Any], conditions: Conditions
) -> dict[str, Any]:
    """The objective's results, and the batch's entries."""
    real, classes = batch["real"], classes_of(static, objective)
    mode = Rewrites(real.device, conditions)

    @contextlib.contextmanager
    def rewriting() -> Iterator[None]:
        spans = names.spans_as_tensors(classes, real.device)
        with names.shadowed(classes, names.IN_A_TRACE), spans, mode:
            yield

    static.rewriting = rewriting
    with rewriting():
        scores = objective(static, batch)
    if any(map(kept_of, pytree.tree_leaves(scores))):
        raise UnsupportedError(
            "it returns or logs rows that a mask has selected; reduce them first"
        )
    for loss in mode.losses:
        scores["loss"] = scores["loss"] + (loss - loss.detach())
    scores = batch | scores
    if objective.logs or "sample" in batch:  # A device without examples has a stand-in batch.
        for name in {*objective.statistics, *COUNTS}:
            scores[name] = torch.where(real > 0, scores[name], 0)
    if static.has_own_code:
        failed = mode.failed_check * real
        scores |= dict(zip(CHECKS, (failed > 0, failed), strict=True))
    return scores
