"""In fp32, four dropouts of one shape take their masks from one tensor of random numbers.

XLA:CPU spends as long on a random byte as on 32 random bits.
"""

import functools
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from fairseq_tpu.modules.static_model import Allows, StaticModel, override

VALUES = 2**23
"""How many values a uniform fp32 number takes."""
MULTIPLIERS = (1, 1_346_343, 6_564_859, 4_624_373)
"""Odd, so that each maps a uniform number to a uniform number, modulo `VALUES`. Chosen so that the
four results fill their cube evenly, which makes the masks independent."""


def keeps(drawn: Tensor, multiplier: int, rate: float) -> Tensor:
    # Against a Python number, torch_xla would compare in 64 bits.
    least = drawn.new_full((), round(rate * VALUES))
    return (drawn * multiplier) & (VALUES - 1) >= least


class _Draws:
    """By their shape, the random numbers that a dropout may still use on the present batch."""

    def __init__(self, static: StaticModel) -> None:
        self._static, self._batch = static, static.inputs
        self._unused: dict[torch.Size, list[tuple[Tensor, int]]] = {}

    def take(self, x: Tensor) -> tuple[Tensor, int]:
        if self._batch is not self._static.inputs:
            self._batch, self._unused = self._static.inputs, {}
        if not self._unused.get(x.shape):
            drawn = (torch.rand(x.shape, device=x.device) * VALUES).int()
            self._unused[x.shape] = [(drawn, multiplier) for multiplier in MULTIPLIERS]
        return self._unused[x.shape].pop(0)


def _drop(draws: _Draws, self: Any, x: Tensor, inplace: bool = False) -> Tensor:
    if not (self.training and 0 < self.p < 1):
        return type(self).forward(self, x)
    return x * (keeps(*draws.take(x), self.p).to(x.dtype) * (1 / (1 - self.p)))


def share_draws(static: StaticModel) -> None:
    # A layer that runs twice must find the same masks again.
    once = static.allows(Allows.SHARED_DRAWS) and not static.recomputed
    if static.settings.dtype == torch.float32 and once:
        drop = functools.partial(_drop, _Draws(static))
        for module in static.each(FairseqDropout) + static.each(nn.Dropout):
            override(module, "forward", drop)
