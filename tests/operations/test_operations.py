"""The table of operations: what it accepts gives the stock model's result."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq.data.data_utils import compute_mask_indices, numpy_seed
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.jobs import ADAM, TRANSFORMER
from support.on_the_host import set_up

from fairseq_tpu.config.job import options_of
from fairseq_tpu.data.feeding.planner import Planner
from fairseq_tpu.data.feeding.stock_batches import Batching, stock_steps
from fairseq_tpu.data.feeding.survey import Surveyor
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import objective_for
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.operations.spans import draw_spans
from fairseq_tpu.operations.table import Rewrites
from fairseq_tpu.step.building import Builder
from fairseq_tpu.training.launch import start_xla

OWN = ["--user-dir", Path(__file__).parents[1] / "own_code"]


def test_other_spellings_of_a_call_give_torchs_result_or_a_refusal():
    x, kernel, bias = torch.randn(5, 2, 3), torch.randn(2, 3, 4), torch.randn(4)
    with Rewrites(torch.device("cpu"), Conditions()):
        found = torch.conv_tbc(x, weight=kernel, bias=bias)
        selected = x[:, 0, 0][x[:, 0, 0] > x[:, 0, 0].min()]
        for arguments in ((False,), (0, False)):
            with pytest.raises(UnsupportedError):
                selected.var(*arguments)
    torch.testing.assert_close(found, torch.conv_tbc(x, kernel, bias))


def _judge(builder, planner, outcomes):
    """The probe chooses a layout, which then has to hold on batches that it has not seen."""
    try:
        builder.build([planner], 0)
    except UnsupportedError as error:
        assert "programs.py:" in str(error) or "padding changes its result" in str(error)
        outcomes["refused"] += 1
        return
    (choice,), survey = builder.choices, planner.survey
    probe = choice.probe
    outcomes["accepted"] += 1
    with_rare = np.flatnonzero([9 in example["target"] % 50 for example in survey.source.dataset])
    for examples in (with_rare[:4], np.arange(5), np.array([7]), np.arange(100, 103)):
        is_checked = probe._unproven()
        with probe._aside(0):
            probe._in_parts = choice.layout.kind.regroups
            difference = probe._attempt(choice.layout.kind, examples, 0).difference
        if is_checked and not probe._unproven():  # The graph's check would have stopped the run.
            return
        assert difference is None


def _call(updates, work):
    work()


def judge_programs(data, count):
    flags = "--tpu --criterion composed --dropout 0 --batch-size 300 --num-batch-buckets 9"
    cfg, task = set_up(data, TRANSFORMER, ADAM, flags, OWN)
    devices, xla_settings, _ = start_xla(cfg)
    torch.manual_seed(0)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    criterion.compute_loss = lambda *args, **kwargs: (torch.zeros(()), torch.zeros(()))
    model.forward = lambda **inputs: None  # Only the composed term is at issue.
    task.load_dataset("train")
    surveyor = Surveyor(cfg, options_of(cfg), task, model, 1, whole_samples=True)
    survey = surveyor.survey("train", training=True)
    steps = stock_steps(task, survey, Batching.for_training(cfg, 1, 1), 1)
    planner = Planner(
        [(survey, steps)], survey.histogram(), surveyor.limits(survey, True), 1, 9, True
    )
    parts, outcomes = sys.modules[type(criterion).__module__], Counter()
    tables = (parts.BRANCHES, parts.MASKS, parts.SELECTIONS, parts.REDUCTIONS)
    head = st.tuples(*(st.sampled_from([*table]) for table in tables))

    @settings(
        max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(head, st.lists(st.sampled_from([*parts.STEPS]), max_size=2))
    def each(head, steps):
        criterion.programs = [[*head, *steps]]
        job = (cfg, task, model, objective_for(criterion, model), devices, xla_settings)
        _judge(Builder(*job, options_of(cfg), 1, hooks=_call), planner, outcomes)

    each()
    return outcomes


@pytest.mark.slow
def test_a_composed_criterion_is_stocks_or_refused(elsewhere, pairs):
    outcomes = elsewhere(judge_programs, pairs, 25)
    assert outcomes["accepted"] >= 8 and outcomes["refused"] >= 3


@pytest.mark.parametrize(
    "options", [{}, {"require_same_masks": False, "min_masks": 3}, {"mask_dropout": 0.3}]
)
@pytest.mark.parametrize("padded", [False, True])
def test_spans_have_fairseqs_distribution(options, padded):
    padding = torch.arange(30) >= torch.tensor([[30], [21], [8]]) if padded else None
    args = ((3, 30), padding, 0.5, 4)
    torch.manual_seed(0)
    with numpy_seed(0):
        stock = np.stack([compute_mask_indices(*args, **options) for _ in range(1500)])
    ours = np.stack([draw_spans(torch.device("cpu"), *args, **options) for _ in range(1500)])
    np.testing.assert_allclose(ours.mean(axis=0), stock.mean(axis=0), atol=0.065)
    np.testing.assert_allclose(ours.sum(axis=2).mean(0), stock.sum(axis=2).mean(0), rtol=0.03)
