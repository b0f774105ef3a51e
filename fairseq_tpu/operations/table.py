"""The operations that a trace cannot take as they are, and what stands for each.

The probe runs the same rules on the host, and compares their result with the stock model's. A rule
that returns `NotImplemented` leaves its operation alone.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.convolution import glu
from fairseq_tpu.operations import extents, selection
from fairseq_tpu.operations.conditions import Conditions, asserted, calling_site, note_test
from fairseq_tpu.operations.names import NUMBERS, is_unread
from fairseq_tpu.operations.numbers import as_number, is_number
from fairseq_tpu.operations.one_device import OnOneDevice
from fairseq_tpu.operations.selection import counted_by, kept_of
from fairseq_tpu.xla.tracing import is_traced

_STOCK_TYPES = {stand_in: kind for kind, stand_in in NUMBERS.items()}
_WITHOUT_VALUES = {
    *("dim", "ndimension", "is_floating_point", "is_contiguous", "requires_grad_", "retain_grad"),
    *("register_hook", "__hash__", "__repr__", "__get__"),
}
_VIEWS = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_COUNTING = (Tensor.numel, Tensor.nelement, torch.numel)
_RULES: dict[Any, Callable[..., Any]] = {}


def _rule(*funcs: Any) -> Callable[[Any], Any]:
    """A rule is called with the mode, the operation, and the operation's arguments."""
    assert _RULES.keys().isdisjoint(funcs), "an operation can have only one rule"
    return lambda rule: _RULES.update(dict.fromkeys(funcs, rule)) or rule


_signature_of = functools.cache(inspect.signature)


def _has_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """torch has many spellings of one call, and a rule covers those that its signature takes."""
    if func not in _RULES or not args or kwargs.keys() & {"other", "mask"}:
        return False
    try:
        _signature_of(_RULES[func]).bind(None, func, *args, **kwargs)
    except TypeError:
        return False
    return True


