"""Kill a run again and again, and compare its end with that of an undisturbed one.

On a pod, each round signals one host, with SIGKILL and SIGTERM in turn.
"""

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
from runs import ADAM, PLUGIN, command, flags_of_hosts, transformer

JOB = (
    f"{PLUGIN} --arch transformer {transformer(1, 32)} {ADAM} --dropout 0.1 --batch-size 2 "
    "--num-batch-buckets 1 --disable-validation --save-interval-updates 4 "
    "--keep-interval-updates 2 "
    "--no-epoch-checkpoints --log-format simple --log-interval 1 --num-workers 0"
)
HOST_TIMEOUT = 20


def start(args, folder):
    words = [command("fairseq-train"), args.data, *shlex.split(JOB), "--save-dir", folder]
    words += ["--max-update", str(12 * args.kills), "--distributed-world-size", str(args.devices)]
    words += ["--host-timeout", str(HOST_TIMEOUT)]
    return [
        subprocess.Popen(
            [*words, *flags],
            stdout=subprocess.DEVNULL if index else subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        for index, flags in enumerate(flags_of_hosts(args.hosts))
    ]


def finish(hosts):
    hosts[0].communicate()
    return [host.wait() for host in hosts]


def signal_once(hosts, number, folder, during_save, rng):
    """Returns whether a file was being written, and the seconds until every host had ended."""
    updates = (line for line in hosts[0].stdout if line.startswith(b"RAWLOSS"))
    for _ in range(rng.randint(1, 8)):
        next(updates)
    deadline = time.monotonic() + (2 if during_save else rng.random() / 20)
    while time.monotonic() < deadline and not (during_save and any(folder.glob(".*.partial"))):
        time.sleep(0.0005)
    victim, began = rng.choice(hosts), time.monotonic()
    os.killpg(victim.pid, number)
    killed = [-number if host is victim else 76 for host in hosts]
    if (found := finish(hosts)) != (killed if number == signal.SIGKILL else [75] * len(hosts)):
        sys.exit(f"after {number.name} to host {hosts.index(victim)}, the statuses are {found}")
    interrupted = any(folder.glob(".*.partial"))
    for path in folder.glob(".*.partial"):
        path.unlink()  # So that the next one is news.
    return interrupted, time.monotonic() - began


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
    parser.add_argument("--hosts", type=int, default=1)
    args, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        calm, troubled, rounds = Path(scratch, "calm"), Path(scratch, "troubled"), []
        finish(start(args, calm))
        for n in range(args.kills):
            number = signal.SIGTERM if args.hosts > 1 and n % 2 else signal.SIGKILL
            rounds.append(signal_once(start(args, troubled), number, troubled, n % 4 < 2, rng))
        finish(start(args, troubled))
        same = all(map(torch.equal, trained_state(calm), trained_state(troubled)))
    in_save, seconds = zip(*rounds, strict=True)
    print(f"every host ended within {max(seconds):.1f} s, with --host-timeout {HOST_TIMEOUT}")
    print(f"{args.kills} signals, {sum(in_save)} of them cutting a write short: ", end="")
    print("weights and moments are identical" if same else "THE WEIGHTS DIFFER")
    sys.exit(not same)


if __name__ == "__main__":
    main()
