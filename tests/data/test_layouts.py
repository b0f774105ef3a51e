"""However a step is laid out, it holds its own examples, each once, in shapes that hold them."""

from types import SimpleNamespace

import numpy as np
import pytest
from fairseq.data import data_utils
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lengths import sentences

from fairseq_tpu.data.batching.custom_batches import CustomBatching, make_custom_steps
from fairseq_tpu.data.batching.layout import Kind
from fairseq_tpu.data.batching.shapes import LengthHistogram, Limits, Shape
from fairseq_tpu.data.batching.steps import StockSteps
from fairseq_tpu.data.feeding.groups import GroupMaker
from fairseq_tpu.data.feeding.planner import MOST_SHAPES, Planner
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.data.sources.source import Stacked
from fairseq_tpu.errors import UnsupportedError

SOURCE = SimpleNamespace(alike=False, packable=True, keeps_lengths=True, width_multiple=lambda: 1)


def epoch_of(lengths, limits, replicas, seed=0, by_length=True):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(lengths))
    if by_length:
        order = order[np.lexsort(lengths[order].T[::-1])]
    sizes = lengths.max(axis=1)[order].astype(np.int64)
    flags = limits.max_tokens, limits.max_rows, limits.row_multiple
    batches = data_utils.batch_by_size(order, None, sizes, *flags)
    return StockSteps([batches[n] for n in rng.permutation(len(batches))], replicas)


def planner_for(lengths, limits, steps, devices=8, at_most=None, **options):
    survey = Survey("train", SOURCE, lengths, np.arange(len(lengths)), None)
    return Planner(
        [(survey, steps)], LengthHistogram.of(lengths), limits, devices, at_most, True, **options
    )


@st.composite
def jobs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    longest = draw(st.sampled_from([3, 40, 300]))
    lengths = rng.integers(1, longest + 1, (draw(st.integers(1, 200)), draw(st.integers(1, 2))))
    if draw(st.booleans()):  # One example far longer than the rest.
        lengths[1:] = lengths[1:] // 8 + 1
    tokens, rows = st.integers(longest, 20 * longest), st.integers(1, 40)
    flags = draw(st.tuples(tokens, st.none() | rows) | st.tuples(st.none(), rows))
    return lengths, Limits(*flags, draw(st.sampled_from([1, 8])), draw(st.sampled_from([1, 4])))


@pytest.mark.slow
@settings(max_examples=150)
@given(
    jobs(),
    st.sampled_from(Kind),
    st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 8]), st.integers(1, 3)),
    st.none() | st.integers(1, 3),
    st.tuples(st.booleans(), st.booleans()),
)
def test_a_layout_keeps_each_updates_examples(job, kind, counts, at_most, manner):
    (lengths, limits), (replicas, devices, update_freq), (by_length, varies) = job, counts, manner
    first = epoch_of(lengths, limits, replicas, 0, by_length)
    options = {"update_freq": update_freq, "varies": varies}
    layout = planner_for(lengths, limits, first, devices, at_most, **options).layout(kind, True)
    assert kind > Kind.FILLED or len(layout.shapes) <= (at_most or MOST_SHAPES[kind])

    steps = epoch_of(lengths, limits, replicas, 1, by_length) if varies else first
    for start in range(0, len(steps), update_freq):
        update, placed = range(start, min(start + update_freq, len(steps))), []
        for step in update:
            placements = layout.place(steps, step, lengths, update_freq)
            assert (
                not (layout.is_one_micro_step and update_freq == 1 and not varies)
                or len(placements) == 1
            )
            for placement in placements:
                shape = placement.shape
                assert len(placement.batches) == devices and any(placement.batches)
                assert shape in layout.shapes or (varies and kind > Kind.FILLED)
                for device, batch in enumerate(placement.batches):
                    rows = np.arange(len(batch)) if batch.rows is None else batch.rows
                    used = np.zeros((shape.rows, lengths.shape[1]), int)
                    np.add.at(used, rows, lengths[batch.examples])
                    assert (used <= shape.lengths).all()
                    placed += batch.examples.tolist()
                    if batch and not kind.regroups:
                        stock = steps.batches(step)[placement.first_replica + device]
                        assert batch.examples.tolist() == stock.examples.tolist()
                        assert kind is Kind.FILLED or len(batch) == shape.rows
                        assert kind is not Kind.EXACT or tuple(used.max(axis=0)) == shape.lengths
        assert sorted(placed) == sorted(steps.examples_in(update))


