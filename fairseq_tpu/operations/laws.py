"""Find out how an operation treats the rows of a selection, by trying it on made-up rows.

It runs once on some rows, and once on those with others between them. A law says how the first
result follows from the second.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

COUNT = "the number of rows"
_KEPT = torch.tensor([False, True, True, False, True, False, True])
_FILLS = (None, -math.inf, math.inf, 0, 1)
_RANGES = [((0, 1), (0, 1)), ((-2, -1), (1, 2)), ((1, 2), (-2, -1)), ((-2, 2), (-2, 2))]
"""Of the kept rows' values and of the others'. Above 0.5, an integer is 1 and a flag is set."""


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int | None
    """That of the selection."""


class Outcome(NamedTuple):
    how: str
    """`same`; a `mean` over all rows; or an axis that has the rows in `blocks` or in `tiles`."""
    axis: int = 0
    times: int = 1

    def spread(self, mask: Tensor) -> Tensor:
        if self.times == 1:
            return mask
        tiles = mask.expand(self.times, -1)
        return (tiles.t() if self.how == "blocks" else tiles).flatten()


class Law(NamedTuple):
    fill: float | None
    """What the other rows have to hold, if it matters."""
    outcomes: list[Outcome]
    gives_views: bool = False


def filled(x: Tensor, axis: int, mask: Tensor, fill: float) -> Tensor:
    if not x.is_floating_point():
        least, most = (0, 1) if x.dtype == torch.bool else (-(2**31), 2**31 - 1)
        fill = int(min(max(fill, least), most))
    along = mask.reshape([-1 if n == axis else 1 for n in range(x.dim())])
    return torch.where(along, x, torch.full_like(x, fill))


def _made_up(operand: Operand, within: tuple[int, int], rng: np.random.Generator) -> Tensor:
    shape = [len(_KEPT) if n == operand.axis else size for n, size in enumerate(operand.shape)]
    values = torch.from_numpy(np.resize(rng.uniform(*within, 4099).astype(np.float32), shape))
    return values if operand.dtype.is_floating_point else (values > 0.5).to(operand.dtype)


def _operands(leaves: list[Any], ranges: Any, fill: float | None) -> Iterator[tuple[Any, Any]]:
    """Each with the other rows, and without."""
    rng = np.random.default_rng(0)
    for leaf in leaves:
        if not isinstance(leaf, Operand):
            leaf = torch.device("cpu") if isinstance(leaf, torch.device) else leaf
            yield (len(_KEPT), int(_KEPT.sum())) if leaf is COUNT else (leaf, leaf)
        elif leaf.axis is None:
            yield (values := _made_up(leaf, (0, 1), rng)), values.clone()
        else:
            kept, others = (_made_up(leaf, within, rng) for within in ranges)
            # A huge integer might be taken for a size.
            most = math.inf if kept.is_floating_point() else 64
            whole = filled(kept, leaf.axis, _KEPT, min(max(fill or 0, -most), most))
            whole = whole + filled(others, leaf.axis, ~_KEPT, 0) if fill is None else whole
            yield whole, kept.index_select(leaf.axis, _KEPT.nonzero()[:, 0])


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-3, 1e-3, True)


def _outcomes(whole: Any, part: Any) -> set[Outcome]:
    if not (isinstance(whole, Tensor) and whole.dim() == part.dim()):
        return set()
    if not (axes := [n for n in range(whole.dim()) if whole.size(n) != part.size(n)]):
        results = {"same": whole, "mean": whole / _KEPT.double().mean()}
        return {Outcome(how) for how, x in results.items() if _close(x, part)}
    tried = (Outcome(x, axes[0], whole.size(axes[0]) // len(_KEPT)) for x in ("blocks", "tiles"))
    return {
        x
        for x in tried
        if _close(whole.index_select(x.axis, x.spread(_KEPT).nonzero()[:, 0]), part)
    }


def _try(func: Any, leaves: list[Any], structure: Any, fill: float | None) -> Law | None:
    def run(operands: Any) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(operands, structure)
        return pytree.tree_leaves(func(*args, **kwargs))

    found: list[set[Outcome]] = []
    for ranges in _RANGES:
        with_others, alone = zip(*_operands(leaves, ranges, fill), strict=True)
        parts = wholes = []
        with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError):
            parts = run(alone)  # If it fails, the operation does not take such values.
            wholes = run(with_others)
        if parts:
            now = list(map(_outcomes, wholes, parts)) if len(wholes) == len(parts) else [set()]
            found = list(map(set.intersection, now, found or now))
            if not all(found):
                return None
            given = {x.data_ptr() for x in alone if isinstance(x, Tensor)}
            gives_views = parts[0].untyped_storage().data_ptr() in given and not parts[0]._version
    chosen = [min(sorted(outcomes), key=lambda x: x.how == "mean") for outcomes in found]
    return Law(fill, chosen, gives_views) if found else None


_known: dict[tuple[Any, str], Law | None] = {}


def law_of(func: Any, leaves: list[Any], structure: Any) -> Law | None:
    """`leaves` are the flattened arguments, with an `Operand` for each tensor."""
    if (key := (func, repr((leaves, structure)))) not in _known:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            laws = (_try(func, leaves, structure, fill) for fill in _FILLS)
            _known[key] = next(filter(None, laws), None)
    return _known[key]
