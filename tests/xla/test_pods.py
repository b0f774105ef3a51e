"""Real processes on loopback, whose devices JAX joins into one mesh."""

import signal
import socket

import numpy as np
import pytest
from support.commands import (
    FAULTY,
    LOGGING,
    PLUGIN,
    TEST_PLUGIN,
    free_address,
    pod,
    reference,
    refusal,
    results,
    run,
    start,
    train,
    xla,
)
from support.comparisons import assert_same_tensors, load
from support.generation import assert_same_output
from support.jobs import MBART, ONE_SHAPE, TRANSLATION, WAV2VEC

pytestmark = pytest.mark.slow
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_b": 6}' --valid-subset test"""
DLRM = (
    "--task dlrm --arch dlrm --criterion dlrm --optimizer sgd --lr 0.1 --num-batches 20 "
    "--arch-embedding-size 500-30 --arch-sparse-feature-size 8 --arch-mlp-bot 5-8 "
    "--arch-mlp-top 8-1 --batch-size 4 --tpu-model-parallel-group-len 8"
)
JOBS = {
    "mbart": ("multilingual", f"{MBART} {ONE_SHAPE} --checkpoint-activations --dropout 0.1"),
    "wav2vec2": ("speech", f"{WAV2VEC} --max-tokens 40000 --num-batch-buckets 2"),
    "dlrm": (None, DLRM),
    "sharded": (
        "pairs",
        f"{TRANSLATION} {ONE_SHAPE} --ddp-backend fully_sharded --update-freq 2 {BLEU}",
    ),
}


def assert_same_losses(found, expected):
    assert found and [(u, n) for u, _, n in found] == [(u, n) for u, _, n in expected]
    np.testing.assert_allclose([x for _, x, _ in found], [x for _, x, _ in expected], rtol=1e-5)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.family(x)] * (x == "dlrm")) for x in JOBS]
)
def test_two_hosts_of_four_devices_are_one_of_eight(request, tmp_path, name):
    data, flags = JOBS[name]
    job = ([request.getfixturevalue(data)] if data else [], flags, xla(8), "--num-workers 0")
    job += ("--disable-validation" * (name in ("mbart", "wav2vec2")), "--save-interval-updates 3")
    alone = train(*job, "--max-update 5 --save-dir", tmp_path / "alone")
    on_hosts = (FAULTY, LOGGING, job, "--save-dir", tmp_path / "pod")
    first, second = results(pod("train", on_hosts, "--max-update 3", homes=tmp_path))
    assert_same_losses(first.raw(), alone.raw()[:3])
    assert "on 2 hosts" in second.output and not second.raw()
    saved = [load(tmp_path / side, "checkpoint_1_3.pt")["model"] for side in ("pod", "alone")]
    assert_same_tensors(*saved, tolerance=1e-3)
    if name != "sharded":
        return
    for host in (first, second):
        assert host.values("test", "bleu")[0] == alone.values("test", "bleu")[0]
    middle = ("--max-update 5 --no-save --restore-file", tmp_path / "pod/checkpoint_1_3.pt")
    again = results(pod("train", on_hosts, middle, "--save-dir empty", homes=tmp_path))
    assert first.compiled() == second.compiled() > 0 == again[0].compiled() == again[1].compiled()
    assert_same_losses(again[0].raw(), alone.raw()[3:])
    assert_same_losses(train(*job, middle).raw(), alone.raw()[3:])
    four = results(pod("train", PLUGIN, LOGGING, job, middle, "--disable-validation", hosts=4))
    assert_same_losses(four[0].raw(), alone.raw()[3:])


def test_generation_on_two_hosts(pairs, tmp_path):
    brief = "--cpu --batch-size 32 --max-update 20 --disable-validation --num-workers 0"
    train(pairs, TRANSLATION, brief, "--save-dir", tmp_path, plugin="")
    job = (pairs, "--beam 2 --max-len-b 9 --num-workers 0 --path", tmp_path / "checkpoint_last.pt")
    stock = run("generate", job)
    for host in results(pod("generate", job, xla(2), homes=tmp_path)):
        assert_same_output(host, stock)
    assert not any(
        host.compiled() for host in results(pod("generate", job, xla(2), homes=tmp_path))
    )
    for host in results(pod("generate", job, xla(2), each=["", "--lenpen 2"]), status=1):
        assert "the hosts differ in their flags of the search" in host.output
    hosts = pod("generate", job, xla(2), each=["", "--gen-subset valid"], homes=tmp_path)
    for host in (host.result() for host in hosts):
        assert host.status and "the hosts differ in their input" in host.output


