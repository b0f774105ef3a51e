"""Hold a speech family against stock fairseq: on one batch in this process, and across a stop."""

import numpy as np

from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.family import source_for
from support.commands import reference, train, xla
from support.comparisons import assert_same_tensors, assert_same_updates, load
from support.on_the_host import Comparison, assert_stocks_speech


def assert_stocks_batch(task, model, criterion, split="valid"):
    """In a shape with rows and frames to spare."""
    task.load_dataset(split)
    source = source_for(task, task.dataset(split), model, True)
    shape = Shape(6, tuple((source.lengths(None)[:4].max(axis=0) * 3 // 2).tolist()))
    comparison = Comparison(task, model, criterion, source, Batch(np.arange(4), None), shape)
    assert_stocks_speech(comparison, shape)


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
