"""Carry the highest matmul precision to the operations that torch_xla lowers without it.

These are `einsum`, transposed convolutions, and both gradients of a convolution. We register
kernels that spell them out in matmuls and forward convolutions, so a user's model gets them too.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.xla import kernels
from fairseq_tpu.xla.library import load_tracer

Sizes = Sequence[int]


def _per_axis(x: Tensor, *options: Sizes) -> list[list[int]]:
    """One number may stand for all the axes that follow the channels."""
    return [list(sizes) * ((x.dim() - 2) // len(sizes)) for sizes in options]


def _forward(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    # What `convolution` calls, whose own kernel is ours. The switches are cuDNN's.
    options = (stride, padding, dilation, False, [0] * len(stride), groups)
    return torch._convolution(x, kernel, bias, *options, False, False, False, False)


def _transposed(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    lengths: Sizes,
) -> Tensor:
    """A forward convolution, with the kernel mirrored and zeros between the places of `x`."""
    axes = range(2, x.dim())
    for axis, step, margin, gap, length in zip(
        axes, stride, padding, dilation, lengths, strict=True
    ):
        reach = gap * (kernel.size(axis) - 1)
        x = F.pad(x.movedim(axis, -1)[..., None], (0, step - 1)).flatten(-2)
        x = F.pad(x, (reach - margin, length + margin - x.size(-1))).movedim(-1, axis)
    mirrored = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    return _forward(x, mirrored, bias, [1] * len(axes), [0] * len(axes), dilation, groups)


def _convolution(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    stride, padding, dilation, extra = _per_axis(x, stride, padding, dilation, extra)
    if not transposed:
        return _forward(x, kernel, bias, stride, padding, dilation, groups)
    lengths = [
        (size - 1) * stride[n] - 2 * padding[n] + dilation[n] * (width - 1) + extra[n] + 1
        for n, (size, width) in enumerate(zip(x.shape[2:], kernel.shape[2:], strict=True))
    ]
    return _transposed(x, kernel, bias, stride, padding, dilation, groups, lengths)


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    kernel: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    assert not transposed, "_convolution has made it a forward one"
    stride, padding, dilation = _per_axis(x, stride, padding, dilation)
    of_x = of_kernel = of_bias = None
    if wanted[0]:
        of_x = _transposed(grad, kernel, None, stride, padding, dilation, groups, x.shape[2:])
    if wanted[1]:
        # The rows are summed over, so they become the channels, and stride and dilation swap.
        by_channel = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = _forward(by_channel, grad.transpose(0, 1), None, dilation, padding, stride, groups)
        of_kernel = sums.transpose(0, 1)[tuple(map(slice, kernel.shape))]
    if wanted[2]:
        of_bias = grad.sum(dim=(0, *range(2, grad.dim())))
    return of_x, of_kernel, of_bias


@functools.cache
def _register() -> object:
    return kernels.override(
        {
            "einsum": torch.ops.aten.einsum.default.decompose,
            "convolution": _convolution,
            "convolution_backward": _convolution_backward,
        }
    )


def complete_full_precision() -> None:
    """Before a trace. At the default precision, torch_xla's own lowerings stay."""
    if load_tracer()._XLAC._xla_get_mat_mul_precision() == "highest":
        _register()
