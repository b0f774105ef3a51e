"""The entries of a task's batches beside its tokens, and how each is padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fairseq_tpu.batching.padding import pad_to
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.tasks.source import Sample


def flattened(sample: Sample) -> dict[str, Any]:
    inputs = {f"net_input.{name}": value for name, value in sample["net_input"].items()}
    return inputs | {f"sample.{name}": value for name, value in sample.items()}


@dataclass(frozen=True)
class Extra:
    empty: np.ndarray
    """A number, or a tensor without rows."""
    field: int | None = None
    """The field whose columns its second axis has."""
    fill: Any = 0

    @classmethod
    def of(cls, values: list[Any], sizes: list[tuple[int, ...]], pad: int) -> "Extra | None":
        """From its values in a few batches, and their rows and widths. None if it has no form."""
        if all(isinstance(value, int | float) for value in values):
            return cls(np.zeros((), np.float32))
        pairs = list(zip(values, sizes, strict=True))
        if not all(torch.is_tensor(x) and x.shape[:1] == size[:1] for x, size in pairs):
            return None
        empty = values[0].numpy()[:0]
        for field in reversed(range(len(sizes[0]) - 1)):
            if all(x.shape[1:2] == (size[1 + field],) for x, size in pairs):
                fill = {"i": pad, "b": bool(values[-1][-1, -1].any())}.get(empty.dtype.kind, 0)
                return cls(empty[:, :0], field, fill)
        return cls(empty) if len({x.shape[1:] for x in values}) == 1 else None

    def padded(self, value: Any, shape: Shape) -> np.ndarray:
        found = self.empty if value is None else np.asarray(value, self.empty.dtype)
        if not found.ndim:
            return found
        if self.field is None:
            return pad_to(found, (shape.rows, *found.shape[1:]), self.fill)
        length = shape.lengths[self.field]
        return pad_to(found[:, :length], (shape.rows, length, *found.shape[2:]), self.fill)
