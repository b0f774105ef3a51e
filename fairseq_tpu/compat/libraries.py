"""Stand-ins for what NumPy and torch have changed since fairseq 0.12.2."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from fairseq_tpu.patches import replaced

_DEPRECATED_IN_FAIRSEQ = (
    "Support for mismatched key_padding_mask",
    "Converting a tensor with requires_grad=True to a scalar",
    r"`torch.nn.utils.weight_norm` is deprecated",
    r"`torch.cuda.amp.\w+\(args...\)` is deprecated",
)


def hide_warnings_about_fairseq() -> None:
    """torch warns of things that fairseq does, and that no user can change."""
    for message in _DEPRECATED_IN_FAIRSEQ:
        warnings.filterwarnings("ignore", message)


def _without_parent(node: Any) -> Any:
    parent = getattr(node, "__dict__", {}).get("_parent")
    return copy.deepcopy(node, {id(parent): parent})


def quickly(compose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compose)
    def mended(*args: Any, **kwargs: Any) -> Any:
        from omegaconf import basecontainer

        with replaced(
            basecontainer, "copy", SimpleNamespace(copy=copy.copy, deepcopy=_without_parent)
        ):
            return compose(*args, **kwargs)

    return mended


def old_numpy(numpy: Any) -> ModuleType:
    """A private view of NumPy with the removed names, so that other code sees no change."""

    def percentile(*args: Any, interpolation: str = "linear", **options: Any) -> Any:
        return numpy.percentile(*args, **{"method": interpolation, **options})

    view = ModuleType(numpy.__name__)
    vars(view).update(
        vars(numpy), int=int, float=float, compat=SimpleNamespace(long=int), percentile=percentile
    )
    return view


class _LazyXlaModel:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith("_rng_state") and "torch_xla" not in sys.modules:
            # Every job seeds XLA if it can, and one on the CPU would thereby claim the chips.
            return lambda *state: 0
        from fairseq_tpu.xla.library import xla_model

        return getattr(xla_model(), name)


def lazy_xla(xla_model: ModuleType | None) -> Any:
    return xla_model or _LazyXlaModel()


def without_fast_path(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def mended(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.can_use_fastpath = False

    return mended


def without_sox(convert: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(convert)
    def mended(
        waveform: Any,
        sample_rate: int,
        normalize_volume: bool = False,
        to_mono: bool = False,
        to_sample_rate: int | None = None,
    ) -> tuple[Any, int]:
        import torch
        from torchaudio.functional import resample

        x, rate = torch.as_tensor(waveform), to_sample_rate or sample_rate
        x = resample(
            x / x.abs().max().clamp(min=1e-9) if normalize_volume else x, sample_rate, rate
        )
        x = x.mean(dim=0, keepdim=True) if to_mono else x
        return x if torch.is_tensor(waveform) else x.numpy(), rate

    return mended


def keeping_args(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def mended(self: Any, args: Any, src_dict: Any, tgt_dict: Any) -> None:
        init(self, args, src_dict, tgt_dict)
        self.args = args

    return mended
