"""Two real processes on loopback. Each runs the whole job, as XLA:CPU cannot join them."""

import signal
import socket

import pytest
from support.commands import LOGGING, TEST_PLUGIN, Started, reference, train, xla
from support.comparisons import load
from support.jobs import ONE_SHAPE, TRANSLATION

pytestmark = pytest.mark.slow


@pytest.fixture
def pod(pairs, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    started = []

    def start(*own_flags, count=2, timeout=60):
        job = (
            pairs,
            TRANSLATION,
            ONE_SHAPE,
            xla(1),
            "--max-update 99999 --num-workers 0 --save-dir",
            tmp_path,
        )
        job += (f"--coordinator 127.0.0.1:{port} --host-timeout {timeout}",)
        for index, flags in enumerate(own_flags):
            started.append(
                Started("train", TEST_PLUGIN, LOGGING, *job, flags, env={"POD": f"{index}/{count}"})
            )
        return started

    yield start
    for host in started:
        host.signal(signal.SIGKILL)


def test_a_signal_to_one_host_stops_both_and_one_writes(pod, tmp_path):
    first, second = pod("", "")
    first.wait_for("RAWLOSS @ 160 ")
    second.signal(signal.SIGTERM)
    first, second = first.result(), second.result()
    assert (first.status, second.status) == (75, 75)
    updates = load(tmp_path)["optimizer_history"][-1]["num_updates"]
    assert all(
        f"stopped by SIGTERM after update {updates};" in host.output for host in (first, second)
    )
    assert "Saved checkpoint" in first.output
    assert "Saved checkpoint" not in second.output
    assert not second.raw()


def test_one_hosts_failing_loader_lets_the_other_save(pod, tmp_path):
    first, second = (host.result() for host in pod("", "--task failing_data --num-workers 1"))
    assert (first.status, second.status) == (76, 1)
    assert load(tmp_path)["optimizer_history"][-1]["num_updates"] == len(first.raw()) > 0


def test_both_hosts_finish(pod):
    assert [host.result().status for host in pod(*["--max-update 3"] * 2)] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 8", "differ in their --batch-size: host 0 has 4, and host 1 has 8"),
        ("--num-batch-buckets 2", "differ in their --num-batch-buckets"),
        ("--dropout 0.3", "differ in their --dropout"),
        ("--seed 5", "differ in their data"),
        ("--save-dir elsewhere", "host 1 does not see in its --save-dir elsewhere"),
    ],
)
def test_hosts_that_differ_say_how(pod, flags, message):
    for host in [host.result() for host in pod("", flags)]:
        assert host.status == 1
        assert message in host.output
        assert "compiling" not in host.output


def test_a_host_without_the_checkpoint_does_not_start_afresh(pod, pairs, tmp_path):
    train(
        pairs,
        TRANSLATION,
        ONE_SHAPE,
        reference(1),
        "--max-update 2 --disable-validation --save-dir",
        tmp_path,
    )
    for host in [host.result() for host in pod("", "--save-dir empty")]:
        assert (
            "checkpoint: host 0 has update 2, step 2 of epoch 1, and host 1 has update 0"
            in host.output
        )


@pytest.mark.parametrize(
    ("victim", "message"), [(0, "host 0 has died"), (1, "host 1 has been silent")]
)
def test_a_dead_host_ends_the_other(pod, victim, message):
    hosts = pod("", "", timeout=10)
    hosts[0].wait_for("RAWLOSS @ 3 ")
    hosts[victim].signal(signal.SIGKILL)
    survivor = hosts[1 - victim].result()
    assert survivor.status == 76
    assert message in survivor.output


def test_a_host_that_fails_gives_the_other_its_reason(pod):
    first, _ = pod("", "--source-lang xx --target-lang yy")
    assert "error: host 1 has failed: " in first.result().output


def test_a_host_that_has_nothing_left_to_do_ends_the_other(pod):
    first, _ = pod("", "--stop-min-lr 1")
    assert "host 1 has finished early" in first.result().output


def test_a_host_that_never_comes(pod):
    (alone,) = pod("", timeout=2)
    assert "the 2 hosts did not meet at 127.0.0.1" in alone.result().output
