"""Dropout with the rate that was asked for, in bf16 too.

torch_xla compares one of 128 values with the rate and scales in bf16, so it would drop 10.2% for
10%, and leave the mean up to 0.6% off. These kernels take the place of its own, in any model.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_tpu.xla import kernels, rng


class Mask(NamedTuple):
    """What makes one dropout's mask, as often as it is needed. It costs 8 bits for each place."""

    seed: Tensor
    limits: Tensor
    """For each column, how many of a byte's values keep a place."""

    @classmethod
    def draw(cls, columns: int, rate: float, device: torch.device) -> "Mask":
        # Rounded up or down at random, so that the rate is exact.
        limits = (torch.rand(columns, device=device) + 256 * (1 - rate)).floor().int()
        return cls(rng.new_seed(device), limits)

    def kept(self, shape: Sequence[int]) -> Tensor:
        return rng.random_bytes(self.seed, shape).int() < self.limits


def _native_dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    # As the matrix that a linear layer has made, so that its gradient exists in one form only.
    rows = x.flatten(end_dim=1) if x.dim() == 3 else torch.atleast_1d(x)
    kept = Mask.draw(rows.size(-1), rate, x.device).kept(rows.shape)
    scaled = rows.float() * (1 / (1 - rate) if rate < 1 else 0)
    return torch.where(kept, scaled.to(x.dtype), 0).view(x.shape), kept.view(x.shape)


def _dropout(x: Tensor, rate: float, train: bool) -> Tensor:
    return _native_dropout(x, rate, train)[0] if train and rate else x


def _dropout_in_place(x: Tensor, rate: float, train: bool) -> Tensor:
    return x.copy_(_dropout(x, rate, train)) if train and rate else x


@functools.cache
def register() -> object:
    return kernels.override(
        {"native_dropout": _native_dropout, "dropout": _dropout, "dropout_": _dropout_in_place}
    )
