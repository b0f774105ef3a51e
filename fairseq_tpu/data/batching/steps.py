"""What an epoch holds: at each step, one batch for each replica. How it is laid out comes later."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_tpu.data.batching.shapes import Shape

NO_EXAMPLES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Batch:
    examples: np.ndarray
    rows: np.ndarray | None
    """In a packed batch, the row of each example, ascending."""

    def __len__(self) -> int:
        return len(self.examples)


class Steps:
    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, step: int) -> list[Batch]:
        """One for each replica. Near the end of an epoch, some may be empty."""
        raise NotImplementedError

    def examples_from(self, step: int) -> np.ndarray:
        """What is left once the steps before this one are done, ascending."""
        raise NotImplementedError

    def shape(self, step: int) -> Shape | None:
        """The one that the batches were made for, if there is one."""
        return None

    def examples_in(self, steps: range) -> np.ndarray:
        return np.concatenate([batch.examples for step in steps for batch in self.batches(step)])


@dataclass(frozen=True)
class StockSteps(Steps):
    """fairseq's batches, which the replicas take in turn."""

    in_order: Sequence[np.ndarray]
    replicas: int

    def __len__(self) -> int:
        return -(-len(self.in_order) // self.replicas)

    def batches(self, step: int) -> list[Batch]:
        taken = list(self.in_order[step * self.replicas : (step + 1) * self.replicas])
        taken += [NO_EXAMPLES] * (self.replicas - len(taken))
        return [Batch(np.asarray(examples, np.int64), None) for examples in taken]

    def batches_from(self, step: int) -> list[np.ndarray]:
        return [batch for batch in self.in_order[step * self.replicas :] if len(batch)]

    def examples_from(self, step: int) -> np.ndarray:
        return np.sort(np.concatenate([NO_EXAMPLES, *self.batches_from(step)]))
