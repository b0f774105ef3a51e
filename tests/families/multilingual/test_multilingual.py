"""`translation_multi_simple_epoch`."""

import numpy as np
import pytest
from fairseq.data import data_utils, indexed_dataset
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from support.commands import train
from support.comparisons import assert_same_run
from support.generation import assert_generates_as_stock
from support.jobs import TRANSLATION
from support.on_the_host import assert_same_as_stock, complaint, set_up
from support.training import assert_same_training

JOB = (
    f"--task translation_multi_simple_epoch --lang-pairs de-en,en-fr {TRANSLATION} "
    "--langs de,en,fr --encoder-langtok src --decoder-langtok --sampling-method temperature"
)


@pytest.fixture(scope="module")
def shards(made_up, tmp_path_factory):
    """Three of different sizes, of which the last has the longest sentences."""
    folders = [tmp_path_factory.mktemp("shard") for _ in range(3)]
    for folder, sizes in zip(folders, [(20, 8), (30, 25), (12, 40)], strict=True):
        for path in (made_up / "multi").glob("[dv]*"):
            (folder / path.name).symlink_to(path)
        for path in (made_up / "multi").glob("train*.idx"):
            whole = data_utils.load_indexed_dataset(str(path.with_suffix("")))
            builder = indexed_dataset.make_builder(f"{folder / path.stem}.bin", "mmap", 400)
            for n in range(sizes["fr-en" in path.name]):
                builder.add_item(whole[n] if folder == folders[-1] else whole[n][-9:])
            builder.finalize(str(folder / path.name))
    return f"'{':'.join(map(str, folders))}'"


@pytest.mark.parametrize(
    "flags",
    [
        "--virtual-epoch-size 50 --truncate-source --max-source-positions 100",
        "--pack --lang-tok-replacing-bos-eos --lang-tok-style mbart --sampling-method uniform",
    ],
)
def test_options(elsewhere, made_up, flags):
    elsewhere(assert_same_as_stock, made_up / "multi", JOB, flags)


def _sample(task, epoch):
    data = task.dataset("train")
    data.set_epoch(epoch)
    return [
        (pair, item["source"].tolist()) for pair, item in map(data.__getitem__, range(len(data)))
    ]


def _assert_restarts_draw_as_an_unbroken_run(*job):
    cfg, going_on = set_up(*job)
    stock = TranslationMultiSimpleEpochTask.setup_task(cfg.task)
    for epoch in range(1, 10):
        restarted = type(going_on).setup_task(cfg.task)
        restarted.load_dataset("train", epoch=epoch)
        for task in (stock, going_on):
            if epoch == 1 or task.has_sharded_data("train"):
                task.load_dataset("train", epoch=epoch)
        assert _sample(restarted, epoch) == _sample(stock, epoch) == _sample(going_on, epoch), epoch


@pytest.mark.parametrize(("sharded", "virtual"), [(True, False), (True, True), (False, True)])
def test_a_restart_draws_what_stock_draws_without_one(elsewhere, made_up, shards, sharded, virtual):
    flags = f"--virtual-epoch-size {20 if sharded else 150}" * virtual
    data = shards if sharded else made_up / "multi"
    elsewhere(_assert_restarts_draw_as_an_unbroken_run, data, JOB, flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lang-pairs de-fr", "has no files train.de-fr.*"),
        ("--langs de,en", "en-fr contains languages that are not in"),
        ("""--sampling-weights '{"main:de-en": 1}'""", "needs a weight for 'main:en-fr'"),
    ],
)
def test_what_is_wrong_is_named(elsewhere, made_up, flags, message):
    assert message in elsewhere(complaint, made_up / "multi", JOB, flags)


@pytest.mark.slow
def test_packed_training_on_shards_is_stocks(shards, tmp_path):
    ours = assert_same_training(tmp_path, shards, JOB, ours="--pack")
    np.testing.assert_equal(ours.values("train", "bsz"), ours.stock.values("train", "bsz"))
    assert len(set(ours.values("train", "bsz"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("tags", ["", "--lang-tok-replacing-bos-eos"])
def test_it_generates_as_in_stock(made_up, tmp_path, tags):
    brief = "--batch-size 16 --max-update 8 --disable-validation --cpu --num-workers 0"
    train(made_up / "multi", JOB, tags, brief, "--save-dir", tmp_path, plugin="")
    task = JOB.replace(TRANSLATION, "")
    search = "-s en -t fr --gen-subset valid --beam 2 --max-len-b 6 --batch-size 16 --path"
    assert_generates_as_stock(
        made_up / "multi", task, tags, search, tmp_path / "checkpoint_last.pt"
    )


@pytest.mark.slow
def test_each_update_is_stocks(made_up):
    ours = assert_same_run(made_up / "multi", JOB, "--max-tokens 200")
    assert "packed shapes for each of 8 devices" in ours.output
