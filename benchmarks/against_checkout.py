"""An update's host time and CPU time, against those of another checkout, such as a release's."""

import argparse
import statistics
from pathlib import Path

from runs import ADAM, HERE, PLUGIN, measure, transformer


def job(layers, width, words, rows, length, more=""):
    """With given shapes, so that every release has the same batches."""
    return (
        f"{PLUGIN} --distributed-world-size 8 --task dummy_mt --dict-size {words - 4} "
        f"--src-len {length - 1} --tgt-len {length - 1} --dataset-size {32 * rows} "
        f"--batch-size {rows} --input-shapes {rows}x{length} --arch transformer {ADAM} "
        f"--criterion label_smoothed_cross_entropy {transformer(layers, width)} {more}"
    )


JOBS = {
    "2+2 layers, 128 wide, 8x32": job(2, 128, 4096, 8, 32),
    "the same, `--bf16 --update-freq 2`": job(2, 128, 4096, 8, 32, "--bf16 --update-freq 2"),
    "6+6 layers, 256 wide, 2x8": job(6, 256, 96, 2, 8),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=1, help="the two sides take turns")
    args = parser.parse_args()
    print("| On 8 devices | Host ms | CPU ms |\n|---|---|---|")
    for name, flags in JOBS.items():
        rounds = [
            [measure(flags, checkout=side) for side in (HERE.parent, args.checkout)]
            for _ in range(args.rounds)
        ]
        cells = []
        for figure in ("host_seconds", "cpu_seconds"):
            ours, its = (
                1000 * statistics.median(run[figure] for run in side)
                for side in zip(*rounds, strict=True)
            )
            cells.append(f"{ours:.1f} against {its:.1f} ({ours / its:.2f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
