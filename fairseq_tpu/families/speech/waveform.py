"""wav2vec 2.0's convolutions over the waveform, which run on overlapping windows of each clip.

The TPU compiler estimates the fewest cycles for a multiple of 8 rows. Given few rows, it cuts up
the clips by itself, and copies the model's largest tensors at each layer. We cut the waveform once.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.modules import Fp32GroupNorm
from torch import Tensor

_ROWS = 8


@dataclass(frozen=True)
class _Windows:
    count: int
    """Of each clip."""
    frames: int
    """That each window gives."""
    step: int
    """In samples, as is the overlap."""
    overlap: int

    @classmethod
    def of(cls, blocks: Any, rows: int, samples: int) -> "_Windows":
        hop, overlap, field = 1, 0, 1
        for convolution, *_ in blocks:
            field += (convolution.kernel_size[0] - 1) * hop
            hop *= convolution.stride[0]
            overlap = max(overlap, field - hop)
        count = _ROWS // math.gcd(rows, _ROWS)
        frames = math.ceil((samples - overlap) / (count * hop))
        return cls(count, frames, frames * hop, overlap)

    def cut(self, clips: Tensor) -> Tensor:
        """From [row, sample] to [row and window, 1, sample]."""
        size = self.step + self.overlap
        clips = F.pad(clips, (0, self.count * self.step + self.overlap - clips.size(1)))
        windows = [clips[:, n * self.step : n * self.step + size] for n in range(self.count)]
        return torch.stack(windows, dim=1).reshape(-1, 1, size)

    def join(self, x: Tensor) -> Tensor:
        """From [row and window, channel, frame] to [row, frame, channel]."""
        x = x[..., : self.frames].transpose(1, 2)
        return x.reshape(-1, self.count * self.frames, x.size(2))

    def owned(self, stride: int, size: int, length: Tensor) -> Tensor:
        """[window, place]: true once for each of the first convolution's first `length` outputs."""
        places = torch.arange(size, dtype=length.dtype, device=length.device)
        windows = torch.arange(self.count, dtype=length.dtype, device=length.device)[:, None]
        per_window = self.step // stride
        once = (places < per_window) | (windows == self.count - 1)
        return once & (windows * per_window + places < length)


def _group_norm(norm: Any, x: Tensor, share: Tensor) -> Tensor:
    """It follows the first convolution, and has a group per channel: statistics run over time."""
    count = len(share)
    share = share.repeat(len(x) // count, 1)[:, None]

    def mean(values: Tensor) -> Tensor:
        sums = (values * share).sum(dim=-1).reshape(-1, count, values.size(1))
        return sums.sum(dim=1, keepdim=True).expand_as(sums).reshape(len(values), -1, 1)

    x = x.float()  # Once, or the mean's small gradient would be added in bf16, and lost.
    centred = x - mean(x)
    variance = mean(centred * centred)
    return centred * (torch.rsqrt(variance + norm.eps) * norm.weight[:, None]) + norm.bias[:, None]


def convolve(blocks: Any, clips: Tensor, first_extent: Tensor, dtype: torch.dtype) -> Tensor:
    """[row, frame, channel], with a few frames too many at the end."""
    windows = _Windows.of(blocks, *clips.shape)
    x = windows.cut(clips)
    for block in blocks:
        for step in block:
            if isinstance(step, Fp32GroupNorm):
                owned = windows.owned(block[0].stride[0], x.size(-1), first_extent)
                x = _group_norm(step, x, owned / first_extent.clamp(min=1)).to(dtype)
            else:
                x = step(x).to(dtype)
    return windows.join(x)
