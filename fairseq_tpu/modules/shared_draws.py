"""In fp32, four dropouts of one shape take their masks from one tensor of random numbers.

torch_xla spends 32 random bits on each fp32 element, and only 8 on a bf16 one.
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


def _drop(static: StaticModel, self: Any, x: Tensor, inplace: bool = False) -> Tensor:
    if not (self.training and 0 < self.p < 1):
        return type(self).forward(self, x)
    unused = static.unused_draws.setdefault(x.shape, [])
    if not unused:
        drawn = (torch.rand(x.shape, device=x.device) * VALUES).int()
        unused += [(drawn, multiplier) for multiplier in MULTIPLIERS]
    return x * (keeps(*unused.pop(0), self.p).to(x.dtype) * (1 / (1 - self.p)))


def share_draws(static: StaticModel) -> None:
    # A layer that runs twice must find the same masks again.
    once = static.allows(Allows.SHARED_DRAWS) and not static.recomputes
    if static.settings.dtype == torch.float32 and once:
        for module in static.each(FairseqDropout) + static.each(nn.Dropout):
            override(module, "forward", functools.partial(_drop, static))
