import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_tpu.batching.deal import Layout, deal_out, replicas_of_host
from fairseq_tpu.batching.ladder import shape_ladder
from fairseq_tpu.batching.packing import packed_shapes
from fairseq_tpu.batching.padding import Packer
from fairseq_tpu.batching.ragged import Ragged
from fairseq_tpu.batching.shapes import (
    Census,
    Limits,
    Shape,
    assign,
    check_shapes,
    choose_shapes,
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
    census = [Census.of(lengths)]
    if packed:
        shapes = packed_shapes(census, limits, at_most)
    elif draw(st.booleans()):
        shapes, at_most = shape_ladder(census, limits, replicas), 5
    else:
        shapes = choose_shapes(census, at_most, limits, replicas, snug=draw(st.booleans()))
    assert len(shapes) <= at_most
    return (
        lengths,
        limits,
        Layout(shapes, replicas, limits.row_multiple, packed, *(draw(st.booleans()) for _ in "ab")),
    )


def batches(deal):
    for group, replica in itertools.product(range(len(deal)), range(deal.layout.replicas)):
        yield deal.shape(group), deal.batch(group, replica)


@given(jobs())
def test_shapes_keep_the_meaning_of_the_batch_flags(job):
    _, limits, layout = job
    for shape in layout.shapes:
        assert shape.rows * max(shape.lengths) <= (limits.max_tokens or np.inf)
        assert 1 <= shape.rows <= (limits.max_rows or np.inf)
        assert shape.rows < limits.row_multiple or shape.rows % limits.row_multiple == 0


@given(jobs(), st.none() | st.tuples(st.integers(-5, 5), st.integers(1, 5)))
def test_each_example_is_dealt_once_and_fits(job, seed):
    lengths, _, layout = job
    deal = deal_out(np.arange(len(lengths)), lengths, layout, seed)
    dealt = []
    for shape, batch in batches(deal):
        rows = np.arange(len(batch.examples)) if batch.rows is None else batch.rows
        used = np.zeros((shape.rows, lengths.shape[1]), int)
        np.add.at(used, rows, lengths[batch.examples])
        assert (used <= shape.lengths).all()
        dealt += batch.examples.tolist()
    assert sorted(dealt) == list(range(len(lengths)))
    assert all(len(deal.batch(group, 0).examples) for group in range(len(deal)))


@given(jobs(), st.data())
def test_what_is_left_of_a_plan(job, data):
    lengths, _, layout = job
    deal = deal_out(np.arange(len(lengths)), lengths, layout, (1, 1))
    done = data.draw(st.integers(0, len(deal)))
    rest = itertools.islice(batches(deal), done * layout.replicas, None)
    assert deal.examples_from(done).tolist() == sorted(i for _, b in rest for i in b.examples)
    assert Layout.from_plain_data(layout.as_plain_data()) == layout


@pytest.mark.parametrize("packed", [False, True])
def test_a_plan_follows_its_seed_and_epoch(packed):
    lengths = np.random.default_rng(0).integers(1, 30, (500, 2))
    layout = Layout((Shape(4, (64, 64)),), 2, packed=packed)
    first, again, later = (deal_out(np.arange(500), lengths, layout, (1, e)) for e in (1, 1, 2))
    assert (first.examples == again.examples).all()
    assert set(first.batch(0, 0).examples) != set(later.batch(0, 0).examples)


def test_the_search_finds_the_clusters_in_the_data():
    lengths = np.repeat([10, 30, 100], 4000)[:, None]
    shapes = choose_shapes([Census.of(lengths)], 8, Limits(1000), 2)
    assert shapes == (Shape(100, (10,)), Shape(33, (30,)), Shape(10, (100,)))


def test_shapes_hold_every_shard_and_stop_at_the_models_positions():
    shards = [np.full((50, 1), 20), np.full((3, 1), 1026)]
    shapes = choose_shapes([*map(Census.of, shards)], 2, Limits(4104, max_lengths=(1026,)), 1)
    assert shapes[-1] == Shape(4, (1026,))
    assert all((assign(shard, shapes) >= 0).all() for shard in shards)


def sentences(count, median=25, spread=0.6, ratio=1.04, longest=200):
    random = np.random.default_rng(0)
    source = random.lognormal(np.log(median), spread, count)
    target = source * ratio * random.lognormal(0, 0.2, count)
    return np.stack([source, target], axis=1).round().clip(2, longest).astype(np.int32)


def by_default(lengths, packed, replicas=8):
    census, limits = [Census.of(lengths)], Limits(4096, row_multiple=8)
    shapes = packed_shapes(census, limits) if packed else shape_ladder(census, limits, replicas)
    return deal_out(np.arange(len(lengths)), lengths, Layout(shapes, replicas, 8, packed), (1,))


@pytest.mark.parametrize(
    ("lengths", "packed", "least"),
    [
        (sentences(300_000), False, 0.85),
        (sentences(300_000, ratio=1.3), False, 0.85),
        (sentences(100_000, longest=100), True, 0.98),
    ],
)
def test_sentence_like_lengths_leave_little_padding(lengths, packed, least):
    assert min(by_default(lengths, packed).real_share(lengths)) >= least


def test_more_data_is_worth_more_shapes():
    counts = [len(by_default(sentences(n), False, 1).layout.shapes) for n in (150, 2000, 50_000)]
    assert counts[0] <= 2 < counts[1] < counts[2] <= 20


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("outlier", [(1000, 900), (260, 30)])
def test_one_long_pair_sets_no_other_row_and_is_not_alone(packed, outlier):
    lengths = sentences(100_000, longest=100)
    plain, longer = (by_default(own, packed) for own in (lengths, np.vstack([lengths, outlier])))
    assert len(longer) <= 1.02 * len(plain)
    assert max(longer.layout.shapes[-2].lengths) <= 128
    assert np.diff(longer.spans).sum(axis=(1, 2)).min() >= 32


def test_a_lone_short_example_joins_a_longer_shape():
    lengths = np.array([[2], *[[9]] * 8])
    deal = deal_out(np.arange(9), lengths, Layout((Shape(8, (4,)), Shape(3, (9,))), 1), (1,))
    assert [len(batch.examples) for _, batch in batches(deal)] == [3, 3, 3]


def test_packed_rows_take_what_rounding_leaves_of_the_budget():
    limits = Limits(4096, row_multiple=8)
    (shape,) = packed_shapes([Census.of(np.vstack([sentences(1000), (260, 30)]))], limits, 1)
    assert (shape.rows, max(shape.lengths)) == (8, 512)
    (shape,) = packed_shapes([Census.of(np.full((99, 1), 272))], limits)
    assert shape == Shape(8, (272,))


def test_many_kinds_of_example_still_pack(monkeypatch):
    monkeypatch.setattr("fairseq_tpu.batching.packing._MOST_KINDS", 300)
    lengths = sentences(5000)
    deal = by_default(lengths, packed=True)
    for shape, batch in batches(deal):
        for column, room in zip(lengths[batch.examples].T, shape.lengths, strict=True):
            assert np.bincount(batch.rows, column).max(initial=0) <= room
    assert deal.real_share(lengths)[0] > 0.85


def test_an_example_that_fits_no_shape_is_named():
    with pytest.raises(UsageError, match=r"example 1 .* \[9\] tokens"):
        deal_out(np.arange(2), np.array([[3], [9]]), Layout((Shape(2, (8,)),), 1), None)


def checksum(deal):
    found = 0
    for shape, batch in batches(deal):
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
def test_each_version_deals_as_it_did(shapes, packed, alike, seed, checksums):
    """A checkpoint's step means nothing otherwise. Those of version 1 are release 6ee4ac3's."""
    lengths = sentences(1000)
    stored = {"shapes": shapes, "replicas": 4, "row_multiple": 8, "packed": packed, "alike": alike}
    layouts = [Layout.from_plain_data(stored | own) for own in ({}, {"dealing": 2})]
    deals = [deal_out(np.arange(5, 1000), lengths, layout, seed) for layout in layouts]
    assert tuple(map(checksum, deals)) == checksums


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1))
def test_ragged_sequences_behave_as_lists(lists):
    def each(ragged):
        return [own.tolist() for own in np.split(ragged.values, ragged.ends[:-1])]

    ragged = Ragged.of([np.array(own, int) for own in lists])
    assert each(ragged.prepended(7).appended(8)) == [[7, *own, 8] for own in lists]
    assert each(ragged.truncated(2)) == [own[:2] for own in lists]
    assert each(ragged.stripped(2)) == [list(bytes(own).strip(b"\2")) for own in lists]
    assert each(ragged.appended(8).shifted(None)) == [[8, *own] for own in lists]
    assert ragged.count(ragged.values == 1).tolist() == [own.count(1) for own in lists]


