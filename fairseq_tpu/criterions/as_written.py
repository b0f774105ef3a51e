"""A criterion that we have not read, run as it is written.

The probe finds out what padding it can take. A device without examples gets a stand-in batch, and a
weight of zero.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.numbers import as_number
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.patches import replaced

SAMPLE = "sample."
"""Before the name of a further entry of the stock batch."""
_FREE_TO_CHANGE = ("src_tokens", "prev_output_tokens")


class _Sample(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        raise UnsupportedError(
            f"it reads sample[{key!r}], which a compiled batch lacks: that holds numbers and, "
            "without --pack, tensors with an entry for each row"
        )


def _sample_of(batch: dict[str, Tensor]) -> _Sample:
    sample = _Sample({k.removeprefix(SAMPLE): v for k, v in batch.items() if k.startswith(SAMPLE)})
    sample.update({name: batch[name] for name in ("target", "target_lengths") if name in batch})
    sample["net_input"] = net_input(batch) or {"source": batch.get("source")}
    sample.update({name: as_number(batch[name]) for name in ("ntokens", "nsentences")})
    return sample


def _tensors_of(sample: dict[str, Any]) -> dict[str, tuple[Tensor, int]]:
    """With their versions."""
    entries = {**sample, **sample["net_input"]}
    return {name: (x, x._version) for name, x in entries.items() if isinstance(x, Tensor)}


def _changed_tokens(given: dict[str, tuple[Tensor, int]], sample: Any) -> dict[str, Tensor]:
    """Of a sample that is passed on to a base class, whose other entries have shaped the batch."""
    changed = {}
    for name, (tensor, version) in _tensors_of(sample).items():
        old, old_version = given.get(name, (tensor, version))
        if tensor is not old or version != old_version:
            if name not in _FREE_TO_CHANGE or tensor.shape != old.shape:
                raise UnsupportedError(
                    f"it changes the sample's {name!r} for its base class; do that in the data set"
                )
            changed[name] = tensor
    return changed


class AsWritten(Objective):
    statistics = ("loss", "sample_size")
    logs = True

    def __init__(self, criterion: Any, model: Any, parent: tuple[type, Objective] | None) -> None:
        """`parent` is a base class whose forward cannot be traced, with its objective."""
        super().__init__(criterion, model)
        self._parent = parent
        self.details = parent[1].details if parent else ()
        self._row_counts: set[str | None] = set()
        """The logged keys that hold the number of rows. None stands for the sample size."""

    def note_stock_log(self, sample_size: float, logged: dict[str, Any], rows: int) -> None:
        values: dict[Any, Any] = dict(logged)
        values[None] = sample_size
        self._row_counts |= {
            k for k, x in values.items() if isinstance(x, int | float) and x == rows
        }

    def _without_filler(self, key: str | None, value: Any, batch: dict[str, Tensor]) -> Any:
        """Most criteria log `target.size(0)`, and that alone should not cost them a layout."""
        rows = next(
            (len(batch[name]) for name in ("target", "src_tokens", "source") if name in batch), None
        )
        counts_rows = key in self._row_counts and isinstance(value, int | float)
        return as_number(batch["nsentences"].long()) if counts_rows and value == rows else value

    def host_statistics(self, sample: Any, details: Sequence[Tensor]) -> dict[str, Any]:
        return self._parent[1].host_statistics(sample, details) if self._parent else {}

    @contextlib.contextmanager
    def _with_static_parent(
        self, model: StaticModel, batch: dict[str, Tensor], scores: dict[str, Tensor]
    ) -> Iterator[_Sample]:
        given = _tensors_of(own := _sample_of(batch))

        def forward(criterion: Any, root: Any, sample: Any, reduce: bool = True) -> Any:
            assert self._parent is not None
            if root is not model.root:
                raise UnsupportedError("it gives its base class another model; score that itself")
            scores.update(batch | self._parent[1](model, batch | _changed_tokens(given, sample)))
            logged = {name: scores[name].detach() for name in self._parent[1].statistics}
            return scores["loss"], as_number(scores["sample_size"]), logged

        with contextlib.ExitStack() as stack:
            if self._parent is not None:
                stack.enter_context(replaced(self._parent[0], "forward", forward))
            smoothed = LabelSmoothedCrossEntropyCriterion
            stack.enter_context(replaced(smoothed, "compute_accuracy", _accuracy))
            yield own

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Any]:
        scores: dict[str, Tensor] = {}
        with self._with_static_parent(model, batch, scores) as sample:
            loss, size, logged = self.criterion(model.root, sample)
        real = batch["real"] > 0
        return {
            **{name: scores[name] for name in self.details},
            "loss": torch.where(real, loss.float().reshape(()), 0.0),
            "sample_size": real.float() * self._without_filler(None, size, batch),
            "logged": {key: self._without_filler(key, x, batch) for key, x in logged.items()},
        }


def _accuracy(criterion: Any, model: Any, net_output: Any, sample: Any) -> tuple[Tensor, Tensor]:
    """fairseq's selects by a mask."""
    scores, target = criterion.get_lprobs_and_target(model, net_output, sample)
    counted = target != criterion.padding_idx
    return ((scores.argmax(dim=1) == target) & counted).sum(), counted.sum()
