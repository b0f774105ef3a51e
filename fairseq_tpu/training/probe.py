"""Before anything compiles, check on the host that padding leaves the model's loss alone."""

import logging
from typing import Any

import numpy as np
import torch

from fairseq_tpu.batching.plan import Batch
from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.passes import make_static
from fairseq_tpu.modules.static_model import Settings
from fairseq_tpu.training.groups import unpack_counts, with_counts
from fairseq_tpu.training.planner import Survey

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_ROUNDING_PER_TOKEN = 1e-5
"""A loss near 0 is a difference of logits, and is rounded as coarsely as they are."""


def _small_batch(survey: Survey, packed: bool) -> tuple[Batch, Shape]:
    """A few short examples of different lengths, in a shape with room to spare."""
    lengths = survey.lengths[survey.examples]
    _, firsts = np.unique(lengths.max(axis=1), return_index=True)
    chosen = firsts[[0, min(3, len(firsts) - 1), min(8, len(firsts) - 1)]]
    chosen = np.unique(chosen)
    rows = np.zeros(len(chosen), np.int64) if packed else None
    room = (lengths[chosen].sum(axis=0) if packed else lengths[chosen].max(axis=0)) + 5
    ceilings = survey.source.ceilings(survey.max_positions)
    if ceilings and not packed:
        room = np.maximum(np.minimum(room, ceilings), room - 5)
    return Batch(survey.examples[chosen], rows), Shape(
        1 + (1 if packed else len(chosen)), tuple(room.tolist())
    )


def _figures(loss: Any, sample_size: Any, weights: list[Any]) -> np.ndarray:
    if not loss.requires_grad:
        return np.array([loss.item(), float(sample_size), 0])
    loss.backward()  # fairseq's checkpointing refuses autograd.grad.
    grads = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    norm = torch.stack([grad.square().sum() for grad in grads if grad is not None]).sum().sqrt()
    return np.array([loss.item(), float(sample_size), norm.item()])


def _shown(figures: np.ndarray) -> str:
    return "[" + ", ".join(f"{figure:.7g}" for figure in figures) + "]"


def check_padding(
    model: Any, objective: Objective, survey: Survey, packed: bool, training: bool
) -> None:
    source = survey.source
    batch, shape = _small_batch(survey, packed)
    sample = source.collate(batch, shape, (0,))
    if not packed:  # --required-seq-len-multiple widens the stock batch too.
        widths = (sample["net_input"]["src_tokens"].size(1), sample["target"].size(1))
        shape = Shape(shape.rows, tuple(map(max, shape.lengths, widths)))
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
        weights = static.trained()
        model.train(training)
        static.root.train(training)
        torch.manual_seed(0)
        stock_loss, stock_size, _ = objective.criterion(model, sample)
        stock = _figures(stock_loss, stock_size, weights)
        loss: Any = 0
        sample_size: Any = 0
        for arrays in with_counts(source, sample, batch, shape):
            inputs = unpack_counts({key: torch.from_numpy(value) for key, value in arrays.items()})
            torch.manual_seed(0)
            static.inputs = inputs
            scores = objective(static, inputs)
            loss, sample_size = loss + scores["loss"], sample_size + scores["sample_size"]
        ours = _figures(loss, sample_size, weights)

    if not all(
        torch.allclose(a, b, equal_nan=True) for a, b in zip(buffers, model.buffers(), strict=True)
    ):
        raise UnsupportedError(f"--tpu does not support {name}: its forward pass changes a buffer")
    rounding = _ROUNDING_PER_TOKEN * int(sample["ntokens"]) * np.array([1, 0, 1])
    if not np.allclose(ours, stock, rtol=_TOLERANCE, atol=rounding, equal_nan=True):
        raise UnsupportedError(
            f"--tpu does not support {name}: padding changes its result. On {len(batch.examples)} "
            f"examples, loss, sample size and gradient norm are {_shown(stock)} as "
            f"fairseq batches them, and {_shown(ours)} in the shape "
            f"{shape}. Make the "
            "model ignore padding at the end of a row, or train it without --tpu."
        )