def test_a_port_that_is_taken(pairs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--coordinator 127.0.0.1:{taken.getsockname()[1]} --num-hosts 2 --host-index 0"
        assert "cannot listen at --coordinator" in refusal(
            pairs, TRANSLATION, ONE_SHAPE, xla(2), flags
        )


def test_the_doctor_passes_on_every_host():
    meeting = f"fairseq-tpu doctor --coordinator {free_address()} --num-hosts 2 --host-index"
    for process in [start(meeting, index) for index in range(2)]:
        assert process.communicate()[0].endswith("ready to train\n")


@pytest.fixture
def hosts(pairs, tmp_path):
    started = []

    def start_hosts(*each, timeout=60):
        job = (pairs, TRANSLATION, ONE_SHAPE, xla(2), "--max-update 99999 --num-workers 0")
        job += ("--disable-validation --save-dir", tmp_path)
        started.extend(pod("train", TEST_PLUGIN, LOGGING, job, each=each, timeout=timeout))
        return started

    yield start_hosts
    for host in started:
        host.signal(signal.SIGKILL)


def test_a_signal_to_one_host_stops_both_and_one_writes(hosts, tmp_path):
    first, second = hosts("", "")
    first.wait_for("RAWLOSS @ 80 ")
    second.signal(signal.SIGTERM)
    first, second = results([first, second], status=75)
    updates = load(tmp_path)["optimizer_history"][-1]["num_updates"]
    assert all(
        f"stopped by SIGTERM after update {updates};" in host.output for host in (first, second)
    )
    assert "Saved checkpoint" in first.output
    assert "Saved checkpoint" not in second.output


def test_one_hosts_failing_loader_lets_the_other_save(hosts, tmp_path):
    failing = "--task failing_data --num-workers 1"
    first, second = (host.result() for host in hosts(*[failing] * 2))
    assert {first.status, second.status} == {76, 1}
    assert load(tmp_path)["optimizer_history"][-1]["num_updates"] == len(first.raw()) > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 8", "differ in their --batch-size: host 0 has 4, and host 1 has 8"),
        ("--dropout 0.3", "differ in their --dropout"),
        ("--seed 5", "differ in their data"),
        ("--save-dir elsewhere", "host 1 does not see in its --save-dir elsewhere"),
    ],
)
def test_hosts_that_differ_say_how(hosts, flags, message):
    for host in results(hosts("", flags), status=1):
        assert message in host.output
        assert "compiling" not in host.output


def test_a_host_without_the_checkpoint_does_not_start_afresh(hosts, pairs, tmp_path):
    brief = "--max-update 2 --disable-validation --save-dir"
    train(pairs, TRANSLATION, ONE_SHAPE, reference(2), brief, tmp_path)
    for host in results(hosts("", "--save-dir empty"), status=1):
        assert "host 0 has update 2, step 2 of epoch 1, and host 1 has update 0" in host.output


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_dead_host_ends_the_other(hosts, victim, number):
    started = hosts("", "", timeout=15)
    started[0].wait_for("RAWLOSS @ 3 ")
    started[victim].signal(number)
    survivor = started[1 - victim].result(timeout=60)
    assert survivor.status == 76
    assert "error: another host has died" in survivor.output
    assert "Traceback" not in survivor.output


def test_a_host_that_fails_gives_the_other_its_reason(hosts):
    first, second = (host.result() for host in hosts("", "--source-lang xx --target-lang yy"))
    assert "error: host 1 has failed: " in first.output
    assert (first.status, second.status) == (76, 1)


def test_a_host_that_has_nothing_left_to_do_ends_the_other(hosts):
    first, _ = hosts("", "--stop-min-lr 1")
    assert "host 1 has finished early" in first.result().output


def test_a_host_that_never_comes(hosts):
    (alone,) = results(hosts("", timeout=2), status=1)
    assert "the 2 hosts did not meet at 127.0.0.1" in alone.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-hosts 2", "give --coordinator, --num-hosts and --host-index together"),
        ("--coordinator here --num-hosts 2 --host-index 0", "is not ADDRESS:PORT"),
        ("--coordinator localhost:1 --num-hosts 2 --host-index 2", "it runs from 0 to 1"),
        ("--coordinator localhost:1 --num-hosts 3 --host-index 0", "cannot share 2 virtual"),
    ],
)
def test_flags_that_make_no_pod(pairs, flags, message):
    assert message in refusal(pairs, TRANSLATION, ONE_SHAPE, xla(2), flags)
