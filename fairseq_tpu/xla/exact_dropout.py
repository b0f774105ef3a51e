"""Dropout with the rate that was asked for, in bf16 too.

torch_xla compares one of 128 values with the rate and scales in bf16, so it would drop 10.2% for
10%, and leave the mean up to 0.6% off. These kernels take the place of its own, in any model.
"""

import functools

import torch
from torch import Tensor

from fairseq_tpu.xla import kernels

_BF16_VALUES = 128
"""How many chances a bf16 coin can have. It costs a quarter of an fp32 one's random bits."""


def _kept(x: Tensor, share: float) -> Tensor:
    if x.dtype != torch.bfloat16 or x.dim() < 2:
        drawn = torch.rand(x.shape, device=x.device)
        # Against a Python number, torch_xla would compare in 64 bits.
        return drawn < drawn.new_full((), share)
    # Each place gets one of the two nearest chances that bf16 draws exactly. One number for each
    # row and one for each column choose: summed modulo 1, those of any two places are independent.
    sizes = (*x.shape[:-1], 1), x.shape[-1]
    rows, columns = (torch.rand(size, device=x.device) for size in sizes)
    dither = (rows + columns) - (rows + columns).floor()
    chances = (dither + share * _BF16_VALUES).floor() / _BF16_VALUES
    return torch.bernoulli(chances.bfloat16()).bool()


def _native_dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _kept(x, 1 - rate)
    scaled = x.float() * (1 / (1 - rate) if rate < 1 else 0)
    return torch.where(kept, scaled.to(x.dtype), 0), kept


def _dropout(x: Tensor, rate: float, train: bool) -> Tensor:
    return _native_dropout(x, rate, train)[0] if train and rate else x


def _dropout_in_place(x: Tensor, rate: float, train: bool) -> Tensor:
    return x.copy_(_dropout(x, rate, train)) if train and rate else x


@functools.cache
def register() -> object:
    return kernels.override(
        {"native_dropout": _native_dropout, "dropout": _dropout, "dropout_": _dropout_in_place}
    )
