"""A checkpoint's place in an epoch: whatever changes, each example comes once."""

from types import SimpleNamespace

import numpy as np
import pytest
from fairseq.data import FairseqDataset
from fairseq.dataclass.configs import FairseqConfig
from fairseq.tasks import FairseqTask
from hypothesis import given
from hypothesis import strategies as st

from fairseq_tpu.data.batching.custom_batches import CustomBatching
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.feeding.iterator import Feed, GroupIterator
from fairseq_tpu.data.feeding.schedule import Schedule
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.errors import UsageError

LENGTHS = (np.arange(48, dtype=np.int32).reshape(24, 2) * 7) % 11 + 1
LENGTHS[5] = 20


class Pairs(FairseqDataset):
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return index

    def collater(self, samples):
        return samples

    def num_tokens(self, index):
        return LENGTHS[index].max()

    size = num_tokens

    def ordered_indices(self):
        return np.lexsort([np.random.permutation(len(self)), LENGTHS.max(axis=1)])


def config(replicas=2, update_freq=1, seed=1, skip_remainder_batch=False, **flags):
    data = {"max_tokens": 20, "required_batch_size_multiple": 1, **flags}
    return SimpleNamespace(
        common=SimpleNamespace(seed=seed),
        dataset=SimpleNamespace(**{**vars(FairseqConfig.dataset), **_FOLLOWING, **data}),
        optimization=SimpleNamespace(
            update_freq=[update_freq], skip_remainder_batch=skip_remainder_batch
        ),
        distributed_training=SimpleNamespace(distributed_world_size=replicas),
    )


_FOLLOWING = {"update_epoch_batch_itr": False}
"""A flag whose default follows another."""


class Task(FairseqTask):
    def has_sharded_data(self, split):
        return False


def iterator_for(cfg, custom_batching=None):
    source = SimpleNamespace(shuffled=True, dataset=Pairs())
    survey = Survey("train", source, LENGTHS, np.arange(24), None)
    replicas = cfg.distributed_training.distributed_world_size
    surveyor = SimpleNamespace(
        cfg=cfg, task=Task(None), replicas=replicas, resampled=lambda survey, epoch: survey
    )
    maker = SimpleNamespace(
        group=lambda survey, steps, step, *rest: [x.examples.tolist() for x in steps.batches(step)]
    )

    def feed(schedule):
        def open_loader(make, steps, seed):
            return (make(step) for step in steps)

        return Feed(survey, schedule.steps, maker, open_loader, (), lambda: None)

    return GroupIterator(Schedule(surveyor, survey, 2, custom_batching), feed)


def rest_of(iterator):
    return [[n for batch in group for n in batch] for group in iterator.next_epoch_itr()]


def stock_ranks(cfg):
    data, ranks = cfg.dataset, cfg.distributed_training.distributed_world_size
    return [
        Task(None).get_batch_iterator(
            *(Pairs(), data.max_tokens, data.batch_size),
            seed=cfg.common.seed,
            num_shards=ranks,
            shard_id=rank,
            epoch=2,
            grouped_shuffling=data.grouped_shuffling,
            skip_remainder_batch=cfg.optimization.skip_remainder_batch,
        )
        for rank in range(ranks)
    ]


configs = st.builds(
    config,
    replicas=st.integers(1, 4),
    update_freq=st.integers(1, 3),
    max_tokens=st.sampled_from([20, 20, 45]),
    batch_size=st.sampled_from([None, None, 2]),
)


@given(configs, st.booleans(), st.booleans())
def test_each_replica_gets_the_batches_of_its_rank(cfg, grouped, skip):
    cfg.dataset.grouped_shuffling, cfg.optimization.skip_remainder_batch = grouped, skip
    expected = zip(*(rank.next_epoch_itr() for rank in stock_ranks(cfg)), strict=True)
    assert list(iterator_for(cfg).next_epoch_itr()) == list(map(list, expected))


@given(st.lists(st.tuples(configs, st.booleans(), st.integers(0, 3)), min_size=2, max_size=4))
def test_any_changes_on_the_way_lose_and_repeat_nothing(runs):
    state, seen = None, []
    for number, (cfg, has_custom_batches, steps) in enumerate(runs, 1):
        replicas = cfg.distributed_training.distributed_world_size
        custom_batching = (
            CustomBatching((Shape(2, (20, 20)),), replicas) if has_custom_batches else None
        )
        iterator = iterator_for(cfg, custom_batching)
        if state is not None:
            iterator.load_state_dict(state)
        served = iterator.next_epoch_itr()
        for _ in range(99 if number == len(runs) else steps):
            seen += [n for batch in next(served, []) for n in batch]
        if (state := iterator.state_dict())["epoch"] == 3:
            break
    assert sorted(seen) == list(range(24))


