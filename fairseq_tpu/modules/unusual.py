"""Modules that cannot work, and ones that do more than their class says."""

from types import FunctionType, MethodType
from typing import Any

from fairseq import modules
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.multihead import is_plain
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.user_code.foreign import is_foreign

_UNSUPPORTED: dict[type[nn.Module], str] = {
    modules.BaseLayer: "BASE layers (--base-layers) route tokens between processes",
    modules.CharacterTokenEmbedder: "character embeddings select tokens by their value",
    nn.RNNBase: "a recurrent layer reads the sentences' lengths on the host",
    nn.SyncBatchNorm: "synchronised batch norm exchanges statistics between processes",
}


def refuse_unsupported(static: StaticModel) -> None:
    reasons = [
        f"--tpu does not support {type(module).__name__} ({name}): {reason}"
        for kind, reason in _UNSUPPORTED.items()
        for name, module in static.named(kind, exact=False)[:1]
    ]
    if reasons:
        raise UnsupportedError(*reasons)


def _has_users_function(owner: Any) -> bool:
    # transformers adds that one to every module, and calls it only to initialise its own.
    values = (value for name, value in vars(owner).items() if name != "smart_apply")
    functions = (x.__func__ if isinstance(x, MethodType) else x for x in values)
    return any(isinstance(x, FunctionType) and is_foreign(x) for x in functions)


def doubt_unusual_modules(static: StaticModel) -> None:
    """Those with hooks, and a library's in which a user's function stands for a method."""
    kinds = {base for module in static.root.modules() for base in type(module).__mro__}
    patched = tuple(x for x in kinds if not is_foreign(x) and _has_users_function(x))
    for module in static.root.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooked = any(not isinstance(hook, WeightNorm) for hook in hooks)
        changed = hooked or isinstance(module, patched) or _has_users_function(module)
        if changed or (type(module) is modules.MultiheadAttention and not is_plain(module)):
            static.verdicts[module] = Allows.NOTHING
