"""Find the rules that make a stock optimizer's update, by the code that its step would run."""

import inspect
import logging
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, adafactor, adam, adamax, composite, nag

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.optim import rules

logger = logging.getLogger(__name__)

_RULES: dict[type, type[rules.Rule]] = {
    adam.Adam: rules.Adam,
    adafactor.Adafactor: rules.Adafactor,
    adamax.Adamax: rules.Adamax,
    nag.NAG: rules.Nag,
    torch.optim.SGD: rules.Sgd,
    torch.optim.Adam: rules.TorchAdam,
    torch.optim.Adagrad: rules.Adagrad,
    torch.optim.Adadelta: rules.Adadelta,
}
_ON_DEVICES = ("backward", "clip_grad_norm", "multiply_grads", "all_reduce_grads")
_UNFOLLOWED = ("amsgrad", "maximize", "nesterov", "dampening")


def _own_method(optimizer: Any, kind: type, names: Any) -> str | None:
    for name in names:
        found = inspect.unwrap(getattr(optimizer, name).__func__)
        if found is not inspect.unwrap(getattr(kind, name)):
            return f"{found.__code__.co_filename}:{found.__code__.co_firstlineno} (`{name}`)"
    return None


def rules_for(optimizer: Any, has_own_step: bool = False) -> list[rules.Rule]:
    """One for each parameter group, or a single `OnHost`. The task may have its own step too."""
    if line := _own_method(optimizer, FairseqOptimizer, _ON_DEVICES):
        raise UnsupportedError(f"it handles gradients in its own way, at {line}")
    found = None if has_own_step else _compiled(optimizer)
    return found or [rules.OnHost({"params": list(optimizer.params), "lr": 0.0}, {})]


def _compiled(optimizer: Any) -> list[rules.Rule] | None:
    inner = optimizer.optimizer
    if _own_method(optimizer, FairseqOptimizer, ("step", "zero_grad")):
        return None
    if type(inner) is composite.CompositeOptimizer:
        parts = [_compiled(part) or [] for part in inner.optimizers.values()]
        return [rule for part in parts for rule in part] if all(parts) else None
    if (kind := next((kind for kind in type(inner).__mro__ if kind in _RULES), None)) is None:
        return None
    methods = [n for n, x in vars(kind).items() if inspect.isfunction(x) and n[:2] != "__"]
    unfollowed = any(group.get(name) for group in inner.param_groups for name in _UNFOLLOWED)
    if unfollowed or _own_method(inner, kind, methods):
        return None
    for group in inner.param_groups:
        if group.get("scale_parameter"):
            logger.warning(
                "fairseq's --scale-parameter multiplies the learning rate by each weight's scale "
                "in turn, so that it is near 0 for most weights. This run does the same, as a GPU "
                "would."
            )
    return [_RULES[kind](group, inner.state) for group in inner.param_groups]
