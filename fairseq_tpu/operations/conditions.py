"""Branches on a tensor's value, of which a graph can hold only one side.

An assertion keeps the side that does not raise, and a test such as `mask.any()` the side that does
the work. Unless the probe has seen that side give the other's result, the graph checks the value.
"""

import dis
import functools
import linecache
import sys
from collections import defaultdict
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_tpu.errors import FailedCheck
from fairseq_tpu.user_code.foreign import is_foreign_file

Site = tuple[CodeType, int]
"""And the offset of the instruction."""

_TESTS = {"any": True, "all": False}
_TESTS_OF_ZERO = {"gt": True, "ne": True, "eq": False, "le": False}


def calling_site() -> Site:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("fairseq_tpu.", "torch.overrides")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def line_at(site: Site) -> str:
    code, offset = site
    path, number = code.co_filename, next(n for _, end, n in code.co_lines() if offset < end)
    return f"{path}:{number} (`{linecache.getline(path, number or 0).strip()}`)"


@functools.cache
def asserted(site: Site) -> bool | None:
    """The value that the test must have, if the other one leads straight to a `raise`."""
    code = [x for x in dis.get_instructions(site[0]) if x.opname not in ("EXTENDED_ARG", "TO_BOOL")]
    jump, *following = (x for x in code if x.offset >= site[1])
    if not jump.opname.startswith("POP_JUMP"):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    for value, start in ((jumps_if, jump.argval), (not jumps_if, following[0].offset)):
        ends = (x.opname for x in code if x.offset >= start)
        if next(x for x in ends if "JUMP" in x or "RETURN" in x or "RAISE" in x) == "RAISE_VARARGS":
            return not value
    return None


def note_test(name: str, args: Any, result: Tensor) -> None:
    """Mark a result in its `vars`, for when Python branches on it.

    `has_work_if` is the value that means "there is something to do", such as True for `any()`.
    `by_threshold` says that it comes from comparing values by size, as in `(x > 0).any()`.
    """
    name, marks = name.strip("_"), vars(result)
    given = vars(args[0]) if args and isinstance(args[0], Tensor) else {}
    compares = name in ("gt", "ge", "lt", "le") and result.dim()
    if compares or (given.get("by_threshold") and not result.is_floating_point()):
        marks["by_threshold"] = True
    if result.dim():
        return
    if name in _TESTS:
        marks["has_work_if"] = _TESTS[name]
    elif name in _TESTS_OF_ZERO and args and isinstance(args[-1], int | float) and args[-1] == 0:
        marks["has_work_if"] = _TESTS_OF_ZERO[name]
        marks.update({"is_number": True} if "is_number" in given else {})
    elif name in ("invert", "logical_not", "item") and "has_work_if" in given:
        marks["has_work_if"] = given["has_work_if"] == (name == "item")


class Conditions:
    """What a job's probes and traces know of its branches."""

    def __init__(self) -> None:
        self.kept: dict[Site, bool] = {}
        self.seen: dict[Site, set[bool]] = defaultdict(set)
        """The values that the probe has met in the stock model."""
        self._checked: list[Site] = []
        self.thresholds: set[Site] = set()
        """Those that test a magnitude. On small values, their work may merely happen to be idle."""

    def is_unproven(self, site: Site) -> bool:
        """fairseq's own tests only save work."""
        return is_foreign_file(site[0].co_filename) and self.seen[site] <= {self.kept[site]}

    def has_only_idled(self, site: Site) -> bool:
        return (
            site in self.thresholds
            and is_foreign_file(site[0].co_filename)
            and self.seen[site] == {not self.kept[site]}
        )

    def number_of(self, site: Site) -> int:
        """Of a check, from 1."""
        if site not in self._checked:
            self._checked.append(site)
        return self._checked.index(site) + 1

    def require_all(self, failures: np.ndarray, sums_of_numbers: np.ndarray) -> None:
        """From each replica's failed checks."""
        for count, total in zip(failures[failures > 0], sums_of_numbers[failures > 0], strict=True):
            site = self._checked[round(total / count) - 1]
            advice = "; the graph holds only one side, so use torch.where" * (site in self.kept)
            raise FailedCheck(
                f"the condition at {line_at(site)} has failed on the devices{advice}. No "
                "checkpoint holds that update."
            )
