"""What the probe has for random draws: the same at any padding, and different at each pass.

With noise merely switched off, a term that compares two passes would be zero, and could count
padding unseen.
"""

import contextlib
import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.operations.conditions import Site, calling_site
from fairseq_tpu.operations.one_device import OnOneDevice
from fairseq_tpu.patches import replaced
from fairseq_tpu.user_code.blame import users_line

_DROPOUTS = [
    f"{kind}dropout{in_place}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]
_NOISES = (
    *(torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal),
    *(Tensor.uniform_, Tensor.normal_),
)
_COINS = (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_)
SPANS = ((0.05, 0.95), (1e-4, 1e-3), (0.999, 0.9999))
"""Of the stand-in for noise. The last two open and shut every gate that is drawn at random."""
_SAMPLED = 1024
_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread most evenly over a circle."""


def _second_copy(x: Tensor) -> Tensor | float:
    """1 in the second of two copies of a batch, be they joined or interleaved."""
    for axis in range(min(2, x.dim() - 1)):
        size = x.size(axis)
        for second in (torch.arange(size) >= size / 2, torch.arange(size) % 2 == 1):
            along = x.movedim(axis, 0)
            if size and size % 2 == 0 and along[second].equal(along[~second]):
                return second.float().reshape([size if n == axis else 1 for n in range(x.dim())])
    return 0.0


class Dropout:
    """Scales each value by a smooth function of itself, with about the spread of real dropout.

    That needs no agreement on axes or on the order of calls, and still shows a missing site or a
    wrong rate. Where a user's code drops the same values twice, each time gets another function.
    """

    def __init__(self, tells_passes_apart: bool) -> None:
        self._tells_passes_apart = tells_passes_apart
        self._seen: Counter[int] = Counter()
        self._samples: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)

    def _repeats(self, values: Tensor) -> int:
        """How often the forward passes have dropped these values before the last time."""
        key = zlib.crc32(values.contiguous().numpy().tobytes())
        samples = self._samples[values.shape]
        sample = values.flatten()[:: values.numel() // _SAMPLED + 1].clone()
        if torch._C._current_graph_task_id() < 0:
            samples[key] = sample
            self._seen[key] += 1
        elif samples and key not in samples:
            # Activation checkpointing runs a layer again, whose matmuls may then round otherwise.
            key = min(samples, key=lambda other: float((samples[other] - sample).norm()))
        return max(0, self._seen[key] - 1)

    def _drop(self, name: str, input: Tensor, p: float, train: bool) -> Tensor:
        if not (train and p):
            return input
        values, phase = input.detach().float(), torch.zeros(())
        if self._tells_passes_apart:
            phase = phase + 2 * self._repeats(values) + _second_copy(values)
        wave = torch.sin(5 * values.tanh() + 2 * math.pi * _GOLDEN * (1 + phase))
        factor = (1 + math.sqrt(p) * wave).to(input.dtype)
        return input.mul_(factor) if name.endswith("_") else input * factor

    def _attend(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        options = dict(zip(names, args, strict=False)) | kwargs
        if not (rate := options.pop("dropout_p", 0)):
            return stock(**options)
        value = options["value"]
        places = torch.eye(value.size(-2), dtype=value.dtype).expand(*value.shape[:-1], -1)
        return self._drop("dropout", stock(**options | {"value": places}), rate, True) @ value

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Not a function mode, which sees neither into torch's attention nor a backward pass."""
        with contextlib.ExitStack() as stack:
            for owner in (torch, torch._VF):
                for name in _DROPOUTS:
                    stack.enter_context(replaced(owner, name, functools.partial(self._drop, name)))
            attend = functools.partial(self._attend, F.scaled_dot_product_attention)
            stack.enter_context(replaced(F, "scaled_dot_product_attention", attend))
            yield


class Smoothed(OnOneDevice):
    """Among a million ReLUs, rounding tips a few, and each moves the gradient by a step."""

    branches: dict[Site, set[bool]] | None = None
    """Hears of the values on which code branches."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__bool__ and self.branches is not None:
            self.branches[calling_site()].add(bool(args[0]))
        if func in (F.relu, torch.relu, Tensor.relu) and not kwargs.get("inplace"):
            return F.silu(args[0])
        return func(*args, **kwargs)


class FixedNoise(Smoothed):
    """Noise follows from the last axis, and from how often its line of code has drawn before."""

    def __init__(self, span: tuple[float, float]) -> None:
        """The uniform numbers lie within `span`."""
        super().__init__()
        self._least, self._width = span[0], span[1] - span[0]
        self.draws: Counter[str | None] = Counter()

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(func, args, kwargs)
        if func in _NOISES or func in _COINS:
            self.draws[line := users_line()] += 1
            places = torch.arange(result.size(-1)) if result.dim() > 1 else torch.zeros(())
            uniform = self._least + self._width * ((self.draws[line] + 7 * places) * _GOLDEN % 1)
            result.detach().copy_(uniform if func in _NOISES else uniform < 0.75)
        return result
