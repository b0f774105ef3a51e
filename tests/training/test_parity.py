"""The XLA side against fairseq's own modules, criterion, optimizer and update."""

import numpy as np
import pytest
from support.commands import reference, train, xla
from support.comparisons import assert_parity, assert_same_tensors, assert_same_updates, load
from support.jobs import (
    ADAM,
    DECODER,
    ENCODER,
    ONE_SHAPE,
    SMALL_BATCHES,
    SMOOTHED,
    TRANSFORMER,
    TRANSLATION,
)
from support.sharding import assert_really_sharded, dump_graphs, read_graphs

slow = pytest.mark.slow
FIFTY = f"{TRANSLATION} {SMALL_BATCHES} --report-accuracy --max-update 50 --parity --no-save"


@pytest.fixture(scope="module")
def stock_fifty(pairs):
    return train(pairs, FIFTY, reference(8))


def test_fifty_updates_on_8_devices(pairs, stock_fifty):
    ours = train(pairs, FIFTY, xla(8), "--metrics-debug")
    assert_same_updates(ours, stock_fifty)
    per_token = ours.values("train_inner", "loss")
    assert per_token[-1] < 0.8 * per_token[0]
    for key in ("loss", "nll_loss", "wpb", "bsz", "accuracy"):
        np.testing.assert_allclose(
            ours.values("train", key), stock_fifty.values("train", key), 1e-3
        )
    np.testing.assert_allclose(
        ours.values("valid", "loss"), stock_fifty.values("valid", "loss"), 1e-4
    )
    graphs, late = ours.graphs()
    assert graphs <= 2 * 2
    assert late == 0
    assert not ours.host_operations()
    assert "no TPU found" in ours.output or "passes over" in ours.output


@slow
def test_one_device_works_through_8_replicas(pairs, stock_fifty):
    assert_same_updates(train(pairs, FIFTY, xla(1), "--emulate-replicas 8"), stock_fifty)


@slow
def test_bf16_is_close(pairs, stock_fifty):
    ours = train(pairs, FIFTY, xla(8), "--bf16")
    np.testing.assert_allclose(ours.losses(), stock_fifty.losses(), rtol=1e-2)
    assert not np.allclose(ours.losses(), stock_fifty.losses(), rtol=1e-5)


@slow
def test_bf16_is_for_matmuls_alone(pairs, tmp_path):
    dump_graphs(
        tmp_path,
        pairs,
        TRANSLATION,
        xla(8),
        "--input-shapes 4x64 --bf16 --update-freq 2 --no-sharding",
    )
    gradient, optimizer = read_graphs(tmp_path, "before")
    wide = [i.shapes[0] for i in gradient if i.operation == "dot" and i.type[:4] != "bf16"]
    assert [shape[:2] for shape in wide] == [[4, 2]] * 3, "only each attention's scores, by head"
    assert not [
        i
        for i in gradient
        if i.operation in ("reduce", "exponential", "rsqrt") and "bf16" in i.type
    ]
    assert not [i for i in optimizer if "bf16" in i.type]


@slow
@pytest.mark.parametrize(
    "optimizer",
    [
        f"{ADAM} --weight-decay 0.1 --lr-scheduler inverse_sqrt --warmup-updates 4",
        "--optimizer adafactor --lr 1e-2 --beta1 0.9 --weight-decay 0.1 "
        "--lr-scheduler polynomial_decay --total-num-update 12",
        "--optimizer adafactor --lr 0.1 --scale-parameter --lr-scheduler triangular "
        "--max-lr 0.2 --lr-period-updates 6",
        "--optimizer sgd --lr 0.5 --momentum 0.9 --weight-decay 0.01 "
        "--lr-scheduler cosine --warmup-updates 2",
        "--optimizer nag --lr 0.5,0.2 --momentum 0.9 --weight-decay 0.01 --warmup-updates 3",
    ],
    ids=["adam", "adafactor", "adafactor-scaled", "sgd", "nag"],
)
def test_each_optimizer_with_clipping_and_accumulation(pairs, tmp_path, optimizer):
    job = (pairs, TRANSFORMER, SMOOTHED, optimizer, SMALL_BATCHES)
    job += ("--clip-norm 0.5 --update-freq 3 --max-update 10 --parity --disable-validation",)
    ours = train(*job, xla(8), "--save-dir", tmp_path / "ours")
    stock = train(*job, reference(8), "--save-dir", tmp_path / "stock")
    assert_same_updates(ours, stock)
    assert ours.values("train_inner", "clip").any()
    assert ours.graphs() == (len(ours.shapes()) + 1, 0)
    ours, stock = load(tmp_path / "ours"), load(tmp_path / "stock")
    assert_same_tensors(ours["model"], stock["model"])
    states = [checkpoint["last_optimizer_state"]["state"] for checkpoint in (ours, stock)]
    keys = [{index: set(slots) - {"RMS"} for index, slots in state.items()} for state in states]
    assert keys[0] == keys[1]


