"""Kill a run again and again with SIGKILL, and compare its end with that of an undisturbed one."""

import argparse
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from fairseq import checkpoint_utils
from runs import ADAM, PLUGIN, command, transformer

JOB = (
    f"{PLUGIN} --arch transformer {transformer(1, 32)} {ADAM} --dropout 0.1 --batch-size 2 "
    "--num-batch-buckets 1 --disable-validation --save-interval-updates 4 "
    "--keep-interval-updates 2 "
    "--no-epoch-checkpoints --log-format simple --log-interval 1"
)


def start(args, folder):
    words = [command("fairseq-train"), args.data, *shlex.split(JOB), "--save-dir", folder]
    words += ["--max-update", str(12 * args.kills), "--distributed-world-size", str(args.devices)]
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    )


def kill_once(process, folder, during_save, chance):
    """Returns whether a file was being written."""
    updates = (line for line in process.stdout if line.startswith(b"RAWLOSS"))
    for _ in range(chance.randint(1, 8)):
        next(updates)
    deadline = time.monotonic() + (2 if during_save else chance.random() / 20)
    while time.monotonic() < deadline and not (during_save and any(folder.glob(".*.partial"))):
        time.sleep(0.0005)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    interrupted = any(folder.glob(".*.partial"))
    for path in folder.glob(".*.partial"):
        path.unlink()  # So that the next one is news.
    return interrupted


def trained_state(folder):
    state = checkpoint_utils.load_checkpoint_to_cpu(str(folder / "checkpoint_last.pt"))
    # The names that end so are fairseq's untrained copies for its fast path.
    weights = [
        x
        for name, x in state["model"].items()
        if not name.endswith(("_weight", "_bias", "_tensor"))
    ]
    return weights + [
        slots["exp_avg_sq"] for slots in state["last_optimizer_state"]["state"].values()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder from `fairseq-tpu prepare translation`")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--devices", type=int, default=2)
    args, chance = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        calm, troubled = Path(scratch, "calm"), Path(scratch, "troubled")
        start(args, calm).communicate()
        in_save = sum(
            kill_once(start(args, troubled), troubled, n % 2, chance) for n in range(args.kills)
        )
        start(args, troubled).communicate()
        same = all(map(torch.equal, trained_state(calm), trained_state(troubled)))
    print(f"{args.kills} kills, {in_save} of them while a file was being written: ", end="")
    print("weights and moments are identical" if same else "THE WEIGHTS DIFFER")
    sys.exit(not same)


if __name__ == "__main__":
    main()