@given(configs, configs, st.integers(1, 2))
def test_a_stock_checkpoint_goes_on_at_its_next_batch(before, now, steps):
    ranks = stock_ranks(before)
    served = [rank.next_epoch_itr() for rank in ranks]
    batches = [
        next(iterator, []) for _ in range(min(steps, len(ranks[0]) - 1)) for iterator in served
    ]
    iterator = iterator_for(now)
    iterator.stock_cfg = before
    iterator.load_state_dict(ranks[0].state_dict())
    rest = [batch for group in iterator.next_epoch_itr() for batch in group if batch]
    assert sorted(n for batch in batches + rest for n in batch) == list(range(24))
    if vars(before.dataset) == vars(now.dataset):
        assert rest == [batch for step in zip(*served, strict=True) for batch in step if batch]


def test_stock_goes_on_from_ours_even_after_another_world_size():
    first, second = iterator_for(config(replicas=1)), iterator_for(config(replicas=2))
    served = first.next_epoch_itr()
    for _ in range(4):
        next(served)
    second.load_state_dict(first.state_dict())
    served = second.next_epoch_itr()
    next(served)
    state, ranks = second.state_dict(), stock_ranks(config(replicas=2))
    for rank in ranks:
        rank.load_state_dict(state)
    expected = zip(*(rank.next_epoch_itr() for rank in ranks), strict=True)
    assert list(served) == list(map(list, expected)) != []


def test_other_data_starts_the_epoch_again_and_a_newer_format_is_refused(caplog):
    first, second = iterator_for(config()), iterator_for(config(seed=2))
    next(first.next_epoch_itr())
    second.load_state_dict(state := first.state_dict())
    assert sum(map(len, rest_of(second))) == 24
    assert "another seed, so epoch 2 starts again" in caplog.text
    state["fairseq_tpu"]["version"] += 1
    with pytest.raises(UsageError, match="newer fairseq_tpu"):
        second.load_state_dict(state)


# As release 6ee4ac3 stored its place after two steps, and the steps that it would have gone on to.
RELEASED = [
    [
        {
            "version": 2,
            "epoch": 2,
            "iterations_in_epoch": 2,
            "shuffle": True,
            "fairseq_tpu": {
                "version": 1,
                "data": 392810487,
                "history": [
                    {
                        "layout": {
                            "shapes": [[3, 12, 12], [2, 20, 20]],
                            "replicas": 2,
                            "row_multiple": 1,
                            "packed": False,
                            "alike": False,
                        },
                        "steps": 2,
                    }
                ],
            },
        },
        [[5], [17, 3, 20, 15, 9, 14], [13, 4, 16, 22, 6, 19]],
    ],
    [
        {
            "version": 2,
            "epoch": 2,
            "iterations_in_epoch": 2,
            "shuffle": True,
            "fairseq_tpu": {
                "version": 1,
                "data": 392810487,
                "history": [
                    {
                        "layout": {
                            "shapes": [[1, 20, 20]],
                            "replicas": 2,
                            "row_multiple": 1,
                            "packed": True,
                            "alike": False,
                        },
                        "steps": 2,
                    }
                ],
            },
        },
        [[11, 9, 0, 22], [10, 13, 12, 7, 1], [20, 15, 4, 3, 14]],
    ],
]


@pytest.mark.parametrize(("state", "rest"), RELEASED)
def test_the_first_releases_place_in_an_epoch(state, rest):
    stored = CustomBatching.from_plain_data(
        state["fairseq_tpu"]["history"][0]["layout"] | {"dealing": 2}
    )
    same, by_default = iterator_for(config(), stored), iterator_for(config())
    for iterator in (same, by_default):
        len(iterator)  # As for the log's first lines.
        iterator.load_state_dict(state)
    assert rest_of(same) == rest
    first = next(by_default.next_epoch_itr())
    again = iterator_for(config())
    again.load_state_dict(by_default.state_dict())
    seen = np.concatenate([*first, *rest_of(again)])
    assert sorted(seen) == sorted(np.concatenate(rest))