def test_alike_batches_are_runs_of_the_sorted_lengths():
    lengths = np.random.default_rng(0).permutation(640)[:, None] + 1
    deal = deal_out(np.arange(640), lengths, Layout((Shape(4, (640,)),), 8, alike=True), (1,))
    assert all(np.ptp(lengths[batch.examples]) == 3 for _, batch in batches(deal))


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


def test_packer_restarts_positions_whichever_side_was_padded():
    tokens = np.array([[0, 0, 5], [6, 7, 0], [8, 9, 4]])
    packer = Packer(tokens != 0, np.array([0, 0, 1]), (3, 4))
    assert packer.tokens(tokens, 1).tolist() == [[5, 6, 7, 1], [8, 9, 4, 1], [1, 1, 1, 1]]
    assert packer.segments().tolist() == [[1, 2, 2, 0], [3, 3, 3, 0], [0, 0, 0, 0]]
    assert packer.positions().tolist() == [[1, 1, 2, 0], [1, 2, 3, 0], [0, 0, 0, 0]]


@given(st.integers(1, 64), st.sampled_from([1, 4, 8]), st.integers(1, 3), st.integers(1, 3000))
def test_the_hosts_rows_partition_each_global_batch(hosts, per_host, turns, examples):
    devices = hosts * per_host
    lengths = np.random.default_rng(examples).integers(1, 17, (examples, 1))
    layout = Layout((Shape(4, (8,)), Shape(2, (16,))), devices * turns)
    deal = deal_out(np.arange(examples), lengths, layout, (1, 1))
    own = [replicas_of_host(layout.replicas, devices, host, hosts) for host in range(hosts)]
    assert {replicas.shape for replicas in own} == {(turns, per_host)}
    for group in range(min(len(deal), 3)):
        rows = [i for replicas in own for r in replicas.flat for i in deal.batch(group, r).examples]
        whole = [i for start, end in deal.spans[group] for i in deal.examples[start:end]]
        assert sorted(rows) == sorted(set(whole))
