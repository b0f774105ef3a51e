"""Where in a user's code something has gone wrong."""

import os
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

import fairseq_tpu
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.user_code.foreign import is_foreign_file
from fairseq_tpu.xla.tracing import HostReadError

_PACKAGE = os.path.join(fairseq_tpu.__path__[0], "training", "")

Returned = TypeVar("Returned")


def users_line(error: BaseException | None = None) -> str | None:
    """The innermost line of theirs that has led to `error`, or to this call."""
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    # What has started the command is foreign too, and not at fault.
    ours = next((n for n, entry in enumerate(frames) if entry.filename.startswith(_PACKAGE)), 0)
    frame = next(
        (entry for entry in reversed(frames[ours:]) if is_foreign_file(entry.filename)), None
    )
    return frame and f"{frame.filename}:{frame.lineno} (`{frame.line}`)"


def explained(error: HostReadError) -> UnsupportedError:
    if (line := users_line(error.cause)) is None:
        return UnsupportedError(f"fairseq's own {Path(error.frame.filename).stem} {error.what}")
    return UnsupportedError(
        f"{line} {error.what}. Keep values in tensors of a fixed shape: torch.where in place of "
        "`if`, and a product with the mask in place of selecting by it"
    )


class Outputs(TorchFunctionMode):
    """Keeps what each operation on a line of the user's gives."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[tuple[str, Any]] = Counter()
        self._kept: dict[tuple[str, Any, int], Tensor] = {}

    def around(self, work: Callable[[], Returned]) -> Callable[[], Returned]:
        def recorded() -> Returned:
            with self:
                return work()

        return recorded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad and (line := users_line()):
            self._calls[line, func] += 1
            self._kept[line, func, self._calls[line, func]] = result.detach().clone()
        return result

    def first_line_unlike(self, other: "Outputs") -> str | None:
        """Among the results that have one shape in both."""
        for key, ours in self._kept.items():
            theirs = other._kept.get(key, ours)
            if theirs.shape == ours.shape and (theirs - ours).norm() > 1e-4 * ours.norm():
                return key[0]
        return None
