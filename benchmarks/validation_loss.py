"""Validation loss after the same epochs: stock fairseq's batching against that of `--pack`.

Later flags go to every run, and override this script's own.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from runs import command, transformer

RECIPE = (
    "--arch transformer --encoder-normalize-before --decoder-normalize-before "
    "--share-all-embeddings --dropout 0.1 --criterion label_smoothed_cross_entropy "
    "--label-smoothing 0.1 --optimizer adam --adam-betas '(0.9, 0.98)' --lr 3e-3 "
    "--lr-scheduler inverse_sqrt --warmup-updates 100 --no-save --num-workers 0 --log-format json"
)


def last(tag, output):
    return json.loads(re.findall(rf"\| {tag} \| (\{{.*\}})", output)[-1])


def train(data, flags):
    """The updates, the share of real tokens, and the last validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        words = [command("fairseq-train"), str(data), *shlex.split(flags), "--save-dir", folder]
        run = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if run.returncode:
        sys.exit(f"fairseq-train {flags} failed:\n{run.stdout[-3000:]}")
    valid, share = last("valid", run.stdout), re.search(r"real tokens: ([\d.]+%)", run.stdout)
    return int(valid["valid_num_updates"]), share[1] if share else "", float(valid["valid_loss"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a prepared folder of pairs")
    parser.add_argument("--layers", type=int, default=2, help="in each stack")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tokens", type=int, default=4096, help="of an update")
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument(
        "--reference",
        action="store_true",
        help="our batches with stock modules on the host, which compiles nothing, and not --tpu",
    )
    args, more = parser.parse_known_args()
    devices = "--cpu --emulate-replicas" if args.reference else "--tpu --distributed-world-size"
    ours = f"{devices} {args.replicas} --max-tokens {args.tokens // args.replicas}"
    sides = {
        "stock fairseq": f"--cpu --max-tokens {args.tokens}",
        "packed": f"{ours} --pack",
    }
    job = f"{RECIPE} {transformer(args.layers, args.width)} --max-epoch {args.epochs}"
    job += f" --validate-interval {args.epochs}"
    print("| Run | Flags | Updates | Real tokens | Validation loss, by seed | Mean |")
    print("|---" * 6 + "|")
    for name, side in sides.items():
        plugin = "--user-dir fairseq_tpu --rawloss-interval 0" * side.startswith(ours)
        flags = f"{job} {plugin} {side} {shlex.join(more)}"
        updates, shares, losses = zip(
            *(train(args.data, f"{flags} --seed {seed}") for seed in args.seeds), strict=True
        )
        print(
            f"| {name} | `{side}` | {statistics.mean(updates):.0f} | {shares[0]} "
            f"| {', '.join(f'{loss:.3f}' for loss in losses)} | {statistics.mean(losses):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
