"""Hold a speech family against stock fairseq: on one batch in this process, and across a stop."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.batching.steps import Batch
from fairseq_tpu.family import make_static, objective_for, source_for
from fairseq_tpu.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.static_model import Settings
from support.commands import reference, train, xla
from support.comparisons import assert_same_tensors, assert_same_updates, load


def _gradients(model):
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return found


def assert_stocks_batch(task, model, criterion, split="valid", updates=3):
    """Everything that is logged, and every gradient, in a shape with rows and frames to spare."""
    dropout.switch_off(model)
    task.load_dataset(split)
    source = source_for(task, task.dataset(split), model, True)
    batch = Batch(np.arange(4), None)
    shape = Shape(6, tuple((source.lengths(None)[:4].max(axis=0) * 3 // 2).tolist()))
    sample = source.collate(batch, shape, (1, 2))
    with source.for_stock_model(sample) as plain:
        optimizer = SimpleNamespace(backward=torch.Tensor.backward)
        logged = task.train_step(plain, model, criterion, optimizer, updates)[2]
    expected = _gradients(model)

    static = make_static(model, Settings(longest=max(shape.lengths)))
    static.updates, objective = updates, objective_for(criterion, model)
    (arrays,) = with_counts(source, sample, batch, shape)
    knobs = {name: torch.tensor([float(knob(updates))]) for name, knob in static.knobs.items()}
    knobs["gates"] = torch.ones(len(static.gates))
    inputs = unpack_counts({name: torch.from_numpy(x) for name, x in arrays.items()}) | knobs
    with static.given([], [], inputs):
        scores = inputs | objective(static, inputs)
    scores["loss"].backward()
    sums = {name: scores[name].item() for name in objective.statistics}
    (ours,) = objective.logging_outputs(sums, 1)
    assert ours == pytest.approx({name: float(x) for name, x in logged.items()}, rel=1e-4)
    assert_same_tensors(_gradients(model), expected)


def flat_state(folder):
    state = dict(load(folder)["model"])
    teacher = {f"teacher.{name}": x for name, x in state.pop("_ema", {}).items()}
    return state | teacher


def assert_parity_across_a_stop(folder, *job, devices, stop, end, **options):
    """A run on XLA that is stopped and resumed, against stock's modules in one go."""
    job = (*job, "--parity --num-batch-buckets 1 --num-workers 0")
    on_xla = (*job, xla(devices), "--metrics-debug --save-dir", folder / "ours")
    first, ours = (train(*on_xla, f"--max-update {n}", **options) for n in (stop, end))
    for run in (first, ours):
        assert run.graphs()[1] == 0 and not run.host_operations()
        assert "traced anew" not in run.output and "differs" not in run.output
    ours.output = first.output + ours.output
    stock = train(*job, reference(devices), f"--max-update {end} --save-dir", folder, **options)
    assert_same_updates(ours, stock)
    assert_same_tensors(flat_state(folder / "ours"), flat_state(folder), 1e-3)
    return ours, stock
