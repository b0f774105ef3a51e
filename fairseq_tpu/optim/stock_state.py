"""Move optimizer state between our lists of tensors and a stock optimizer or checkpoint."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.optim.rules import Rule, Slots

logger = logging.getLogger(__name__)

_MIXED_PRECISION = ("FP16Optimizer", "MemoryEfficientFP16Optimizer", "AMPOptimizer")


def read_state(rule: Rule, weight: Tensor) -> tuple[int, Slots]:
    """A weight's step count and slots. fairseq makes them at the weight's first update."""
    stored = rule.state.get(weight, {})
    slots = {
        name: torch.zeros(shape, device=weight.device)
        if stored.get(name) is None
        else stored[name].float()
        for name, shape in rule.slot_shapes(tuple(weight.shape)).items()
    }
    return int(stored.get("step", bool(stored))), slots


def write_state(rule: Rule, weight: Tensor, step: int, slots: Slots) -> None:
    if step and slots:
        count = torch.tensor(float(step)) if rule.tensor_steps else step
        rule.state[weight] = {"step": count, **slots} if rule.counts_steps else dict(slots)


def _split_flat_state(flat: dict[str, Any], weights: Sequence[Tensor]) -> dict[int, Any]:
    sizes = [weight.numel() for weight in weights]
    state: dict[int, Any] = {index: dict(flat) for index in range(len(weights))}
    for name, value in flat.items():
        if not torch.is_tensor(value) or value.dim() == 0:
            continue
        if value.numel() != sum(sizes):
            raise UsageError(
                f"the checkpoint's optimizer holds {value.numel()} values, but the model trains "
                f"{sum(sizes)}; use the same architecture, or add --reset-optimizer"
            )
        for index, part in enumerate(value.split(sizes)):
            state[index][name] = part.view(weights[index].shape).clone()
    return state


def adopt_optimizer_state(
    checkpoint: dict[str, Any], optimizer: Any, name: str, fused_copies: set[int]
) -> None:
    """`fused_copies` are the ids of weights that only fairseq 0.12.2 has, and never trains."""
    if (saved := checkpoint.get("last_optimizer_state")) is None:
        return
    weights = list(optimizer.params)
    places = [place for place, weight in enumerate(weights) if id(weight) not in fused_copies]
    if checkpoint["optimizer_history"][-1]["optimizer_name"] in _MIXED_PRECISION:
        _adopt_mixed_precision(checkpoint, optimizer, name, [weights[x] for x in places])
    sizes = [len(group["params"]) for group in saved.get("param_groups", ())]
    if fused_copies and sizes == [len(places)]:
        (group,) = saved["param_groups"]
        moved = dict(zip(group["params"], places, strict=True))
        saved["state"] = {moved[key]: slots for key, slots in saved["state"].items()}
        group["params"] = list(range(len(weights)))


def _adopt_mixed_precision(
    checkpoint: dict[str, Any], optimizer: Any, name: str, without_copies: list[Tensor]
) -> None:
    """Rewrite a checkpoint of an --fp16, --bf16 or --amp run for the plain optimizer `name`."""
    last, saved = checkpoint["optimizer_history"][-1], checkpoint["last_optimizer_state"]
    stored_as = (
        (checkpoint["cfg"]["optimizer"] or {"_name": name}) if checkpoint.get("cfg") else None
    )
    stored_name = getattr(stored_as, "_name", name)
    if stored_name != name:
        raise UsageError(
            f"the checkpoint was trained with --optimizer {stored_name}, not {name}; "
            "use that one, or add --reset-optimizer"
        )
    logger.info("taking the optimizer's state over from %s", last["optimizer_name"])
    weights = list(optimizer.params)
    saved.pop("loss_scale", None)
    last["optimizer_name"] = type(optimizer).__name__
    if len(saved.get("param_groups", ())) != 1:
        return  # Such an optimizer was not flattened.
    (group,) = saved["param_groups"]
    if len(group["params"]) == 1 and len(weights) > 1:
        flat: dict[str, Any] = next(iter(saved["state"].values()), {})
        sizes = {value.numel() for value in flat.values() if torch.is_tensor(value)}
        weights = without_copies if sum(x.numel() for x in without_copies) in sizes else weights
        saved["state"] = _split_flat_state(flat, weights)
        group["params"] = list(range(len(weights)))
    if "step" in group:  # Where apex's fused Adam keeps it.
        step = group.pop("step")
        for slots in filter(None, saved["state"].values()):
            slots["step"] = step
