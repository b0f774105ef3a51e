"""Replay, and models with habits of their own."""

import re

import numpy as np
import pytest
from support.commands import TEST_PLUGIN, reference, refusal, train, xla
from support.comparisons import assert_parity, assert_same_updates
from support.jobs import ADAM, ONE_SHAPE, SMALL_BATCHES, TRANSLATION

slow = pytest.mark.slow
HABITUAL = (
    f"{TRANSLATION} {ONE_SHAPE} --arch habitual --max-update 6 --no-save --disable-validation"
)


def habit(name, **more):
    return {"plugin": TEST_PLUGIN, "env": {"HABIT": name, **more}}


@slow
def test_replay_gives_the_losses_of_tracing(pairs):
    job = (pairs, TRANSLATION, SMALL_BATCHES, xla(2), "--max-update 100 --no-save --dropout 0.2")
    job += ("--encoder-layerdrop 0.2 --lr-scheduler inverse_sqrt --warmup-updates 30",)
    replayed, traced = train(*job), train(*job, "--no-replay")
    assert replayed.raw() == traced.raw()
    assert replayed.values("valid", "loss").tolist() == traced.values("valid", "loss").tolist()
    assert "differs" not in replayed.output
    assert traced.graphs()[1] == 0


@slow
def test_each_update_has_its_own_dropout():
    job = (
        "--task dummy_lm --arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16 "
        "--dict-size 40"
    )
    job += (
        " --tokens-per-sample 16 --batch-size 2 --optimizer sgd --lr 0 --max-update 8 "
        "--disable-validation --no-save"
    )
    assert len(set(train(job, xla(2), "--dropout 0.3").losses())) == 8


@slow
def test_a_value_that_keeps_changing_is_traced_each_time(pairs):
    ours = train(pairs, HABITUAL, "--parity", xla(2), **habit("anneals"))
    assert "every update is traced anew, which is slower: HabitualModel" in ours.output
    assert_same_updates(ours, train(pairs, HABITUAL, "--parity", reference(2), **habit("anneals")))


@slow
def test_a_python_value_frozen_into_a_replay_is_caught(pairs):
    result = train(pairs, HABITUAL, xla(2), fails=True, **habit("anneals", VOUCH="1"))
    assert "the captured value 0.75 is now 0.625" in result.output.splitlines()[-1]
    assert "add --no-replay" in result.output.splitlines()[-1]


@slow
def test_a_later_read_stops_the_run_at_its_line(pairs):
    result = train(pairs, HABITUAL, xla(1), fails=True, **habit("reads_later"))
    assert re.search(r"error: .*user_plugin/__init__.py:.* reads a tensor's value", result.output)


@slow
def test_an_unplanned_compile_warns_once(pairs):
    result = train(pairs, HABITUAL, xla(2), **habit("branches"))
    (warning,) = [line for line in result.output.splitlines() if "unplanned compile" in line]
    assert "a Python value changed its operations" in warning
    assert result.graphs()[1] > 0
    assert np.isfinite(result.losses()).sum() == 6


@slow
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("sees_padding", "", "--arch habitual: padding changes its result"),
        ("reads", "", "reads a tensor's value on the host"),
        ("falls_back", "", "runs aten::_unique2 on the host"),
        (
            "sees_padding",
            "--pack --max-tokens 256",
            "--pack cannot keep examples apart in HabitualModel",
        ),
    ],
)
def test_what_cannot_keep_its_loss_is_refused(pairs, name, flags, message):
    refused = refusal(pairs, HABITUAL, flags, xla(2), **habit(name))
    assert message in refused
    assert ("user_plugin/__init__.py:" in refused) == ("--pack" not in message)


@slow
def test_fconv_trains_on_padded_batches(pairs):
    model = "--arch fconv --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16"
    layers = "--encoder-layers '[(16, 3)]' --decoder-layers '[(16, 3)]' --max-update 4"
    assert_parity(pairs, model, layers, ADAM, ONE_SHAPE, devices=2)


@slow
def test_an_exception_in_a_worker_ends_the_run(pairs):
    job = (
        pairs,
        TRANSLATION,
        ONE_SHAPE,
        "--task failing_data --max-epoch 1 --disable-validation --num-workers 2",
    )
    result = train(*job, xla(2), plugin=TEST_PLUGIN, fails=True)
    assert "LookupError: example 77 is unreadable" in result.output
