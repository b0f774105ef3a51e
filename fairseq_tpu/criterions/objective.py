"""What the trainer needs of a criterion."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fairseq_tpu.modules.static_model import StaticModel


class Objective:
    statistics: tuple[str, ...] = ("loss", "sample_size", "ntokens", "nsentences")
    """The keys of the stock criterion's logging output. Each is summed over batches."""
    details: tuple[str, ...] = ()
    """Further outputs that validation reads, for `host_statistics`."""
    masked_lm = False
    sums_rows = True
    """Whether an example's part in the loss may be the same in any batch. The probe checks that."""
    logs = False
    """Whether it returns the criterion's whole logging output, as `logged`."""
    stock_is_static = False
    """Whether the stock criterion's forward can be traced, if a subclass calls it."""
    calls: tuple[str, ...] = ()
    """The methods of its model's class that a subclass may replace, since it goes through them."""
    task: Any = None
    """The task, if its own `train_step` computes the loss."""

    def __init__(self, criterion: Any, model: Any) -> None:
        self.criterion = criterion

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """One replica's details, and the statistics that `batch` lacks."""
        raise NotImplementedError

    def run(self, model: Any, sample: Any, updates: int) -> Any:
        """The code that it stands for, on a stock batch: the loss, the sample size and the log."""
        return self.criterion(model, sample)

    def note_stock_log(self, sample_size: float, logged: dict[str, Any], rows: int) -> None:
        """What the stock criterion has made of a batch in the probe."""

    def logging_outputs(self, sums: dict[str, float], batches: int) -> list[dict[str, Any]]:
        """An entry with every key for each batch: some criteria divide by their number."""
        return [sums, *[dict.fromkeys(sums, 0)] * (batches - 1)]

    def host_statistics(self, sample: Any, details: Sequence[Tensor]) -> dict[str, Any]:
        """What only the host can count in a validation batch, such as edit distances."""
        return {}
