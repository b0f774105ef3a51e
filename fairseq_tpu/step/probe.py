"""Before anything compiles, check on the host that our model on our batch is the stock one."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.deal import Batch
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import make_static
from fairseq_tpu.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.feeding.survey import Survey
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.foreign import is_foreign
from fairseq_tpu.modules.static_model import Allows, Settings
from fairseq_tpu.step.gpu_habits import Smoothed, WithoutChance
from fairseq_tpu.step.python_state import Snapshot

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_TENSOR_TOLERANCE, _TESTED_TENSOR_TOLERANCE = 3e-3, 5e-2
"""Of one gradient or buffer. Trained weights amplify rounding, so code that we test gets slack."""
_ROUNDING_PER_TOKEN = 1e-5
"""A loss near 0 is a difference of logits, and is rounded as coarsely as they are."""


@dataclass
class _Result:
    loss: float
    sample_size: float
    logged: dict[str, Any]
    tensors: dict[str, Tensor]
    """Gradients and state, by what to call them."""


def _small_batch(survey: Survey, packed: bool, filler: bool, attempt: int) -> tuple[Batch, Shape]:
    """A few short examples of different lengths, in a shape with room to spare."""
    lengths = survey.lengths[survey.examples[:100_000]]  # Sorting all would take seconds.
    _, firsts = np.unique(lengths.max(axis=1), return_index=True)
    chosen = np.unique(firsts[np.minimum(attempt + np.array([0, 3, 8]), len(firsts) - 1)])
    if len(chosen) == 1:
        chosen = np.arange(min(2, len(lengths)))
    rows = np.zeros(len(chosen), np.int64) if packed else None
    needed = lengths[chosen].sum(axis=0) if packed else lengths[chosen].max(axis=0)
    room = needed + np.maximum(5, needed // 8)
    room[1:] += room[1:] == room[0]  # So that a tensor's size shows which field it runs over.
    ceilings = survey.source.ceilings(survey.max_positions)
    if ceilings and not packed:
        room = np.maximum(np.minimum(room, ceilings), needed)
    shape = Shape(filler + (1 if packed else len(chosen)), tuple(room.tolist()))
    return Batch(survey.examples[chosen], rows), shape


def _difference(stock: _Result, ours: _Result, tokens: int, tolerance: float) -> str | None:
    rounding = _ROUNDING_PER_TOKEN * tokens
    for name, slack in (("loss", rounding), ("sample_size", 0)):
        expected, found = getattr(stock, name), getattr(ours, name)
        if not np.isclose(found, expected, _TOLERANCE, slack, equal_nan=True):
            return f"the {name.replace('_', ' ')} is {found:.7g} where fairseq has {expected:.7g}"
    norms = {name: float(tensor.norm()) for name, tensor in stock.tensors.items()}
    # Some gradients are nothing but rounding, such as that of a key's bias.
    floor = max(rounding, _TOLERANCE * float(np.median([0, *filter(np.isfinite, norms.values())])))
    nothing = torch.zeros(())
    for name in {**stock.tensors, **ours.tensors}:
        gap = float((stock.tensors.get(name, nothing) - ours.tensors.get(name, nothing)).norm())
        allowed = floor + tolerance * norms.get(name, 0)
        if not gap <= allowed and np.isfinite(allowed):
            return f"{name}, of norm {norms.get(name, 0):.4g}, is off by {gap:.4g}"
    return None


def _differs(stock: Any, ours: Any) -> bool:
    try:
        torch.testing.assert_close(
            *(torch.as_tensor(x).double() for x in (ours, stock)),
            rtol=1e-3,
            atol=1e-4,
            equal_nan=True,
        )
    except AssertionError:
        return True
    except (TypeError, ValueError, RuntimeError):  # It is no number, and was not computed.
        return False
    return False


class Probe:
    def __init__(
        self, model: Any, objective: Objective, survey: Survey, settings: Settings, training: bool
    ) -> None:
        self._model, self._objective, self._training = model, objective, training
        self._survey, self._source = survey, survey.source.for_probe()
        self._settings = replace(settings, dtype=torch.float32, sparse_tables=False)
        self._reported: set[str] = set()

    def run(self, updates: int) -> None:
        """Raises if the two differ. No tensor or attribute of the model is left changed."""
        model, criterion = self._model, self._objective.criterion
        with Snapshot([model, criterion]), torch.random.fork_rng(devices=[]):
            dropout.switch_off(model)
            model.train(self._training)
            criterion.train(self._training)
            difference = self._attempt(0, updates)
            # Rounding may tip a close choice, such as a quantiser's, and will not do so thrice.
            for attempt in (1, 2):
                if difference and self._is_tested:
                    difference = self._attempt(attempt, updates)
        if difference is None:
            return
        how = f"On {len(self._batch.examples)} examples in the shape {self._shape}, {difference}"
        if self._settings.packed:
            names = ", ".join(self._static.against(Allows.PACKING)) or "the criterion"
            raise UnsupportedError(
                f"--pack cannot keep examples apart in {names}. {how}; drop --pack"
            )
        raise UnsupportedError(
            f"padding changes its result, or it keeps a tensor that is no buffer. {how}"
        )

    def _attempt(self, number: int, updates: int) -> str | None:
        packed, learned = self._settings.packed, self._settings.learned
        filler = packed or not self._objective.logs
        self._batch, shape = _small_batch(self._survey, packed, filler, number)
        self._sample = self._source.collate(self._batch, shape, (number,))
        widths = self._source.widths(self._sample)
        self._shape = Shape(shape.rows, tuple(map(max, shape.lengths, widths)))
        settings = replace(self._settings, longest=max(self._shape.lengths))
        self._static = make_static(self._model, settings)
        parts = (self._objective, self._objective.criterion, self._source)
        self._is_tested = not (self._static.has_own_code or any(is_foreign(type(x)) for x in parts))
        stock = self._rounds(self._stock, updates)
        difference = self._compare(stock, updates)
        if difference and learned and "time_major" not in learned:
            learned.clear()
            learned["time_major"] = True  # A batch norm's rows may be flattened either way.
            difference = self._compare(stock, updates) and difference
        return difference

    def _compare(self, stock: list[_Result], updates: int) -> str | None:
        for expected, found in zip(stock, self._rounds(self._ours, updates), strict=True):
            tokens = int(self._sample.get("ntokens", expected.sample_size))
            tolerance = _TESTED_TENSOR_TOLERANCE if self._is_tested else _TENSOR_TOLERANCE
            if difference := _difference(expected, found, tokens, tolerance):
                return difference
            for key in found.logged.keys() & expected.logged.keys() - self._reported:
                if _differs(expected.logged[key], found.logged[key]):
                    self._reported.add(key)
                    logger.warning(
                        "the criterion's logged %r depends on padding, so it is not a GPU's; the "
                        "loss and the gradients are",
                        key,
                    )
        return None

    def _rounds(self, score: Callable[[], tuple[Any, ...]], updates: int) -> list[_Result]:
        """Twice for a user's code, so that what it carries from one batch to the next shows."""
        static, own = self._static, self._static.has_own_code
        self._originals = [*static.trained(), *static.fixed()]
        self._values = [  # A batch norm changes its buffers in place.
            x.detach().clone() if own or not isinstance(x, torch.nn.Parameter) else x.detach()
            for x in self._originals
        ]
        with (
            Snapshot(static.roots()),
            Smoothed() if self._is_tested else WithoutChance(),
            torch.set_grad_enabled(self._training),
        ):
            with static.given(self._originals, self._values, {}):
                self._model.set_num_updates(updates)
            dropout.switch_off(self._model)  # Again: that may have set a rate.
            static.updates = updates
            return [self._round(score) for _ in range(1 + own)]

    def _round(self, score: Callable[[], tuple[Any, ...]]) -> _Result:
        static, originals, trained = self._static, self._originals, len(self._static.trained())
        values = self._values = [
            value.detach().requires_grad_(self._training and n < trained and original.requires_grad)
            for n, (value, original) in enumerate(zip(self._values, originals, strict=True))
        ]
        with static.given(originals, values, {}) as standing_in:
            torch.manual_seed(0)
            before = Snapshot(static.roots())
            unchanged = [value.clone() for value in values[trained:] if static.has_own_code]
            loss, size, logged = score()
            changed = standing_in.changed()
            if score == self._ours:
                before.forget_tensors()
            else:  # Not every kernel marks what it changes, and a trace would miss that.
                pairs = enumerate(zip(values[trained:], unchanged, strict=False), trained)
                changed = {n: x for n, (x, old) in pairs if not x.equal(old)} | changed
        if min(changed, default=trained) < trained:
            raise UnsupportedError(
                "its forward pass changes a weight that trains; do that in set_num_updates"
            )
        known = static.names()
        names = [known.get(id(original), f"tensor {n}") for n, original in enumerate(originals)]
        tensors = {f"the gradient of {n}": x.grad for n, x in zip(names, values, strict=True)}
        for index, value in changed.items():
            values[index] = value.detach().clone()
        if static.has_own_code:
            state = zip(names[trained:], values[trained:], strict=True)
            tensors |= {f"the value of {name}": value.clone() for name, value in state}
        found = {name: x.to_dense().float() for name, x in tensors.items() if x is not None}
        return _Result(float(loss), float(size), logged, found)

    def _stock(self) -> tuple[Any, ...]:
        with self._source.for_stock_model(self._sample) as plain:
            loss, size, logged = self._objective.criterion(self._model, copy.deepcopy(plain))
        return _differentiated(loss), size, logged

    def _ours(self) -> tuple[Any, ...]:
        static, loss, size = self._static, 0.0, 0.0
        knobs = {
            name: torch.tensor([float(knob(static.updates))]) for name, knob in static.knobs.items()
        }
        knobs["gates"] = torch.ones(len(static.gates))
        for arrays in with_counts(self._source, self._sample, self._batch, self._shape):
            inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
            static.inputs = unpack_counts(inputs) | knobs
            scores = self._objective(static, static.inputs)
            loss += _differentiated(scores["loss"])
            size += float(scores["sample_size"])
        return loss, size, scores.get("logged", {})


def _differentiated(loss: Tensor) -> float:
    if loss.requires_grad:
        loss.backward()  # fairseq's checkpointing refuses autograd.grad.
    return loss.item()
