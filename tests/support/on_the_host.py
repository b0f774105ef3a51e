"""Compare a job's padded, rewritten model with stock's, without a compile."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_tpu import Batch, Shape, UsageError
from fairseq_tpu.config import job
from fairseq_tpu.data.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.data.feeding.survey import Surveyor
from fairseq_tpu.family import make_static, objective_for
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.static_model import Settings
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.step import scoring
from fairseq_tpu.xla.nests import map_arrays
from support.commands import PLUGIN, words
from support.comparisons import assert_same_tensors


def set_up(*parts, plugin=PLUGIN):
    """A job's config and task. It changes fairseq, so call it in the `elsewhere` fixture."""
    sys.argv = ["fairseq-train", *words(plugin, "--batch-size 8", *parts)]
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser()))
    job.settle_options(cfg)
    return cfg, tasks.setup_task(cfg.task)


def _state_of(model):
    """Each module's class and attributes, and the contents of its tables of weights and hooks."""
    return [
        (type(module), name, id(x), [*map(id, x.values())] if isinstance(x, dict) else None)
        for module in model.modules()
        for name, x in vars(module).items()
    ]


class Comparison:
    """One batch, through the stock model and through its rewritten copy."""

    def __init__(self, task, model, criterion, source, batch, shape, updates=3):
        dropout.switch_off(model)
        self.task, self.model, self.criterion, self.source = task, model, criterion, source
        self.batch, self.updates = batch, updates
        self.sample = source.collate(batch, shape, (1, 2))
        self.objective, before = objective_for(criterion, model), _state_of(model)
        settings = Settings(
            longest=max(shape.lengths),
            packed=batch.rows is not None,
            masked_lm=self.objective.masked_lm,
        )
        self.static = make_static(model, settings)
        assert _state_of(model) == before, "a pass has changed the original"

    def _gradients(self):
        found = {name: x.grad for name, x in self.model.named_parameters() if x.grad is not None}
        self.model.zero_grad()
        return found

    def stock(self):
        """The loss, what is logged, and the gradients."""
        optimizer = SimpleNamespace(backward=torch.Tensor.backward)
        with self.source.for_stock_model(copy.deepcopy(self.sample)) as sample:
            job = sample, self.model, self.criterion, optimizer, self.updates
            loss, _, logged = self.task.train_step(*job)
        return loss.item(), {name: float(x) for name, x in logged.items()}, self._gradients()

    def inputs(self, shape, filler=False):
        batch, nothing = self.batch, self.batch.examples[:0]
        if filler:
            batch = Batch(nothing, None if batch.rows is None else nothing)
        (arrays,) = with_counts(self.source, None if filler else self.sample, batch, shape)
        knobs = self.static.knobs_at(self.updates)
        knobs["gates"] = torch.ones(len(self.static.gates))
        return unpack_counts(map_arrays(torch.from_numpy, arrays)) | knobs

    def ours(self, shape, filler=False):
        static, objective = self.static, self.objective
        static.updates = self.updates
        with static.given([], [], self.inputs(shape, filler)):
            scores = scoring.score(static, objective, static.inputs, Conditions())
        scores["loss"].backward()
        sums = {name: scores[name].item() for name in objective.statistics}
        return scores["loss"].item(), objective.logging_outputs(sums, 1)[0], self._gradients()


def assert_stocks_speech(comparison, *shapes):
    """Everything that is logged, and every gradient. One that stock lacks must be missing too."""
    _, logged, gradients = comparison.stock()
    typical = torch.stack([gradient.norm() for gradient in gradients.values()]).median()
    for shape in shapes:
        _, our_log, ours = comparison.ours(shape)
        assert our_log == pytest.approx(logged, rel=1e-4)
        assert ours.keys() == gradients.keys()
        for name, gradient in gradients.items():
            assert (ours[name] - gradient).norm() <= 1e-4 * max(gradient.norm(), typical), name


def assert_same_as_stock(*parts):
    """In the loss, each logged sum and each gradient, on 8 examples with filler around them."""
    cfg, task = set_up(*parts)
    torch.manual_seed(0)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    for weight in model.parameters():  # From BERT's initial weights, a wrong mask hardly shows.
        weight.data = weight.data.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn_like(weight)
    ours = job.options_of(cfg)
    task.load_dataset("train", epoch=1, combine=True)
    survey = Surveyor(cfg, ours, task, model, 1).survey("train", training=True)
    examples = survey.examples[np.linspace(0, len(survey.examples) - 1, 8).astype(int)]
    lengths = survey.lengths[examples].max(axis=0) * (4 if ours.pack else 1) + 3
    batch = Batch(examples, np.arange(8) // 4 if ours.pack else None)
    shape = Shape(10, tuple(lengths.tolist()))
    comparison = Comparison(task, model, criterion, survey.source, batch, shape)

    state = copy.deepcopy(model.state_dict())
    loss, logged, gradients = comparison.stock()
    torch.nn.Module.load_state_dict(model, state)  # A spectral norm moves with each call.
    our_loss, our_log, our_gradients = comparison.ours(shape)
    np.testing.assert_allclose(our_loss, loss, rtol=1e-5)
    zeros = {name: torch.zeros_like(x) for name, x in model.named_parameters()}
    assert_same_tensors(zeros | our_gradients, zeros | gradients)
    for name, value in logged.items():
        np.testing.assert_allclose(our_log.get(name, 0), value, rtol=1e-5, err_msg=name)
    our_loss, our_log, our_gradients = comparison.ours(shape, filler=True)
    assert not (our_loss or any(our_log.values()) or any(x.any() for x in our_gradients.values()))


def complaint(*parts):
    """What the job is told before anything compiles."""
    try:
        assert_same_as_stock(*parts)
    except UsageError as error:
        return str(error)
    return "nothing"
