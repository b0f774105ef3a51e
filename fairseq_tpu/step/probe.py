"""Before anything compiles, check on the host that our model on our batch is the stock one."""

from dataclasses import dataclass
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
from fairseq_tpu.modules.static_model import Settings, StaticModel

_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
"""Of one weight's gradient, whose rounding does not average out as a loss's does."""
_ROUNDING_PER_TOKEN = 1e-5
"""A loss near 0 is a difference of logits, and is rounded as coarsely as they are."""


@dataclass
class _Result:
    loss: float
    sample_size: float
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, loss: Tensor, sample_size: Any, model: Any) -> "_Result":
        if loss.requires_grad:
            loss.backward()  # fairseq's checkpointing refuses autograd.grad.
        found = {n: x.grad.to_dense() for n, x in model.named_parameters() if x.grad is not None}
        model.zero_grad(set_to_none=True)
        return cls(loss.item(), float(sample_size), found)


def _small_batch(survey: Survey, packed: bool) -> tuple[Batch, Shape]:
    """A few short examples of different lengths, in a shape with room to spare."""
    lengths = survey.lengths[survey.examples]
    _, firsts = np.unique(lengths.max(axis=1), return_index=True)
    chosen = np.unique(firsts[np.minimum([0, 3, 8], len(firsts) - 1)])
    if len(chosen) == 1:
        chosen = np.arange(min(2, len(lengths)))
    rows = np.zeros(len(chosen), np.int64) if packed else None
    needed = lengths[chosen].sum(axis=0) if packed else lengths[chosen].max(axis=0)
    room = needed + np.maximum(5, needed // 8)
    ceilings = survey.source.ceilings(survey.max_positions)
    if ceilings and not packed:
        room = np.maximum(np.minimum(room, ceilings), needed)
    shape = Shape(1 + (1 if packed else len(chosen)), tuple(room.tolist()))
    return Batch(survey.examples[chosen], rows), shape


def _difference(stock: _Result, ours: _Result, tokens: int) -> str | None:
    rounding = _ROUNDING_PER_TOKEN * tokens
    for name, slack in (("loss", rounding), ("sample_size", 0)):
        expected, found = getattr(stock, name), getattr(ours, name)
        if not np.isclose(found, expected, _TOLERANCE, slack, equal_nan=True):
            return f"the {name.replace('_', ' ')} is {found:.7g}, and not {expected:.7g}"
    norms = {name: float(gradient.norm()) for name, gradient in stock.gradients.items()}
    # Some gradients are nothing but rounding, such as that of a key's bias.
    floor = max(rounding, _TOLERANCE * float(np.median([0, *norms.values()])))
    for name in dict.fromkeys([*stock.gradients, *ours.gradients]):
        gap = float((stock.gradients.get(name, 0) - ours.gradients.get(name, 0)).norm())  # type: ignore[union-attr]
        if gap > floor + _GRADIENT_TOLERANCE * norms.get(name, 0):
            return f"the gradient of {name}, of norm {norms.get(name, 0):.4g}, is off by {gap:.4g}"
    return None


def _inputs(static: StaticModel, arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    knobs = {name: torch.tensor([float(knob(0))]) for name, knob in static.knobs.items()}
    return unpack_counts({key: torch.from_numpy(value) for key, value in arrays.items()}) | knobs


def probe(model: Any, objective: Objective, survey: Survey, packed: bool, training: bool) -> None:
    source = survey.source.for_probe()
    batch, shape = _small_batch(survey, packed)
    sample = source.collate(batch, shape, (0,))
    if not packed:
        shape = Shape(shape.rows, tuple(map(max, shape.lengths, source.widths(sample))))
    name = type(model).__name__
    buffers = [buffer.clone() for buffer in model.buffers()]
    with (
        dropout.switched_off(model),
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(training),
    ):
        static = make_static(
            model, Settings(torch.float32, max(shape.lengths), packed, objective.masked_lm)
        )
        model.train(training)
        static.root.train(training)
        torch.manual_seed(0)
        with source.for_stock_model(sample) as plain:
            stock_loss, stock_size, _ = objective.criterion(model, plain)
        stock = _Result.of(stock_loss, stock_size, model)
        loss: Any = 0
        sample_size: Any = 0
        for arrays in with_counts(source, sample, batch, shape):
            torch.manual_seed(0)
            static.inputs = _inputs(static, arrays)
            scores = objective(static, static.inputs)
            loss, sample_size = loss + scores["loss"], sample_size + scores["sample_size"]
        ours = _Result.of(loss, sample_size, model)

    if not all(
        torch.allclose(a, b, equal_nan=True) for a, b in zip(buffers, model.buffers(), strict=True)
    ):
        raise UnsupportedError(f"--tpu does not support {name}: its forward pass changes a buffer")
    if difference := _difference(stock, ours, int(sample.get("ntokens", stock.sample_size))):
        raise UnsupportedError(
            f"--tpu does not support {name}: padding changes its result. On {len(batch.examples)} "
            f"examples in the shape {shape}, {difference} as fairseq batches them. Make the "
            "model ignore padding at the end of a row, or train it without --tpu."
        )
