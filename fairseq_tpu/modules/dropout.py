"""Switch off dropout and layer drop, whichever way a model holds them."""

from collections.abc import Iterator
from contextlib import contextmanager

from fairseq.modules import FairseqDropout, LayerDropModuleList
from torch import nn

_HOLDING_P = (FairseqDropout, LayerDropModuleList, nn.modules.dropout._DropoutNd)


def switch_off(model: nn.Module) -> list[tuple[nn.Module, str, float]]:
    """Returns what was changed, and the old values."""
    changed = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float)
        and (
            "dropout" in name
            or "layerdrop" in name
            or (name == "p" and isinstance(module, _HOLDING_P))
        )
    ]
    for module, name, _ in changed:
        vars(module)[name] = 0.0
    return changed


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    changed = switch_off(model)
    try:
        yield
    finally:
        for module, name, value in changed:
            vars(module)[name] = value
