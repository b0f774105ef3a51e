"""`x[mask]` keeps all its rows, and carries the mask to whatever is made of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.operations.laws import COUNT, Law, Operand, Outcome, filled, law_of
from fairseq_tpu.operations.numbers import as_number

_RANDOM = (F.dropout, torch.rand_like, torch.randn_like, Tensor.uniform_, Tensor.normal_)
"""No trial can show that these treat each row alone."""
_HARMLESS = 0.5
"""In the other rows, so that no NaN of theirs reaches a gradient. As an index, it is 0."""

Require = Callable[[Tensor], None]


class Kept(NamedTuple):
    mask: Tensor
    axis: int


def kept_of(value: Any) -> Kept | None:
    return vars(value).get("kept") if isinstance(value, Tensor) else None


def counted_by(value: Any) -> Tensor | None:
    """The mask, if it is the length of a selection."""
    return vars(value).get("counts") if isinstance(value, Tensor) else None


def keep(x: Tensor, mask: Tensor, axis: int = 0) -> Tensor:
    vars(x)["kept"] = Kept(mask, axis)
    return x


def _count(mask: Tensor) -> Tensor:
    if "count" not in vars(mask):  # One object, so that equal shapes compare without a read.
        vars(mask)["count"] = as_number(mask.sum())
        vars(vars(mask)["count"]).update(counts=mask, has_work_if=True)
    return vars(mask)["count"]


def shape_of(x: Tensor) -> tuple[Any, ...]:
    mask, axis = vars(x)["kept"]
    return tuple(_count(mask) if n == axis else size for n, size in enumerate(x.shape))


def _flat(mask: Tensor) -> Tensor:
    """The same object each time, so that selections by one mask need no lining up."""
    if vars(mask).get("flat_at") != mask._version:
        vars(mask).update(flat_at=mask._version, flat=mask.flatten().clone())
    return vars(mask)["flat"]


def _first(x: Tensor, rows: int) -> Tensor:
    """So many rows of a selection, those that are selected first."""
    mask, axis = vars(x)["kept"]
    places = torch.arange(len(mask), dtype=torch.int32, device=mask.device)
    return x.index_select(axis, torch.where(mask, places, places + len(mask)).argsort()[:rows])


def _lined_up(leaves: list[Any], require: Require) -> tuple[list[Any], Tensor]:
    """Selections meet row by row, also where their masks differ."""
    found = (kept.mask if (kept := kept_of(x)) else counted_by(x) for x in leaves)
    first, *others = {id(mask): mask for mask in found if mask is not None}.values()
    if not others:
        return leaves, first
    require(torch.stack([_count(first) == _count(mask) for mask in others]).all())
    rows = min(map(len, (first, *others)))
    mask = torch.arange(rows, device=first.device) < _count(first)
    return [keep(_first(x, rows), mask, k.axis) if (k := kept_of(x)) else x for x in leaves], mask


def apply(func: Any, args: Any, kwargs: Any, require: Require, divide: Any) -> Any:
    """An operation on selections, or one that makes a tensor of a selection's length."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    name, target = getattr(func, "__name__", ""), leaves[0]
    in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
    in_place = in_place or name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
    if in_place and (kept := kept_of(target)):
        leaves = [_like(x, kept.mask, require) if kept_of(x) else x for x in leaves]
    leaves, mask = _lined_up(leaves, require)

    def described(x: Any) -> Any:
        if not isinstance(x, Tensor) or counted_by(x) is not None:
            return COUNT if isinstance(x, Tensor) else x
        return Operand(tuple(x.shape), x.dtype, (kept_of(x) or (None, None))[1])

    if func in _RANDOM and (kept := kept_of(target)):
        law: Law | None = Law(None, [Outcome("blocks", kept.axis)])
    else:
        law = law_of(func, list(map(described, leaves)), structure)
    refusal = UnsupportedError(
        f"`{name.strip('_')}` needs to know which rows a mask has selected; keep all rows, and "
        "mask its input or its result"
    )
    if law is None:
        raise refusal

    def given(x: Any) -> Any:
        if (kept := kept_of(x)) and not law.gives_views:
            return filled(x, kept.axis, mask, _HARMLESS if law.fill is None else law.fill)
        return x if counted_by(x) is None else len(mask)

    def taken(x: Tensor, outcome: Outcome) -> Tensor:
        if outcome.how in ("same", "mean"):
            return x if outcome.how == "same" else divide(x * len(mask), _count(mask))
        if x.size(outcome.axis) != outcome.times * len(mask):  # As after a slice beyond the trials.
            raise refusal
        return keep(x, outcome.spread(mask), outcome.axis)

    args, kwargs = pytree.tree_unflatten(list(map(given, leaves)), structure)
    results, form = pytree.tree_flatten(func(*args, **kwargs))
    if in_place and kept_of(target) and results[0] is not target:
        results = [target.copy_(results[0])]
    return pytree.tree_unflatten(list(map(taken, results, law.outcomes)), form)


