"""For each recipe's demo, the time to the first update with an empty compile cache, and a full one.

The second start resumes from the middle of the first, and has to compile nothing and to print the
same losses. Each host has a home of its own.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import HERE, command, flags_of_hosts

RECIPES = [
    *("transformer", "mbart", "mbart_finetune", "multilingual", "roberta", "classifier"),
    *("wav2vec2", "wav2vec2_ctc", "hubert", "dlrm"),
]
BRIEF = "--max-update 4 --save-interval-updates 2 --log-interval 1 --rawloss-interval 1"


def arguments_of(recipe, folder):
    """Prepare its demo's data, and stop where it would train."""
    (trainer := folder / "trainer").write_text('#!/bin/sh\nprintf "%s\\0" "$@" >"$0.txt"; exit 1\n')
    trainer.chmod(0o700)
    env = {**os.environ, "FAIRSEQ_TRAIN": str(trainer), "DEMO_DIR": str(folder)}
    subprocess.run([HERE.parent / f"recipes/{recipe}.sh", "--demo"], env=env, capture_output=True)
    noted = trainer.with_suffix(".txt")
    words = noted.read_text().split("\0")[:-1]
    noted.unlink()
    return words


def start(words, hosts, folder, results):
    """The seconds to the first line that begins with `results`, those lines, and the compiles."""
    began = time.perf_counter()

    def on_host(index, flags):
        env = {**os.environ, "XDG_CACHE_HOME": str(folder / f"home{index}")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*words, *flags], env=env, **pipes) as process:
            lines = [(time.perf_counter() - began, line) for line in process.stdout]
        if process.returncode:
            sys.exit(f"{shlex.join(map(str, words))}\n{''.join(x for _, x in lines)[-3000:]}")
        return lines

    with ThreadPoolExecutor(hosts) as pool:
        logs = list(pool.map(on_host, range(hosts), flags_of_hosts(hosts)))
    times, found = zip(*(entry for entry in logs[0] if entry[1].startswith(results)), strict=True)
    return times[0], found, sum("is being compiled" in line for log in logs for _, line in log)


def report(name, cold, warm):
    same = cold[1][-len(warm[1]) :] == warm[1]
    times = f"{cold[0]:.0f} | {warm[0]:.0f} ({warm[0] / cold[0]:.2f})"
    print(
        f"| {name} | {times} | {cold[2]}, then {warm[2]} | {'yes' if same else 'NO'} |", flush=True
    )
    return same and not warm[2]


def measure(recipe, args, folder):
    work, devices = folder / recipe, ["--distributed-world-size", str(args.devices)]
    words = [command("fairseq-train"), *arguments_of(recipe, folder), *BRIEF.split(), *devices]
    cold = start(words, args.hosts, work, "RAWLOSS")
    (again := work / "again").mkdir()
    next((work / "model").glob("checkpoint_*_2.pt")).rename(again / "checkpoint_last.pt")
    warm = start([*words, "--save-dir", again], args.hosts, work, "RAWLOSS")
    good = report(f"`{recipe}.sh`", cold, warm)
    if recipe == "transformer":
        words = [command("fairseq-generate"), work / "data", "--tpu", "--batch-size", "8", *devices]
        words += ["--path", again / "checkpoint_last.pt", "--max-len-b", "20"]
        good &= report("`fairseq-generate`", *(start(words, args.hosts, work, "H-") for _ in "12"))
    return good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, help="each after its pretraining")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    print("| Demo | Cold, s | Warm, s | Compiles | Same results |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [measure(recipe, args, Path(folder)) for recipe in args.recipes]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
