"""Tell whether two scorings of some examples agree, up to rounding."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.logging import meters, metrics
from torch import Tensor

_LOSS_TOLERANCE = 1e-4
TENSOR_TOLERANCE, TESTED_TENSOR_TOLERANCE = 3e-3, 5e-2
"""Of one gradient or buffer. Trained weights amplify rounding, so code that we test gets slack."""
_ROUNDING_PER_TOKEN = 1e-5
"""A loss near 0 is a difference of logits, and is rounded as coarsely as they are."""


@dataclass
class Result:
    loss: float
    sample_size: float
    logs: list[dict[str, Any]]
    """One logging output for each batch."""
    tensors: dict[str, Tensor]
    """Gradients and state, by what to call them."""
    has_state: bool = False
    """Whether the forward pass has changed a tensor."""


def _tensor_gaps(stock: Result, ours: Result, tokens: int) -> dict[str, tuple[float, float, float]]:
    """Each one's norm, its gap, and the share of the norm by which that exceeds rounding."""
    norms = {name: float(tensor.norm()) for name, tensor in stock.tensors.items()}
    typical = float(np.median([0, *filter(np.isfinite, norms.values())]))
    # Some gradients are nothing but rounding, such as that of a key's bias.
    floor = max(_ROUNDING_PER_TOKEN * tokens, _LOSS_TOLERANCE * typical)
    nothing, gaps = torch.zeros(()), {}
    for name in {**stock.tensors, **ours.tensors}:
        if np.isfinite(norm := norms.get(name, 0)):
            gap = float((stock.tensors.get(name, nothing) - ours.tensors.get(name, nothing)).norm())
            gaps[name] = norm, gap, 0 if gap <= floor else (gap - floor) / max(norm, 1e-30)
    return gaps


def largest_gap(stock: Result, ours: Result, tokens: int) -> float:
    return max([0, *(share for *_, share in _tensor_gaps(stock, ours, tokens).values())])


def difference(stock: Result, ours: Result, tokens: int, tolerance: float) -> str | None:
    of_loss = _LOSS_TOLERANCE * min(1, tolerance / TENSOR_TOLERANCE)
    for name, slack in (("loss", _ROUNDING_PER_TOKEN * tokens), ("sample_size", 0)):
        expected, found = getattr(stock, name), getattr(ours, name)
        if not np.isclose(found, expected, of_loss, slack, equal_nan=True):
            return f"the {name.replace('_', ' ')} is {found:.7g} where fairseq has {expected:.7g}"
    for name, (norm, gap, share) in _tensor_gaps(stock, ours, tokens).items():
        if not share <= tolerance:
            return f"{name}, of norm {norm:.4g}, is off by {gap:.4g}"
    return None


def _figures(logs: list[dict[str, Any]], task: Any, criterion: Any | None) -> dict[str, Any]:
    """What the log would show. Without a criterion, only what `wpb` and `bsz` come from."""
    figures: dict[str, Any] = {
        name: sum(log[name] for log in logs)
        for name in ("ntokens", "nsentences")
        if all(name in log for log in logs)
    }
    if criterion is not None:
        # A few examples may lack what it divides by; the run itself would say so.
        with metrics.aggregate(new_root=True) as logged, contextlib.suppress(Exception):
            task.reduce_metrics(logs, criterion)
            for name, meter in logged.items():
                if isinstance(meter, meters.AverageMeter | meters.SumMeter):
                    figures[name] = getattr(meter, "avg", meter.sum)
    return figures


def other_figures(stock: Result, ours: Result, task: Any, criterion: Any | None) -> list[str]:
    """The names of the logged figures that differ."""
    expected, found = (_figures(result.logs, task, criterion) for result in (stock, ours))
    return [name for name in expected if name in found and not _agree(found[name], expected[name])]


def _agree(found: Any, expected: Any) -> bool:
    found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
    return torch.allclose(found, expected, rtol=2e-4, atol=1e-5, equal_nan=True)