GPU_FLAGS = Limits(4096, row_multiple=8)


@pytest.mark.parametrize(
    "lengths",
    [
        sentences(29_000, median=14, spread=0.3, longest=50),
        sentences(100_000, longest=100),
        sentences(300_000),
        sentences(100_000, ratio=1.3),
    ],
    ids=["captions", "up-to-100", "up-to-200", "longer-targets"],
)
def test_stocks_updates_fill_three_capacities(lengths):
    planner = planner_for(lengths, GPU_FLAGS, epoch_of(lengths, GPU_FLAGS, 8))
    layout = planner.layout(Kind.PACKED)
    assert len(layout.shapes) <= 3
    assert planner.usage(layout).real_share_with_filler >= 0.85


def test_an_update_beyond_its_capacity_takes_one_more_micro_step():
    lengths = sentences(20_000, longest=100)
    steps = epoch_of(lengths, GPU_FLAGS, 8)
    layout = planner_for(lengths, GPU_FLAGS, steps, at_most=1).layout(Kind.PACKED)
    larger = StockSteps(steps.in_order, 11)
    assert [placement.shape for placement in layout.place(larger, 0, lengths)] == [
        *layout.shapes
    ] * 2


def test_one_long_pair_sets_no_other_updates_rows():
    lengths = np.vstack([sentences(100_000, longest=100), (1000, 900)])
    planner = planner_for(lengths, GPU_FLAGS, epoch_of(lengths, GPU_FLAGS, 8))
    *usual, longest = planner.layout(Kind.PACKED).shapes
    assert max(usual[-1].lengths) <= 256 < 1000 <= max(longest.lengths)


def test_whole_batches_get_shapes_of_about_a_gpus_memory():
    lengths = np.random.default_rng(0).integers(32_000, 250_000, (20_000, 1))
    limits = Limits(1_400_000)
    layout = planner_for(lengths, limits, epoch_of(lengths, limits, 8)).layout(Kind.FILLED)
    assert max(shape.slots for shape in layout.shapes) <= 1.5 * limits.max_tokens


@pytest.mark.slow
def test_a_resumed_run_keeps_its_shapes_while_they_are_for_its_devices():
    lengths = sentences(5000)
    planner = planner_for(lengths, GPU_FLAGS, steps := epoch_of(lengths, GPU_FLAGS, 8))
    stored = planner.as_plain_data(planner.layout(Kind.PACKED)) | {"shapes": [[7, 300, 300]]}
    found = [
        planner_for(lengths, GPU_FLAGS, steps, devices, stored=stored).layout(Kind.PACKED).shapes
        for devices in (8, 4)
    ]
    assert [str(shapes[0]) == "7x300" for shapes in found] == [True, False]


def test_a_long_run_on_few_clips_gets_shapes_that_follow_its_cropped_batches():
    lengths = np.geomspace(100000, 250000, 100).astype(np.int64)[:, None]
    limits = Limits(1400000, crops=True)
    steps = epoch_of(lengths, limits, 8)

    def shapes_and_share(updates):
        planner = planner_for(lengths, limits, steps, may_branch=True, updates=updates)
        layout = planner.layout(Kind.FILLED)
        return len(layout.shapes), planner.usage(layout).real_share

    (few, low), (many, high) = shapes_and_share(10), shapes_and_share(400000)
    assert few < many == MOST_SHAPES[Kind.FILLED] and low < 0.9 < high <= 1


def test_an_example_beyond_the_reach_of_packed_attention_is_refused():
    lengths, limits = np.full((40, 1), 100), Limits(1024)
    steps = make_custom_steps(
        np.arange(40), lengths, CustomBatching((Shape(1, (1024,)),), 1, packed=True), (1,)
    )
    layout = planner_for(lengths, limits, steps, devices=1).layout(Kind.PACKED)
    assert layout.longest_example == 128

    def load(longest):
        positions = {"source_positions": np.array([[[1, longest]]])}
        stacked = Stacked(
            positions, {"nsentences": np.ones(1), "real_slots": np.ones(1)}, np.ones(1)
        )
        source = SimpleNamespace(whole_samples=False, dataset=[], pad_in_bulk=lambda *_: stacked)
        survey = Survey("train", source, lengths, np.arange(40), None)
        return GroupMaker(1, range(1), False).group(survey, steps, 0, layout, ())

    assert load(128).micro_steps
    with pytest.raises(UnsupportedError, match="is 129 long"):
        load(129)
