"""Batches of our own, for `--pack` and `--input-shapes`."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.lengths import sentences

from fairseq_tpu.data.batching.custom_batches import CustomBatching, make_custom_steps
from fairseq_tpu.data.batching.packing import packed_shapes
from fairseq_tpu.data.batching.ragged import Ragged
from fairseq_tpu.data.batching.shapes import (
    LengthHistogram,
    Limits,
    Shape,
    check_shapes,
    parse_shapes,
)
from fairseq_tpu.errors import UsageError


@st.composite
def jobs(draw):
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    longest = draw(st.sampled_from([3, 40, 300, 250_000]))
    lengths = random.integers(1, longest + 1, (draw(st.integers(1, 400)), draw(st.integers(1, 2))))
    budgets = st.integers(longest, 20 * longest)
    if draw(st.booleans()):  # One example far longer than the rest.
        lengths[1:] = lengths[1:] // 8 + 1
    max_tokens, max_rows = draw(
        st.tuples(budgets, st.none() | st.integers(1, 40))
        | st.tuples(st.none(), st.integers(1, 40))
    )
    limits = Limits(max_tokens, max_rows, draw(st.sampled_from([1, 8])))
    replicas, at_most = draw(st.sampled_from([1, 2, 8])), draw(st.integers(1, 6))
    packed = longest < 1000 and draw(st.booleans())
    histogram = [LengthHistogram.of(lengths)]
    if packed:
        shapes = packed_shapes(histogram, limits, at_most)
    else:
        sizes = np.unique(np.quantile(lengths.max(axis=1), np.linspace(1, 0, at_most, False)))
        sizes = np.unique(np.ceil(sizes).astype(int)).tolist()
        shapes = tuple(Shape(limits.rows_for(n), (n,) * lengths.shape[1]) for n in sizes)
    assert len(shapes) <= at_most
    return (
        lengths,
        limits,
        CustomBatching(
            shapes, replicas, limits.row_multiple, packed, *(draw(st.booleans()) for _ in "ab")
        ),
    )


def batches(custom_steps):
    for group, replica in itertools.product(
        range(len(custom_steps)), range(custom_steps.batching.replicas)
    ):
        yield custom_steps.shape(group), custom_steps.batch(group, replica)


@given(jobs())
def test_shapes_keep_the_meaning_of_the_batch_flags(job):
    _, limits, custom_batching = job
    for shape in custom_batching.shapes:
        assert shape.rows * max(shape.lengths) <= (limits.max_tokens or np.inf)
        assert 1 <= shape.rows <= (limits.max_rows or np.inf)
        assert shape.rows < limits.row_multiple or shape.rows % limits.row_multiple == 0


@given(jobs(), st.none() | st.tuples(st.integers(-5, 5), st.integers(1, 5)))
def test_each_example_comes_once_and_fits(job, seed):
    lengths, _, custom_batching = job
    custom_steps = make_custom_steps(np.arange(len(lengths)), lengths, custom_batching, seed)
    given_shape = []
    for shape, batch in batches(custom_steps):
        rows = np.arange(len(batch.examples)) if batch.rows is None else batch.rows
        used = np.zeros((shape.rows, lengths.shape[1]), int)
        np.add.at(used, rows, lengths[batch.examples])
        assert (used <= shape.lengths).all()
        given_shape += batch.examples.tolist()
    assert sorted(given_shape) == list(range(len(lengths)))
    assert all(len(custom_steps.batch(group, 0).examples) for group in range(len(custom_steps)))


@given(jobs(), st.data())
def test_what_is_left_of_a_plan(job, data):
    lengths, _, custom_batching = job
    custom_steps = make_custom_steps(np.arange(len(lengths)), lengths, custom_batching, (1, 1))
    done = data.draw(st.integers(0, len(custom_steps)))
    rest = itertools.islice(batches(custom_steps), done * custom_batching.replicas, None)
    assert custom_steps.examples_from(done).tolist() == sorted(
        i for _, b in rest for i in b.examples
    )
    assert CustomBatching.from_plain_data(custom_batching.as_plain_data()) == custom_batching


@pytest.mark.parametrize("packed", [False, True])
def test_a_plan_follows_its_seed_and_epoch(packed):
    lengths = np.random.default_rng(0).integers(1, 30, (500, 2))
    custom_batching = CustomBatching((Shape(4, (64, 64)),), 2, packed=packed)
    first, again, later = (
        make_custom_steps(np.arange(500), lengths, custom_batching, (1, e)) for e in (1, 1, 2)
    )
    assert (first.examples == again.examples).all()
    assert set(first.batch(0, 0).examples) != set(later.batch(0, 0).examples)


def test_packed_shapes_hold_every_shard():
    shards = [np.full((5000, 1), 20), np.full((1, 1), 1026)]
    shapes = packed_shapes([*map(LengthHistogram.of, shards)], Limits(4104))
    assert shapes[0].lengths == (128,) and shapes[1].holds([1026])


def packed_steps(lengths):
    shapes = packed_shapes([LengthHistogram.of(lengths)], Limits(4096, row_multiple=8))
    return make_custom_steps(
        np.arange(len(lengths)), lengths, CustomBatching(shapes, 8, 8, packed=True), (1,)
    )


def real_share(custom_steps, lengths):
    return lengths.sum() / sum(shape.slots for shape, _ in batches(custom_steps))


def test_sentence_like_lengths_leave_little_padding():
    lengths = sentences(100_000, longest=100)
    assert real_share(packed_steps(lengths), lengths) >= 0.98


@pytest.mark.parametrize("outlier", [(1000, 900), (260, 30)])
def test_one_long_pair_sets_no_other_row_and_is_not_alone(outlier):
    lengths = sentences(100_000, longest=100)
    plain, longer = (packed_steps(variant) for variant in (lengths, np.vstack([lengths, outlier])))
    assert len(longer) <= 1.02 * len(plain)
    assert max(longer.batching.shapes[-2].lengths) <= 128
    assert np.diff(longer.spans).sum(axis=(1, 2)).min() >= 32


def test_a_lone_short_example_joins_a_longer_shape():
    lengths = np.array([[2], *[[9]] * 8])
    custom_steps = make_custom_steps(
        np.arange(9), lengths, CustomBatching((Shape(8, (4,)), Shape(3, (9,))), 1), (1,)
    )
    assert [len(batch.examples) for _, batch in batches(custom_steps)] == [3, 3, 3]


def test_packed_rows_take_what_rounding_leaves_of_the_budget():
    limits = Limits(4096, row_multiple=8)
    (shape,) = packed_shapes(
        [LengthHistogram.of(np.vstack([sentences(1000), (260, 30)]))], limits, 1
    )
    assert (shape.rows, max(shape.lengths)) == (8, 512)
    (shape,) = packed_shapes([LengthHistogram.of(np.full((99, 1), 272))], limits)
    assert shape == Shape(8, (272,))


def test_many_kinds_of_example_still_pack(monkeypatch):
    monkeypatch.setattr("fairseq_tpu.data.batching.packing._MOST_KINDS", 300)
    lengths = sentences(50_000)
    custom_steps = packed_steps(lengths)
    for shape, batch in batches(custom_steps):
        for column, room in zip(lengths[batch.examples].T, shape.lengths, strict=True):
            assert np.bincount(batch.rows, column).max(initial=0) <= room
    assert real_share(custom_steps, lengths) > 0.85


def test_an_example_that_fits_no_shape_is_named():
    with pytest.raises(UsageError, match=r"example 1 .* \[9\] tokens"):
        make_custom_steps(
            np.arange(2), np.array([[3], [9]]), CustomBatching((Shape(2, (8,)),), 1), None
        )


def checksum(custom_steps):
    found = 0
    for shape, batch in batches(custom_steps):
        rows = [] if batch.rows is None else batch.rows.tolist()
        found = zlib.crc32(str((str(shape), batch.examples.tolist(), rows)).encode(), found)
    return found


BUCKETS, ROW = [[16, 20, 20], [8, 48, 48], [8, 99, 99], [8, 200, 200]], [[4, 200, 208]]


@pytest.mark.parametrize(
    ("shapes", "packed", "alike", "seed", "checksums"),
    [
        (BUCKETS, False, False, (1, 2, 0), (3067938533, 3339479219)),
        (BUCKETS, False, False, None, (2132101782, 298890006)),
        (BUCKETS, False, True, (1, 2, 0), (1324548458, 1324548458)),
        (ROW, True, False, (1, 2, 0), (187560636, 4231196105)),
        (ROW, True, False, None, (202738699, 4091580377)),
    ],
)
def test_each_version_batches_as_it_did(shapes, packed, alike, seed, checksums):
    """A checkpoint's step means nothing otherwise. Those of version 1 are release 6ee4ac3's."""
    lengths = sentences(1000)
    stored = {"shapes": shapes, "replicas": 4, "row_multiple": 8, "packed": packed, "alike": alike}
    custom_batchings = [
        CustomBatching.from_plain_data(stored | extra) for extra in ({}, {"dealing": 2})
    ]
    has_custom_batches = [
        make_custom_steps(np.arange(5, 1000), lengths, custom_batching, seed)
        for custom_batching in custom_batchings
    ]
    assert tuple(map(checksum, has_custom_batches)) == checksums


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1))
def test_ragged_sequences_behave_as_lists(lists):
    def each(ragged):
        return [row.tolist() for row in np.split(ragged.values, ragged.ends[:-1])]

    ragged = Ragged.of([np.array(row, int) for row in lists])
    assert each(ragged.prepended(7).appended(8)) == [[7, *row, 8] for row in lists]
    assert each(ragged.truncated(2)) == [row[:2] for row in lists]
    assert each(ragged.stripped(2)) == [list(bytes(row).strip(b"\2")) for row in lists]
    assert each(ragged.appended(8).shifted(None)) == [[8, *row] for row in lists]
    assert ragged.count(ragged.values == 1).tolist() == [row.count(1) for row in lists]


def test_alike_batches_are_runs_of_the_sorted_lengths():
    lengths = np.random.default_rng(0).permutation(640)[:, None] + 1
    custom_steps = make_custom_steps(
        np.arange(640), lengths, CustomBatching((Shape(4, (640,)),), 8, alike=True), (1,)
    )
    assert all(np.ptp(lengths[batch.examples]) == 3 for _, batch in batches(custom_steps))


@given(
    st.lists(
        st.tuples(st.integers(1, 999), st.integers(1, 999)), min_size=1, unique_by=lambda s: s[1]
    ),
    st.sampled_from("xX*"),
)
def test_named_shapes_are_read_back(pairs, times):
    shapes = parse_shapes([f"{rows}{times}{length}" for rows, length in pairs], 2)
    assert shapes == tuple(Shape(r, (n, n)) for r, n in sorted(pairs, key=lambda s: s[1]))
    assert parse_shapes(",".join(map(str, shapes)), 2) == shapes


@given(st.text("0123456789x/*, -²", max_size=12))
def test_any_text_is_shapes_or_a_usage_error(text):
    try:
        shapes = parse_shapes(text, 2)
    except UsageError as error:
        assert "--input-shapes" in str(error)
    else:
        assert all(shape.rows > 0 and min(shape.lengths) > 0 for shape in shapes)


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        (Limits(max_tokens=100), "--max-tokens 100"),
        (Limits(max_rows=8), "--batch-size 8"),
        (Limits(max_rows=16, row_multiple=8), "--required-batch-size-multiple"),
        (Limits(max_rows=16, length_multiple=8), "--required-seq-len-multiple"),
    ],
)
def test_named_shapes_must_agree_with_the_other_flags(limits, flag):
    with pytest.raises(UsageError, match=flag):
        check_shapes([Shape(12, (30,))], limits)
