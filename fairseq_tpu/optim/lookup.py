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
_STEP = ("step", "backward", "clip_grad_norm", "multiply_grads", "all_reduce_grads", "zero_grad")
_UNFOLLOWED = ("amsgrad", "maximize", "nesterov", "dampening")


def _own_method(own: Any, kind: type, names: Any) -> str | None:
    for name in names:
        found = inspect.unwrap(getattr(own, name).__func__)
        if found is not inspect.unwrap(getattr(kind, name)):
            return f"{found.__code__.co_filename}:{found.__code__.co_firstlineno} (`{name}`)"
    return None


def rules_for(optimizer: Any) -> list[rules.Rule]:
    """One for each parameter group."""
    inner = optimizer.optimizer
    kind = next((kind for kind in type(inner).__mro__ if kind in _RULES), None)
    line = _own_method(optimizer, FairseqOptimizer, _STEP)
    if line is None and type(inner) is composite.CompositeOptimizer:
        return [rule for own in inner.optimizers.values() for rule in rules_for(own)]
    if kind is not None:
        methods = [n for n, x in vars(kind).items() if inspect.isfunction(x) and n[:2] != "__"]
        line = line or _own_method(inner, kind, methods)
    if kind is None or line:
        raise UnsupportedError(
            f"its update is its own{f', at {line}' if line else ''}. Those of adam, adafactor, "
            "adamax, adagrad, adadelta, sgd and nag are compiled, also in a subclass or a composite"
        )
    for group in inner.param_groups:
        if unfollowed := [name for name in _UNFOLLOWED if group.get(name)]:
            raise UnsupportedError(f"it sets {', '.join(unfollowed)}, which is not compiled")
        if group.get("scale_parameter"):
            logger.warning(
                "fairseq's --scale-parameter multiplies the learning rate by each weight's scale "
                "in turn, so that it is near 0 for most weights. This run does the same, as a GPU "
                "would."
            )
    return [_RULES[kind](group, inner.state) for group in inner.param_groups]