class Rewrites(OnOneDevice):
    def __init__(self, device: torch.device, conditions: Conditions) -> None:
        super().__init__()
        self.device, self.conditions, self.is_trace = device, conditions, device.type == "xla"
        self.losses: list[Tensor] = []
        """Those whose `backward` was called."""
        self.failed_check = torch.zeros((), device=device)
        """The number under which `conditions` lists a check that has failed, or 0 if none has."""
        self.skips: Tensor | None = None
        """Whether a GPU would have skipped a branch that runs here."""

    def require(self, holds: Tensor) -> None:
        if not (self.is_trace or holds):
            raise UnsupportedError("selections of different lengths meet")
        number = self.conditions.number_of(calling_site())
        self.failed_check = torch.where(holds, self.failed_check, number)

    def divide(self, x: Tensor, count: Tensor) -> Tensor:
        """A branch may be there only to avoid 0 / 0."""
        return x / (count if self.skips is None else count + (self.skips & (count == 0)))

    def taken_in(self, value: Any) -> Any:
        """A tensor of the host becomes a constant of the graph."""
        is_constant = isinstance(value, Tensor) and not is_traced(value) and value.dim()
        return value.detach().to(self.device) if is_constant and self.is_trace else value

    def _is_on_device(self, value: Any) -> bool:
        """The probe runs on the host, so it marks the tensors that a trace would leave there."""
        if isinstance(value, torch.device):
            return value.type == self.device.type
        return isinstance(value, Tensor) and (
            is_traced(value) if self.is_trace else "on_host" not in vars(value)
        )

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        leaves = [_STOCK_TYPES.get(x, x) if isinstance(x, type) else x for x in leaves]
        stays_on_host = not any(map(self._is_on_device, leaves))
        name = getattr(func, "__name__", "")
        if name in extents.TAKE_SIZES:
            first = int(func is getattr(Tensor, name, None))
            leaves[first:] = map(extents.as_size, leaves[first:])
        leaves = leaves if stays_on_host else list(map(self.taken_in, leaves))
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        result: Any = NotImplemented
        if not stays_on_host and _has_rule(func, args, kwargs):
            result = _RULES[func](self, func, *args, **kwargs)
        if result is NotImplemented:
            takes_count = name in extents.TAKE_SIZES and any(
                counted_by(x) is not None for x in leaves
            )
            has_values = name not in _WITHOUT_VALUES or func in _VIEWS
            selects = takes_count or (has_values and any(map(kept_of, leaves)))
            result = self._on_selections(func, args, kwargs) if selects else func(*args, **kwargs)
        if isinstance(result, Tensor) and stays_on_host:
            vars(result).update({} if self.is_trace else {"on_host": True})
        elif isinstance(result, Tensor) and name != "__get__":
            vars(result).pop("on_host", None)
            extents.follow(func, leaves, structure, result)
            note_test(name, args, result)
        return result

    def _on_selections(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_legacy = {kwargs.get("size_average"), kwargs.get("reduce")} != {None}
        if kwargs.get("reduction", "none") != "none" and not (is_legacy or func is F.ctc_loss):
            with self:
                return selection.reduced_loss(func, *args, **kwargs)
        if func is Tensor.__setitem__:
            self._on_selections(_assign_, args, kwargs)
            return None
        if getattr(func, "__name__", "") not in extents.TAKE_SIZES:  # A length is just a number.
            args, kwargs = pytree.tree_map(_as_plain_number, (args, kwargs))
        return selection.apply(func, args, kwargs, self.require, self.divide)


def _as_plain_number(value: Any) -> Any:
    return value if counted_by(value) is None else value.clone()


def _assign_(x: Tensor, index: Any, value: Any) -> Tensor:
    masked = selection.under_mask(x, index)
    if not (masked and selection.assign(*masked, value, None)):
        x[index] = value
    return x


@_rule(Tensor.item, Tensor.tolist)
def _number(mode: Rewrites, func: Any, x: Tensor) -> Any:
    is_one = func is Tensor.item or x.dim() == 0
    return as_number(x) if is_one and is_unread(x) and not kept_of(x) else NotImplemented


@_rule(Tensor.__index__, Tensor.__int__)
def _size(mode: Rewrites, func: Any, x: Tensor) -> Any:
    return extents.as_size(x) if extents.is_extent(x) else NotImplemented


@_rule(Tensor.__bool__)
def _branch(mode: Rewrites, func: Any, x: Tensor) -> Any:
    site, conditions = calling_site(), mode.conditions
    value: Any = asserted(site)
    if value is not None and mode.is_trace:
        mode.require(x.reshape(()).bool() == value)
    elif value is None and (value := vars(x).get("has_work_if")) is not None:
        conditions.kept[site], skips = bool(value), x.bool().ne(bool(value))
        mode.skips = skips if mode.skips is None else mode.skips | skips
        if "by_threshold" in vars(x):
            conditions.thresholds.add(site)
        if is_number(x) and not mode.is_trace:  # The stock model tests a Python number, unseen.
            conditions.seen[site].add(bool(x))
        if mode.is_trace and conditions.has_only_idled(site):
            return NotImplemented
        if mode.is_trace and conditions.is_unproven(site):
            mode.require(~skips)
    else:
        return NotImplemented
    return value


@_rule(Tensor.div, Tensor.__truediv__, torch.div)
def _quotient(mode: Rewrites, func: Any, x: Any, y: Any, **options: Any) -> Any:
    by_count = isinstance(y, Tensor) and not (y.dim() or options or kept_of(x))
    return mode.divide(x, y) if by_count else NotImplemented


@_rule(Tensor.backward)
def _backward(mode: Rewrites, func: Any, loss: Tensor, **options: Any) -> None:
    if options["gradient"] is not None or options["inputs"] is not None:
        raise UnsupportedError("it gives `backward` a gradient or inputs")
    mode.losses.append(loss.float().reshape(()).clone())


@_rule(Tensor.grad.__get__)  # type: ignore[union-attr]
def _gradient(mode: Rewrites, func: Any, x: Tensor) -> None:
    if mode.losses:
        raise UnsupportedError(
            "it uses a gradient, which exists only once all forward passes are over"
        )


@_rule(Tensor.size, Tensor.shape.__get__, *_COUNTING)  # type: ignore[attr-defined]
def _shape(mode: Rewrites, func: Any, x: Tensor, dim: int | None = None) -> Any:
    if kept_of(x) is None:
        return NotImplemented
    shape = selection.shape_of(x)
    if func in _COUNTING:
        with mode:
            return shape[0] if len(shape) == 1 else math.prod(shape)
    return shape if dim is None else shape[dim]


@_rule(Tensor.__getitem__, Tensor.__setitem__)
def _index(mode: Rewrites, func: Any, x: Tensor, index: Any, *value: Any) -> Any:
    def static(entry: Any) -> Any:
        is_list = isinstance(entry, list) and entry and all(isinstance(n, int) for n in entry)
        if isinstance(entry, slice):
            return extents.as_size(entry)
        return mode.taken_in(torch.tensor(entry)) if is_list else entry

    index = tuple(map(static, index)) if isinstance(index, tuple) else static(index)
    if masked := selection.under_mask(x, index):
        if not value:
            return selection.select(*masked)
        if selection.assign(*masked, value[0], mode.require):
            return None
    if (
        isinstance(index, tuple)
        and "is_each_row" in getattr(index[0], "__dict__", ())
        and not value
        and x.dim() == len(index) == 2
        and kept_of(index[1])
    ):
        with mode:
            return x.gather(1, index[1][:, None])[:, 0]
    if any(map(kept_of, pytree.tree_leaves((x, index, value)))):
        return mode._on_selections(func, (x, index, *value), {})
    return func(x, index, *value)


@_rule(Tensor.masked_select, torch.masked_select)
def _masked_select(mode: Rewrites, func: Any, x: Tensor, mask: Tensor) -> Any:
    x, mask = (x, mask) if x.shape == mask.shape else torch.broadcast_tensors(x, mask)
    return mode.call(Tensor.__getitem__, (x, mask), {})


@_rule(Tensor.nonzero, torch.nonzero, torch.where)
def _nonzero(mode: Rewrites, func: Any, x: Tensor, *others: Any, **options: Any) -> Any:
    if others or kept_of(x) or options.keys() - {"as_tuple"}:
        return NotImplemented
    return selection.places_of(x, func is torch.where or options.get("as_tuple", False))


@_rule(torch.arange)
def _arange(mode: Rewrites, func: Any, end: Any, *others: Any, **options: Any) -> Any:
    if others or (mask := counted_by(end)) is None:
        return NotImplemented
    places = selection.keep((mask.long().cumsum(0) - 1).to(options.get("dtype")), mask)
    vars(places)["is_each_row"] = True
    return places


@_rule(Tensor.var, Tensor.std, torch.var, torch.std)
def _spread(mode: Rewrites, func: Any, x: Tensor, dim: Any = None, **options: Any) -> Any:
    has_options = options or isinstance(dim, bool)  # `var(False)` gives `unbiased`.
    if not (kept := kept_of(x)) or has_options or dim not in (None, kept.axis):
        return NotImplemented
    with mode:
        count: Any = x.numel() if dim is None else x.size(dim)
        variance = (x - x.mean(dim, keepdim=True)).square().sum(dim) / (count - 1).clamp(min=0)
        return variance if func.__name__ == "var" else variance.sqrt()


@_rule(torch.cat)
def _cat(mode: Rewrites, func: Any, tensors: Any, dim: int = 0, **options: Any) -> Any:
    along_selections = any(map(kept_of, tensors)) and not options
    found = selection.joined(tensors, dim) if along_selections else None
    return NotImplemented if found is None else found


@_rule(torch.tensor, torch.as_tensor, Tensor.new_tensor, Tensor.new)
def _constant(mode: Rewrites, func: Any, *args: Any, **options: Any) -> Any:
    *like, data = args
    if not mode.is_trace or kept_of(data) or (func is Tensor.new and not isinstance(data, list)):
        return NotImplemented
    dtype = options.get("dtype") or (like[0].dtype if like else None)
    if any(is_traced(x) for x in pytree.tree_leaves(data)):
        return (data if isinstance(data, Tensor) else torch.stack(list(data))).detach().to(dtype)
    return mode.taken_in(torch.tensor(data, dtype=dtype)[None])[0]


@_rule(torch.rand, torch.rand_like, Tensor.uniform_, torch.bernoulli, Tensor.bernoulli)
@_rule(Tensor.bernoulli_, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, Tensor.normal_)
@_rule(F.feature_alpha_dropout, F.gumbel_softmax, torch.randn, torch.randn_like)
def _draw(mode: Rewrites, func: Any, *args: Any, **options: Any) -> Any:
    """In bf16, torch_xla draws one of only 128 values, which would round a rate."""
    if not args or (options.get("dtype") or getattr(args[0], "dtype", None)) != torch.bfloat16:
        return NotImplemented
    options = {name: x for name, x in options.items() if x is not torch.bfloat16}
    with mode:
        first = args[0].to(torch.float32, copy=True) if isinstance(args[0], Tensor) else args[0]
        drawn = func(first, *args[1:], **options)
        if func in (torch.rand, torch.rand_like, Tensor.uniform_) and len(args) == 1:
            drawn = drawn.clamp(max=1 - 2**-8)  # It must not round up to 1.
        in_place = options.get("inplace") or func.__name__.endswith("_")
        return args[0].copy_(drawn) if in_place else drawn.bfloat16()


@_rule(Tensor.cpu)
def _stay(mode: Rewrites, func: Any, x: Tensor) -> Tensor:
    return x


@_rule(F.glu)
def _glu(mode: Rewrites, func: Any, input: Tensor, dim: int = -1) -> Tensor:
    """Its gradient would run on the host."""
    with mode:
        return glu(input, dim)


@_rule(torch.conv_tbc)
def _conv_tbc(
    mode: Rewrites, func: Any, x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0
) -> Any:
    return F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, pad).permute(2, 0, 1)
