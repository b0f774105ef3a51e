"""fairseq's `compute_mask_indices` in tensors, with its distribution and other random numbers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError


def _some(allowed: Tensor, counts: Tensor) -> Tensor:
    """So many of each row's allowed places, all equally likely."""
    keys = torch.where(allowed, torch.rand(allowed.shape, device=allowed.device), 2.0)
    return allowed & (keys.argsort(dim=1).argsort(dim=1) < counts)


def draw_spans(
    device: torch.device,
    shape: tuple[int, int],
    padding_mask: Tensor | None,
    mask_prob: float,
    mask_length: int,
    mask_type: Any = "static",
    mask_other: float = 0.0,
    min_masks: int = 0,
    no_overlap: bool = False,
    min_space: int = 0,
    require_same_masks: bool = True,
    mask_dropout: float = 0.0,
) -> Tensor:
    if str(mask_type) != "static" or no_overlap:
        raise UnsupportedError("in your own forward, only static spans that may overlap are drawn")
    places = torch.arange(shape[1], device=device).expand(*shape)
    sizes = torch.full((1, 1), shape[1], device=device)
    if padding_mask is not None:
        sizes = (~padding_mask.bool()).sum(dim=1, keepdim=True)
    offset = torch.rand(sizes.shape, device=device)
    spans = (sizes * (mask_prob / mask_length) + offset).floor().long().clamp(min=min_masks)
    starts = _some(places < torch.maximum(sizes - mask_length, spans + 1), spans).int().cumsum(1)
    mask = (starts > F.pad(starts, (mask_length, 0))[:, : shape[1]]) & (places < sizes)
    counts = mask.sum(dim=1, keepdim=True)
    counts = counts.min() if require_same_masks else counts
    return _some(mask, counts - (counts * mask_dropout).round().long())
