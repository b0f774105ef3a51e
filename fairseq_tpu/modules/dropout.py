"""Switch off dropout and layer drop, whichever way a model holds them."""

from fairseq.modules import FairseqDropout, LayerDropModuleList
from torch import nn

_HOLDING_P = (FairseqDropout, LayerDropModuleList, nn.modules.dropout._DropoutNd)

Rates = list[tuple[nn.Module, str, float]]
"""Each with the module and the attribute that hold it."""


def switch_off(model: nn.Module, layer_drop_only: bool = False) -> Rates:
    """Returns what was changed, and the old values."""
    kinds = LayerDropModuleList if layer_drop_only else _HOLDING_P
    changed = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float)
        and (
            ("dropout" in name and not layer_drop_only)
            or "layerdrop" in name
            or (name == "p" and isinstance(module, kinds))
        )
    ]
    set_rates([(module, name, 0.0) for module, name, _ in changed])
    return changed


def set_rates(rates: Rates) -> None:
    for module, name, value in rates:
        vars(module)[name] = value


def kinds_among(rates: Rates) -> set[str]:
    """Which of "dropout" and "layer drop" have a rate above 0."""
    return {
        "layer drop"
        if "layerdrop" in name or isinstance(module, LayerDropModuleList)
        else "dropout"
        for module, name, value in rates
        if value
    }
