"""The loader's worker processes."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from fairseq_tpu.data.feeding import loader, seeding, worker_pool
from fairseq_tpu.data.feeding.workers import Workers
from fairseq_tpu.training.summary import Summary


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_spares_workers_that_are_still_starting(monkeypatch, number):
    prepare = worker_pool._leave_signals_to_parent

    def signalled_first():
        os.kill(os.getpid(), number)
        prepare()

    monkeypatch.setattr(worker_pool, "_leave_signals_to_parent", signalled_first)
    assert list(loader.Loader(str, range(3), workers=2)) == ["0", "1", "2"]
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_data_sets_noise_follows_the_seed_and_the_step():
    def noise(seed, steps, workers):
        return list(loader.Loader(lambda step: random.random(), steps, workers, seed=seed))

    first = noise((1, 1), range(6), workers=2)
    assert noise((1, 1), range(3, 6), workers=1) == first[3:]
    assert len({*first, *noise((1, 2), range(6), workers=2)}) == 12


def test_a_workers_error_comes_back_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)test_loader.py.*ZeroDivisionError"):
        list(loader.Loader(lambda step: 1 / step, range(3), workers=1))


ENDS_WHILE_BUSY = """
import time, torch
from fairseq_tpu.data.feeding import background

def work():
    while True:
        torch.ones(200, 200).sum()

threads = [background.start(work) for _ in range(4)]
time.sleep(0.2)
"""


@pytest.mark.slow
def test_a_process_ends_well_while_a_thread_is_within_torch():
    assert subprocess.run([sys.executable, "-c", ENDS_WHILE_BUSY]).returncode == 0


KILLED_WHILE_LOADING = """
import os, time
from fairseq_tpu.data.feeding.loader import Loader

print(next(groups := Loader(lambda step: time.sleep(999 * step), range(9), workers=1)), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_workers_die_with_their_parent_and_so_keep_none_of_its_descriptors():
    """This one would hold the pipe open for as long as it sleeps."""
    command = [sys.executable, "-c", KILLED_WHILE_LOADING]
    assert subprocess.run(command, stdout=subprocess.PIPE, timeout=120).stdout.endswith(b"None\n")


def test_a_closed_loader_makes_nothing_more():
    made = []
    groups = loader.Loader(lambda step: made.append(step), range(99), 0, upload=lambda x: x)
    next(groups)
    while len(made) < 4:  # Two are waiting, and the thread holds one more.
        time.sleep(0.01)
    time.sleep(0.05)
    groups.close()
    groups._thread.join()
    assert made == [0, 1, 2, 3]


def test_no_worker_is_forked_while_another_thread_holds_numpys_generator():
    holding, seeded = threading.Event(), seeding.one_thread_at_a_time(contextlib.nullcontext)

    def plan():
        with seeded(1), np.random.mtrand._rand._bit_generator.lock:
            holding.set()
            time.sleep(0.2)

    def is_free(step):
        return np.random.mtrand._rand._bit_generator.lock.acquire(timeout=1)

    threading.Thread(target=plan).start()
    holding.wait()
    assert list(loader.Loader(is_free, range(1), workers=1)) == [True]


@pytest.mark.parametrize(
    ("asked", "devices", "cores", "count", "advice"),
    [
        (0, 8, 112, 0, "--num-workers 1 would run 8 workers in place of 0"),
        (1, 8, 112, 8, "--num-workers 2 would run 16"),
        (1, 8, 8, 6, "--num-workers 7 would run 7"),
        (1, 8, 2, 1, "--num-workers 2 would run 2"),
        (12, 8, 112, 32, "--num-workers 33 would run 33"),
        (12, 1, 2, 2, "already takes all 2 cores"),
    ],
)
def test_workers_follow_the_devices_within_the_cores(asked, devices, cores, count, advice):
    workers = Workers(asked, devices, cores)
    assert workers.count == count
    assert advice in workers.advice


@pytest.mark.parametrize(("first", "later", "warnings"), [(0.1, 0.1, 2), (9.0, 0.001, 0)])
def test_a_run_says_that_its_devices_wait(caplog, first, later, warnings):
    summary = Summary()
    for wait in [first, *[later] * 999]:
        summary.add_wait(wait, "raise the flag")
        summary.working += 0.1
    assert len(caplog.messages) == warnings
    assert all(re.search("waited for input for 50%.*raise the flag", x) for x in caplog.messages)
