"""Trace each replica's forward and backward pass, in the branch for its batch's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.criterions.token_loss import RunningSums
from fairseq_tpu.data.feeding.groups import MicroBatch
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.step.forward import Forward, Knobs, Replica
from fairseq_tpu.step.logged import Logged
from fairseq_tpu.xla import rng
from fairseq_tpu.xla.splits import Placed
from fairseq_tpu.xla.tracing import enter, lay_out, leave_one_of


class Sums(NamedTuple):
    """Over an update's earlier micro-steps: for each replica, or for all if sharded."""

    gradients: list[Any]
    """Of each stack."""
    metric_sums: Any


@dataclass
class _Branch:
    replica: Replica
    gradients: list[Tensor | None]
    """Of each stack, with a first axis for the devices."""
    metric_sums: Tensor
    of_tables: dict[str, Tensor]
    """For the update of sharded embedding tables, which the optimizer does not see."""
    reached: np.ndarray
    """Which weights get a gradient."""


@dataclass
class Joined:
    """What the replicas found. `gradients` and `metric_sums` have a first axis of devices."""

    gradients: list[Tensor | None]
    metric_sums: Tensor
    reached: list[np.ndarray]
    """For each branch."""
    by_products: dict[str, Any]
    """The changed buffers, the logs of each branch, and the gradients of what was looked up."""


def _differentiate(loss: Tensor, tensors: list[Tensor]) -> list[Any]:
    wanted = [tensor for tensor in tensors if tensor.requires_grad and loss.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, allow_unused=True) if wanted else ())
    return [next(found) if x.requires_grad and wanted else None for x in tensors]


class Gradients:
    def __init__(self, forward: Forward) -> None:
        self._forward, self._weights = forward, forward.weights
        self._loss_may_accumulate = not any(
            weight._backward_hooks for weight in forward.weights.host_trained
        )
        """Whether the loss may add the gradient so far to its own, which saves memory."""

    def _offer_sums(self, replica: Replica, so_far: list[Tensor | None]) -> dict[int, int]:
        """Returns the places of the stacks whose sums the loss may take, by their weights' ids."""
        places, sums = {}, replica.batch.setdefault("running_sums", RunningSums())
        for place, (index, *others) in enumerate(self._weights.stacks.groups):
            total, weight = so_far[place], replica.trained[index]
            may_take = self._loss_may_accumulate and weight.requires_grad and not others
            if may_take and total is not None:
                places[id(weight)], sums.offered[id(weight)] = place, total[0]
        return places

    def _branch(
        self, state: ModelState, batch: MicroBatch, knobs: Knobs, earlier: Callable[[], Sums]
    ) -> _Branch:
        forward, stacks = self._forward, self._weights.stacks
        rng.restart()  # As if it were a graph of its own.
        so_far = earlier()
        with forward.on_one_replica(state, batch, knobs, training=True) as replica:
            places = self._offer_sums(replica, so_far.gradients)
            sums = replica.batch["running_sums"]
            scores = forward.score(replica)
            found = _differentiate(scores["loss"], [*replica.trained, *replica.looked_up.values()])
        taken = {place for weight, place in places.items() if weight not in sums.offered}
        if taken and (len(taken) > 1 or scores["loss"].grad_fn is not sums.taken_by):
            # The objective has gone on from that loss, and might scale the sum with it.
            self._loss_may_accumulate = False
            return self._branch(state, batch, knobs, earlier)

        def added(part: Any, total: Any) -> Any:
            return total if part is None else part[None] if total is None else total + part

        rest, of_weights = iter(found[stacks.count :]), found[: stacks.count]
        totals = [None if n in taken else x for n, x in enumerate(so_far.gradients)]
        return _Branch(
            replica,
            list(map(added, stacks.join(of_weights), totals)),
            added(forward.metric_sums(scores)[0], so_far.metric_sums),
            {name: next(rest)[None] for name in replica.looked_up},
            np.array([gradient is not None for gradient in of_weights]),
        )

    def _earlier(self, sums: Sums | None, is_first: Tensor | None) -> Sums:
        """One device's part of those that it keeps for itself."""
        if sums is None or is_first is None:
            return Sums([None] * len(self._weights.splits), None)
        pairs = zip(sums.gradients, self._weights.splits, strict=True)
        local = enter(
            Sums([x if split is None else None for x, split in pairs], sums.metric_sums), 0
        )
        first = enter(is_first)
        gradients = [x if x is None else torch.where(first, 0.0, x) for x in local.gradients]
        return Sums(gradients, torch.where(first, 0.0, local.metric_sums))

    def trace(
        self,
        state: ModelState,
        batches: list[MicroBatch],
        branch: Tensor | None,
        knobs: Knobs,
        sums: Sums | None = None,
        is_first: Tensor | None = None,
    ) -> Joined:
        """With `sums`, each replica adds those that it keeps for itself."""
        state, branches = self._forward.gathered(state), []
        restore = self._forward.restorer(training=True, always=len(batches) > 1)
        for batch in batches:
            restore()
            branches.append(
                self._branch(state, batch, knobs, lambda: self._earlier(sums, is_first))
            )
        outputs = [self._outputs(traced, branches, state) for traced in branches]
        joined = leave_one_of(outputs, branch)
        templates = [traced.replica.logged.template for traced in branches if traced.replica.logged]
        by_products = {
            "changed": joined["changed"],
            "logged": list(map(Logged, templates, lay_out(joined["logs"]))),
            "of_tables": joined["of_tables"],
        }
        reached = [traced.reached for traced in branches]
        return Joined(joined["gradients"], joined["metric_sums"], reached, by_products)

    def _outputs(
        self, traced: _Branch, branches: list[_Branch], state: ModelState
    ) -> dict[str, Any]:
        """All branches have to give the same things, so each has blanks for the others'."""
        gradients = list(traced.gradients)
        changed, first_fixed = dict(traced.replica.changed), len(state.trained)
        for other in branches:
            for place, gradient in enumerate(other.gradients):
                if gradient is not None and gradients[place] is None:
                    gradients[place] = torch.zeros_like(gradient)
            for buffer in other.replica.changed.keys() - changed.keys():
                changed[buffer] = enter(state.fixed[buffer - first_fixed])
        logs = [
            [x if other is traced else torch.zeros_like(x) for x in other.replica.logged.arrays]
            for other in branches
            if other.replica.logged
        ]
        return {
            "gradients": gradients,
            "metric_sums": traced.metric_sums,
            "of_tables": traced.of_tables,
            "changed": {buffer: Placed(x, None) for buffer, x in changed.items()},
            "logs": logs,
        }
