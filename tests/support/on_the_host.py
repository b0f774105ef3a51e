"""Compare a job's padded, rewritten model with stock's, without a compile."""

import copy
import sys

import numpy as np
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_tpu import Batch, Shape, UsageError, job
from fairseq_tpu.family import make_static, objective_for
from fairseq_tpu.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.feeding.survey import Surveyor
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


def _gradients(model, loss):
    model.zero_grad()
    loss.backward()
    weights = model.named_parameters()
    return {name: 0 * x.detach() if x.grad is None else x.grad for name, x in weights}


def assert_same_as_stock(*parts):
    """In the loss, each logged sum and each gradient, on 8 examples with filler around them."""
    cfg, task = set_up(*parts)
    torch.manual_seed(0)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    dropout.switch_off(model)
    for weight in model.parameters():  # From BERT's initial weights, a wrong mask hardly shows.
        weight.data = weight.data.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn_like(weight)
    objective, ours = objective_for(criterion, model), job.options_of(cfg)
    task.load_dataset("train", epoch=1, combine=True)
    survey = Surveyor(cfg, ours, task, model, 1).survey("train", training=True)
    examples = survey.examples[np.linspace(0, len(survey.examples) - 1, 8).astype(int)]
    lengths = survey.lengths[examples].max(axis=0) * (4 if ours.pack else 1) + 3
    batch = Batch(examples, np.arange(8) // 4 if ours.pack else None)
    shape = Shape(10, tuple(lengths.tolist()))
    sample = survey.source.collate(batch, shape, (1,))
    settings = Settings(torch.float32, max(shape.lengths), ours.pack, objective.masked_lm)
    static = make_static(model, settings)

    def score(sample, batch):
        (arrays,) = with_counts(survey.source, sample, batch, shape)
        static.inputs = unpack_counts(map_arrays(torch.from_numpy, arrays))
        static.inputs["gates"] = torch.ones(len(static.gates))
        return scoring.score(static, objective, static.inputs, Conditions())

    state = copy.deepcopy(model.state_dict())
    loss, _, logged = criterion(model, copy.deepcopy(sample))
    expected = _gradients(model, loss)
    torch.nn.Module.load_state_dict(model, state)  # A spectral norm moves with each call.
    scores = score(sample, batch)
    np.testing.assert_allclose(scores["loss"].item(), loss.item(), rtol=1e-5)
    assert_same_tensors(_gradients(model, scores["loss"]), expected)
    found = objective.logging_outputs({x: scores[x].item() for x in objective.statistics}, 1)[0]
    for name, value in logged.items():
        np.testing.assert_allclose(found.get(name, 0), float(value), rtol=1e-5, err_msg=name)
    filler = score(None, Batch(examples[:0], examples[:0] if ours.pack else None))
    assert not any(filler[name].item() for name in objective.statistics)
    assert not any(grad.any() for grad in _gradients(model, filler["loss"]).values())


def complaint(*parts):
    """What the job is told before anything compiles."""
    try:
        assert_same_as_stock(*parts)
    except UsageError as error:
        return str(error)
    return "nothing"
