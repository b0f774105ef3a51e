"""Where in a user's code something has gone wrong."""

import traceback

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.foreign import is_foreign_file
from fairseq_tpu.xla.tracing import HostReadError


def users_line(error: BaseException | None = None) -> str | None:
    """The innermost line of theirs that has led to `error`, or to this call."""
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    frame = next((own for own in reversed(frames) if is_foreign_file(own.filename)), None)
    return frame and f"{frame.filename}:{frame.lineno} (`{frame.line}`)"


def explained(error: HostReadError) -> UnsupportedError:
    if (line := users_line(error.cause)) is None or not is_foreign_file(error.line.split(":")[0]):
        called = f", called from {line}," if line else ""
        return UnsupportedError(f"fairseq's own code{called} {error.what}, at {error.line}")
    return UnsupportedError(
        f"{line} {error.what}. Keep values in tensors of a fixed shape: torch.where in place of "
        "`if`, and a product with the mask in place of selecting by it"
    )
