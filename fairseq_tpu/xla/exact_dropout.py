"""Dropout with the rate that was asked for, in bf16 too.

torch_xla compares one of 128 values with the rate and scales in bf16, so it would drop 10.2% for
10%, and leave the mean up to 0.6% off. These kernels take the place of its own, in any model.
"""

import functools

import torch
from torch import Tensor

from fairseq_tpu.xla import kernels

_BF16_VALUES = 128
"""How many values a uniform bf16 number takes. It costs a quarter of an fp32 one's random bits."""


def _uniform(x: Tensor) -> Tensor:
    """In fp32, and in the shape of `x`."""
    if x.dtype != torch.bfloat16 or x.dim() < 2:
        return torch.rand(x.shape, device=x.device)
    coarse = torch.rand(x.shape, dtype=x.dtype, device=x.device).float()
    # The lower digits come from one number for each row and one for each column. Summed modulo 1,
    # those are uniform, and independent for any two places.
    rows, columns = (
        torch.rand(size, device=x.device) for size in ((*x.shape[:-1], 1), x.shape[-1])
    )
    fine = rows + columns
    return coarse + (fine - fine.floor()) / _BF16_VALUES


def _native_dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    drawn = _uniform(x)
    # Against a Python number, torch_xla would compare in 64 bits.
    kept = drawn >= drawn.new_full((), rate)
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
