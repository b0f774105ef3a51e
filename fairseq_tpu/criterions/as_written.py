"""A criterion that we have not read, run as it is written.

The probe finds out what padding it can take. A device without examples gets a stand-in batch, and a
weight of zero.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.operations.numbers import as_number
from fairseq_tpu.patches import replaced

_FREE_TO_CHANGE = ("src_tokens", "prev_output_tokens")


class _Sample(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        raise UnsupportedError(f"it reads sample[{key!r}], which this task's padded batches lack")


def _sample_of(batch: dict[str, Any]) -> Any:
    if "sample" in batch:
        return batch["sample"]
    sample = _Sample({name: batch[name] for name in ("target", "target_lengths") if name in batch})
    sample["net_input"] = net_input(batch) or {"source": batch.get("source")}
    sample.update({name: as_number(batch[name]) for name in ("ntokens", "nsentences")})
    return sample


def _tensors_of(sample: dict[str, Any]) -> dict[str, tuple[Tensor, int]]:
    """With their versions."""
    entries = {**sample, **sample.get("net_input", {})}
    return {name: (x, x._version) for name, x in entries.items() if type(x) is Tensor}


def _changed(given: dict[str, tuple[Tensor, int]], sample: Any) -> dict[str, Tensor]:
    changed = {}
    for name, (x, version) in _tensors_of(sample).items():
        if name in given and (x is not given[name][0] or version != given[name][1]):
            changed[name] = x
    return changed


class AsWritten(Objective):
    statistics = ("loss", "sample_size")
    logs = True

    def __init__(self, criterion: Any, model: Any, parent: tuple[type, Objective] | None) -> None:
        """`parent` is a base class whose forward cannot be traced, with its objective."""
        super().__init__(criterion, model)
        self._parent = parent
        self.details = parent[1].details if parent else ()
        self._per_row: dict[str | None, int] = {}
        """The logged keys that hold a multiple of the rows. None stands for the sample size."""

    def note_stock_log(self, sample_size: float, logged: dict[str, Any], rows: int) -> None:
        for key, x in (*logged.items(), (None, sample_size)):
            if isinstance(x, int | float) and x and x % rows == 0:
                self._per_row.setdefault(key, int(x // rows))

    def _without_filler(self, key: str | None, value: Any, batch: dict[str, Any]) -> Any:
        """Most criteria log `target.size(0)`, and that alone should not cost them a layout."""
        times = self._per_row.get(key)
        if times and isinstance(value, int | float) and value == times * len(batch["rows"]):
            return as_number(times * batch["nsentences"].long())
        return value

    def host_statistics(self, sample: Any, details: Sequence[Tensor]) -> dict[str, Any]:
        return self._parent[1].host_statistics(sample, details) if self._parent else {}

    @contextlib.contextmanager
    def _with_static_parent(
        self, model: StaticModel, batch: dict[str, Tensor], scores: dict[str, Tensor]
    ) -> Iterator[Any]:
        given_sample = _sample_of(batch)
        if self._parent is None:
            yield given_sample
            return
        (base, objective), given = self._parent, _tensors_of(given_sample)
        stock = base.forward  # type: ignore[attr-defined]

        def forward(criterion: Any, root: Any, sample: Any, reduce: bool = True) -> Any:
            changed = _changed(given, sample)
            # The sample's other entries have shaped the batch that the objective reads.
            if root is not model.root or not reduce or changed.keys() - _FREE_TO_CHANGE:
                return stock(criterion, root, sample, reduce)
            inputs = batch | changed | ({"sample": sample} if "sample" in batch else {})
            scores.update(batch | objective(model, inputs))
            logged = {name: scores[name].detach() for name in objective.statistics}
            return scores["loss"], as_number(scores["sample_size"]), logged

        with replaced(base, "forward", forward):
            yield given_sample

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Any]:
        scores: dict[str, Tensor] = {}
        with self._with_static_parent(model, batch, scores) as sample:
            loss, size, logged = self.run(model.root, sample, model.updates)
        real = batch["real"]
        return {
            **{name: scores[name] for name in self.details},
            "loss": real * loss.float().reshape(()),
            "sample_size": real * self._without_filler(None, size, batch),
            "logged": {key: self._without_filler(key, x, batch) for key, x in logged.items()},
        }
