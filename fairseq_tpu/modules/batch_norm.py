"""Batch norm over the places that the stock batch has, and not over what pads it to its shape."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import StaticModel, override

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _real_places(static: StaticModel) -> list[Tensor]:
    """For the rows, and then for each field."""
    batch = static.inputs
    tokens = [batch[name] for name in ("src_tokens", "prev_output_tokens") if name in batch]
    if not tokens or static.settings.packed:
        raise UnsupportedError("batch norm needs batches of tokens, and no --pack")
    columns = (below(width, x.size(1)) for width, x in zip(batch["widths"], tokens, strict=False))
    return [below(batch["nsentences"], len(tokens[0])), *columns]


def _roles(x: Tensor, sizes: list[int], time_major: bool) -> list[tuple[int, ...]]:
    """Which of `sizes` each axis runs over. In the probe's shape, no two of those are equal."""
    flattened = [(field, 0) if time_major else (0, field) for field in range(1, len(sizes))]
    options = [*((n,) for n in range(len(sizes))), *flattened]
    by_size = {math.prod(sizes[n] for n in option): option for option in options}
    return [() if axis == 1 else by_size.get(size, ()) for axis, size in enumerate(x.shape)]


def _normalize(static: StaticModel, name: str, self: Any, x: Tensor) -> Tensor:
    x, axes = x.float(), [0, *range(2, x.dim())]
    channels = [1, -1, *[1] * (x.dim() - 2)]
    if self.training or self.running_mean is None:
        real, learned = _real_places(static), static.settings.learned
        roles = _roles(x, [len(own) for own in real], learned.get("time_major", False))
        counted = torch.ones_like(x[:, :1])
        for axis, role in enumerate(learned.setdefault(("axes", name), roles)):
            if role:
                mask = functools.reduce(torch.outer, (real[n].float() for n in role))
                counted = counted * mask.reshape([-1 if n == axis else 1 for n in range(x.dim())])
        count = counted.sum().clamp(min=1)
        mean = (x * counted).sum(axes) / count
        variance = ((x - mean.view(channels)).square() * counted).sum(axes) / count
        if self.training and self.track_running_stats:
            self.num_batches_tracked = self.num_batches_tracked + 1
            news = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            unbiased = variance.detach() * count / (count - 1).clamp(min=1)
            self.running_mean = self.running_mean + news * (mean.detach() - self.running_mean)
            self.running_var = self.running_var + news * (unbiased - self.running_var)
    else:
        mean, variance = self.running_mean, self.running_var
    normed = (x - mean.view(channels)) * torch.rsqrt(variance + self.eps).view(channels)
    return normed * self.weight.view(channels) + self.bias.view(channels) if self.affine else normed


def keep_padding_out_of_batch_norm(static: StaticModel) -> None:
    for name, module in static.named(nn.Module, exact=False):
        if type(module) in NORMS:
            override(module, "forward", functools.partial(_normalize, static, name))
