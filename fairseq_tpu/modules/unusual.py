"""Modules that cannot work, and ones that do more than their class says."""

from fairseq import modules
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.attention import is_plain
from fairseq_tpu.modules.static_model import Allows, StaticModel

_UNSUPPORTED: dict[type[nn.Module], str] = {
    modules.AdaptiveInput: "adaptive input (--adaptive-input) selects tokens by their value",
    modules.AdaptiveSoftmax: "adaptive softmax (--adaptive-softmax-cutoff) selects tokens by value",
    modules.BaseLayer: "BASE layers (--base-layers) route tokens between processes",
    modules.CharacterTokenEmbedder: "character embeddings select tokens by their value",
    nn.RNNBase: "a recurrent layer reads the sentences' lengths on the host",
    nn.modules.batchnorm._BatchNorm: "batch norm would count padding in its statistics",
}


def refuse_unsupported(static: StaticModel) -> None:
    for kind, reason in _UNSUPPORTED.items():
        for name, module in static.named(kind, exact=False):
            raise UnsupportedError(
                f"--tpu does not support {type(module).__name__} ({name}): {reason}. "
                "Train this model without --tpu, or leave that part out."
            )
    if static.settings.packed and not static.allows(Allows.PACKING):
        names = ", ".join(static.against(Allows.PACKING))
        raise UnsupportedError(f"--pack cannot keep examples apart in {names}; drop --pack")


def doubt_unusual_modules(static: StaticModel) -> None:
    for module in static.root.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooked = any(not isinstance(hook, WeightNorm) for hook in hooks)
        if hooked or (type(module) is modules.MultiheadAttention and not is_plain(module)):
            static.verdicts[module] = Allows.NOTHING