def _like(x: Tensor, mask: Tensor, require: Require) -> Tensor:
    """A selection, with its rows at the places of another mask."""
    x_mask, axis = vars(x)["kept"]
    if x_mask is mask:
        return x
    require(_count(x_mask) == _count(mask))
    places = (mask.int().cumsum(0, dtype=torch.int32) - 1).clamp(0, len(x_mask) - 1)
    return keep(_first(x, len(x_mask)).index_select(axis, places), mask, axis)


def under_mask(x: Tensor, index: Any) -> tuple[Tensor, Tensor, int] | None:
    """If `index` has one mask and no other tensor: a view of `x`, the mask, and its first axis."""
    index = index if isinstance(index, tuple) else (index,)
    tensors = [n for n, entry in enumerate(index) if isinstance(entry, Tensor | list)]
    mask: Any = index[tensors[0]] if len(tensors) == 1 else None
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim()):
        return None

    def with_slices(each: slice) -> Any:
        return (*index[: tensors[0]], *[each] * mask.dim(), *index[tensors[0] + 1 :])

    axis = torch.empty(x.shape, device="meta")[with_slices(slice(0))].shape.index(0)
    if (outer := kept_of(x)) or kept_of(mask):  # A selection from a selection.
        if not (outer and axis == 0 == outer.axis and (inner := kept_of(mask)) and not inner.axis):
            return None
        if inner.mask is not outer.mask:
            return None
        cached = vars(mask).setdefault("within", {})
        mask = cached.setdefault(mask._version, filled(mask, 0, outer.mask, 0))
    return x[with_slices(slice(None))], mask, axis


def select(view: Tensor, mask: Tensor, axis: int) -> Tensor:
    return keep(view.flatten(axis, axis + mask.dim() - 1).clone(), _flat(mask), axis)


def assign(view: Tensor, mask: Tensor, axis: int, value: Any, require: Any) -> bool:
    """Returns False for a value that has a row for each place, and is no selection."""
    after = view.dim() - axis - mask.dim()
    if kept := kept_of(value):
        value = _like(value, _flat(mask), require).unflatten(kept.axis, mask.shape)
    elif isinstance(value, Tensor) and any(size > 1 for size in value.shape[: value.dim() - after]):
        return False
    view.copy_(torch.where(mask[(..., *[None] * after)], value, view))
    return True


def places_of(mask: Tensor, as_tuple: bool = False) -> Any:
    """`nonzero`."""
    axes = (torch.arange(size, device=mask.device) for size in mask.shape)
    grids = [x.flatten() for x in torch.meshgrid(*axes, indexing="ij")]
    flat = _flat(mask if mask.dtype == torch.bool else mask != 0)
    return tuple(keep(x, flat) for x in grids) if as_tuple else keep(torch.stack(grids, 1), flat)


def joined(tensors: Any, dim: int = 0) -> Tensor | None:
    """`cat`, if it is along the selections' axis."""
    axis, kept = dim % tensors[0].dim(), list(map(kept_of, tensors))
    if any(selection and selection.axis != axis for selection in kept):
        return None
    masks = [
        selection.mask if selection else x.new_ones(x.size(axis), dtype=torch.bool)
        for x, selection in zip(tensors, kept, strict=True)
    ]
    return keep(torch.cat(list(tensors), axis), torch.cat(masks), axis)


def reduced_loss(func: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A loss function as its terms and then their sum, both of which a selection supports."""
    reduction = kwargs["reduction"]
    each = func(input, target, *args, **kwargs | {"reduction": "none"})
    if reduction != "mean":
        return each.sum() / input.size(0) if reduction == "batchmean" else each.sum()
    if "ignore_index" not in kwargs or target.is_floating_point():
        return each.mean()
    counted, weight = target != kwargs["ignore_index"], kwargs.get("weight")
    return each.sum() / (counted if weight is None else counted * weight[target * counted]).sum()
