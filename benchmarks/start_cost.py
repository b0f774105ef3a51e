"""What the training data costs before the first batch, and how long a new epoch waits for it."""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import made_up_text
from host_runs import OURS, TRANSLATION, on_the_host

_STEPS, _SECONDS_PER_STEP = 300, 0.1
"""The end of the first epoch, with sleep in the place of the devices."""


def own_bytes(process):
    """Without the pages of mapped files, which the system may take back at any time."""
    return 1024 * int(
        re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]
    )


def watch(process, peak):
    while True:
        peak.value = max(peak.value, own_bytes(process))
        time.sleep(0.005)


def first_batch(trainer, start):
    peak = multiprocessing.RawValue("q")
    watcher = multiprocessing.Process(target=watch, args=(os.getpid(), peak))
    watcher.start()
    began, before = time.process_time(), own_bytes(os.getpid())
    try:
        next(start().next_epoch_itr())
    finally:
        watcher.kill()
    return time.process_time() - began, peak.value - before


def new_epoch(trainer, start):
    """The seconds from the last batch of an epoch to the first of the next, and the longest that
    planning has kept the training thread from running."""
    iterator = start()
    state = iterator.state_dict()
    steps = max(1, len(iterator) - _STEPS)
    state["fairseq_tpu"]["history"][0]["steps"] = steps
    iterator.load_state_dict(state)
    stalls = []
    for _ in iterator.next_epoch_itr():
        began = time.perf_counter()
        time.sleep(_SECONDS_PER_STEP)
        stalls.append(time.perf_counter() - began - _SECONDS_PER_STEP)
    began = time.perf_counter()
    sharded = trainer.task.has_sharded_data("train")
    next(trainer.get_train_iterator(2, load_dataset=sharded).next_epoch_itr())
    return time.perf_counter() - began, max(stalls)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10**7)
    parser.add_argument("--shards", type=int, default=1, help="name the folder this many times")
    args = parser.parse_args()
    folder = made_up_text.write_pairs(scratch / "pairs", made_up_text.wmt_like(args.pairs))
    data, flags = os.pathsep.join([str(folder)] * args.shards), f"{TRANSLATION} --max-tokens 4096"
    alone = f"{flags} --num-workers 0 --data-buffer-size 0"
    seconds, memory = on_the_host(first_batch, data, alone)
    print("| | Start, CPU s | Start, GB | Wait at a new epoch, s | Longest stall before it, s |")
    print(f"|---|---|---|---|---|\n| Stock | {seconds:.1f} | {memory / 1e9:.2f} | | |", flush=True)
    for name, side in {"Default": OURS, "`--pack`": f"{OURS} --pack"}.items():
        os.environ["XDG_CACHE_HOME"] = str(scratch / name)  # So that each is a first start.
        own_seconds, own_memory = on_the_host(first_batch, data, f"{alone} {side}")
        wait, stall = on_the_host(new_epoch, data, f"{flags} {side}")
        print(
            f"| {name} | {own_seconds:.1f} ({own_seconds / seconds:.2f} of stock's) "
            f"| {own_memory / 1e9:.2f} ({own_memory / memory:.2f}) | {wait:.2f} | {stall:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
