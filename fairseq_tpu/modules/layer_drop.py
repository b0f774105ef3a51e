"""Layer drop in one graph: every layer runs, and a tensor chooses its output or its input."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.modules import LayerDropModuleList
from torch import Tensor, nn

from fairseq_tpu.modules.static_model import Gate, StaticModel, override


def gate_stack(
    static: StaticModel,
    name: str,
    layers: nn.ModuleList,
    rate: tuple[nn.Module, str],
    shared: bool = True,
) -> None:
    """`rate` is the attribute that holds the probability, which a user's hook may change."""
    probability = functools.partial(getattr, static.original_of(rate[0]), rate[1])
    for layer in layers if probability() > 0 or static.has_own_code else ():
        _gate_layer(static, layer, len(static.gates))
        static.gates.append(Gate(name, probability, shared, {id(p) for p in layer.parameters()}))


def _gate_layer(static: StaticModel, layer: nn.Module, index: int) -> None:
    forward = layer.forward

    def gated(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = forward(x, *args, **kwargs)
        if not self.training:
            return output
        kept = static.inputs["gates"][index] > 0
        if isinstance(output, tuple):
            return (torch.where(kept, output[0], x), *output[1:])
        return torch.where(kept, output, x)

    override(layer, "forward", gated)


def gate_layers(static: StaticModel) -> None:
    for name, layers in static.named(LayerDropModuleList):
        layers.__class__ = nn.ModuleList
        gate_stack(static, name, layers, (layers, "p"))


def draw_gates(gates: Sequence[Gate], generator: torch.Generator, replicas: int) -> np.ndarray:
    """[replica, gate]: which layers run. From fairseq's seed, shared draws are those of a GPU
    run."""
    kept = [np.zeros((replicas, 0), bool)]
    for (_, shared), stack in itertools.groupby(gates, key=lambda gate: (gate.stack, gate.shared)):
        probabilities = torch.tensor([gate.probability() for gate in stack])
        draws = torch.empty(1 if shared else replicas, len(probabilities)).uniform_(
            generator=generator
        )
        kept.append((draws > probabilities).expand(replicas, -1).numpy())
    return np.concatenate(kept, axis=1)
