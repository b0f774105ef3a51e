"""Batch norm over the places that the stock batch has, and not over what pads it to its shape."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.sequences import SIDES
from fairseq_tpu.modules.static_model import StaticModel, override

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _real_places(static: StaticModel) -> list[Tensor]:
    """For the rows, and then for each field."""
    batch, sides = static.inputs, [static.sequences(side) for side in SIDES]
    tokens = [batch[name] for name in ("src_tokens", "prev_output_tokens") if name in batch]
    if not tokens or sides[0].segments is not None:
        raise UnsupportedError("batch norm needs batches of tokens, and no --pack")
    fields = zip(sides[: len(batch["widths"])], tokens, strict=False)
    return [sides[0].stock_rows(len(tokens[0])), *(x.stock_columns(y.size(1)) for x, y in fields)]


def _roles(x: Tensor, sizes: list[int], time_major: bool) -> list[tuple[int, ...]]:
    """Which of `sizes` each axis runs over. In the probe's shape, no two of those are equal."""
    flattened = [(field, 0) if time_major else (0, field) for field in range(1, len(sizes))]
    options = [*((n,) for n in range(len(sizes))), *flattened]
    by_size = {math.prod(sizes[n] for n in option): option for option in options}
    return [() if axis == 1 else by_size.get(size, ()) for axis, size in enumerate(x.shape)]


def _measures(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def normalize_over(norm: Any, x: Tensor, counted: Tensor, runs: Tensor | None = None) -> Tensor:
    """`counted` is `x` with one channel, and 1 at the places that count. Where `runs` is 0, the
    running statistics stay as they are."""
    x, axes = x.float(), [0, *range(2, x.dim())]
    channels = [1, -1, *[1] * (x.dim() - 2)]
    mean, variance = norm.running_mean, norm.running_var
    if _measures(norm):
        count = counted.sum().clamp(min=1)
        mean = (x * counted).sum(axes) / count
        variance = ((x - mean.view(channels)).square() * counted).sum(axes) / count
    if norm.training and norm.track_running_stats:
        norm.num_batches_tracked = norm.num_batches_tracked + (1 if runs is None else runs.long())
        momentum = (
            1 / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else norm.momentum
        )
        momentum = momentum if runs is None else momentum * runs
        unbiased = variance.detach() * count / (count - 1).clamp(min=1)
        norm.running_mean = norm.running_mean + momentum * (mean.detach() - norm.running_mean)
        norm.running_var = norm.running_var + momentum * (unbiased - norm.running_var)
    normed = (x - mean.view(channels)) * torch.rsqrt(variance + norm.eps).view(channels)
    return normed * norm.weight.view(channels) + norm.bias.view(channels) if norm.affine else normed


def _normalize(static: StaticModel, name: str, self: Any, x: Tensor) -> Tensor:
    counted = torch.ones_like(x[:, :1], dtype=torch.float32)
    if _measures(self):
        real, learned = _real_places(static), static.settings.learned
        roles = _roles(x, [len(mask) for mask in real], learned.get("time_major", False))
        for axis, role in enumerate(learned.setdefault(("axes", name), roles)):
            if role:
                mask = functools.reduce(torch.outer, (real[n].float() for n in role))
                counted = counted * mask.reshape([-1 if n == axis else 1 for n in range(x.dim())])
    return normalize_over(self, x, counted)


def keep_padding_out_of_batch_norm(static: StaticModel) -> None:
    for name, module in static.named(nn.Module, exact=False):
        if type(module) in NORMS:
            override(module, "forward", functools.partial(_normalize, static, name))