@slow
def test_under_fp16_a_dropped_layer_moves_as_in_fairseqs_flat_optimizer(pairs, tmp_path):
    job = (pairs, TRANSLATION, "--batch-size 4 --encoder-layerdrop 0.999 --weight-decay 1 --fp16")
    job += ("--max-update 2 --disable-validation --fp16-init-scale 1 --save-dir",)
    train(*job, tmp_path / "ours", ONE_SHAPE, xla(1))
    train(*job, tmp_path / "stock", "--cpu --fp16-no-flatten-grads", plugin="")
    name = "encoder.layers.0.final_layer_norm.weight"
    ours, stock = (load(tmp_path / side)["model"][name].float() for side in ("ours", "stock"))
    assert ours.allclose(stock, atol=1e-3) and stock.max() < 0.99


@slow
@pytest.mark.parametrize("backend", ["pytorch_ddp", "legacy_ddp"])
def test_layer_drop_skips_the_layers_that_fairseq_skips(pairs, tmp_path, backend):
    job = (
        f"--ddp-backend {backend}",
        pairs,
        TRANSLATION,
        ONE_SHAPE,
        "--encoder-layers 2 --decoder-layers 3 --activation-fn gelu --dropout 0 --weight-decay 0.1",
    )
    job += (
        "--encoder-layerdrop 0.5 --decoder-layerdrop 0.2 --seed 11 --update-freq 2 "
        "--max-update 12 --disable-validation",
    )
    ours = train(*job, xla(2), "--save-dir", tmp_path / "ours")
    stock = train(*job, reference(2), "--save-dir", tmp_path / "stock")
    assert_same_updates(ours, stock)
    assert ours.graphs() == (2, 0)
    ours, stock = (
        load(tmp_path / side)["last_optimizer_state"]["state"] for side in ("ours", "stock")
    )
    steps = [{index: slots["step"] for index, slots in state.items()} for state in (ours, stock)]
    assert steps[0].items() <= steps[1].items()
    assert (len(set(steps[0].values())) > 1) == (backend == "pytorch_ddp")


@slow
def test_the_whole_data_set_in_our_own_batches_gives_stocks_gradient(pairs):
    job = (
        pairs,
        TRANSLATION,
        "--max-tokens 512 --update-freq 999 --dropout 0 --max-update 4 --no-save",
    )
    ours, stock = train(*job, "--pack", xla(8)), train(*job, "--cpu", plugin="")
    assert not stock.raw()
    for tag, key in [("train", "loss"), ("train", "gnorm"), ("train", "wpb"), ("valid", "loss")]:
        assert len(ours.values(tag, key)) == 4
        np.testing.assert_allclose(ours.values(tag, key), stock.values(tag, key), rtol=1e-4)


@slow
@pytest.mark.parametrize(
    "variant",
    [
        "--criterion cross_entropy --sentence-avg --required-seq-len-multiple 32 "
        "--encoder-learned-pos",
        f"{SMOOTHED} --ignore-prefix-size 2 --pack --max-tokens 256 --decoder-learned-pos",
    ],
    ids=["sentence-avg", "packed-prefix"],
)
def test_post_norm_variants(pairs, variant):
    model = f"--arch transformer {ENCODER} {DECODER} {ADAM}"
    assert_parity(pairs, model, ONE_SHAPE, variant, "--max-update 5", devices=2)


@slow
def test_the_update_is_really_sharded(pairs, tmp_path):
    assert_really_sharded(tmp_path, pairs, TRANSLATION)


@slow
def test_validation_has_no_dropout(pairs):
    job = (pairs, TRANSLATION, ONE_SHAPE, "--dropout 0.5 --encoder-layerdrop 0.5 --lr 0 --no-save")
    job += ("--max-update 2 --validate-interval-updates 1",)
    ours, stock = train(*job, xla(2)), train(*job, reference(2))
    np.testing.assert_allclose(ours.values("valid", "loss"), stock.values("valid", "loss"), 1e-5)
    assert ours.graphs() == (3, 0)


def test_37_pairs_on_8_devices_count_once(prepare, text, tmp_path):
    for name, lines in {"train": 37, "valid": 1, "test": 1}.items():
        for language in ("en", "es"):
            head = (text / f"{name}.{language}").read_text().splitlines(keepends=True)[:lines]
            (tmp_path / f"{name}.{language}").write_text("".join(head))
    data = prepare("translation", tmp_path, "-s en -t es --vocab-size 200")
    job = (
        data,
        TRANSLATION,
        "--batch-size 4 --update-freq 3 --max-epoch 2 --sentence-avg --no-save",
    )
    ours = train(*job, xla(8))
    assert [size for *_, size in ours.raw()] == [37, 37]
    assert np.isfinite([*ours.losses(), *ours.values("valid", "loss")]).all()
    assert ours.values("valid", "bsz").tolist() == [1, 1]
