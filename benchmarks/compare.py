"""The plugin against stock `--tpu` and stock `--cpu`, on one device, as one table."""

import argparse
from pathlib import Path

from runs import ADAM, PLUGIN, measure, stack, transformer

SIDES = {"stock --cpu": "--cpu", "stock --tpu": "--tpu"}
JOBS = {
    "translation": (
        f"--arch transformer {transformer(2, 128)} --share-all-embeddings --max-tokens 4096 "
        "--criterion label_smoothed_cross_entropy --label-smoothing 0.1",
        {
            "plugin, --pack": f"{PLUGIN} --pack",
            "plugin": PLUGIN,
            "stock --tpu, 8 buckets": "--tpu --num-batch-buckets 8",
        },
    ),
    "mbart": (
        f"--task multilingual_denoising --arch mbart_base {transformer(2, 128)} --add-lang-token "
        "--mask 0.35 --mask-length span-poisson --replace-length 1 --permute-sentences 1 "
        "--rotate 0 "
        "--sample-break-mode complete --tokens-per-sample 128 --max-tokens 2048 "
        "--train-subset valid",
        {"plugin, 1 shape": f"{PLUGIN} --num-batch-buckets 1"},
    ),
    "wav2vec": (
        f"--task audio_pretraining --arch wav2vec2 {stack('encoder', 2, 128)} --quantize-targets "
        "--conv-feature-layers '[(64, 40, 20), (64, 8, 4), (64, 4, 4)]' --conv-pos 16 "
        "--final-dim 64 "
        "--latent-vars 64 --criterion wav2vec --infonce --loss-weights [0.1,10] --enable-padding "
        "--min-sample-size 16000 --max-sample-size 64000 --max-tokens 1200000",
        {
            "plugin, 3 shapes": f"{PLUGIN} --num-batch-buckets 3",
            "stock --tpu, 3 buckets": "--tpu --num-batch-buckets 3",
        },
    ),
    "bert": (
        f"--task dummy_masked_lm --criterion masked_lm --arch bert_base {stack('encoder', 2, 128)} "
        "--num-segment 0 --tokens-per-sample 128 --batch-size 8 --dataset-size 160",
        {"plugin": PLUGIN},
    ),
}
COLUMNS = (
    "job",
    "run",
    "compiles",
    "first epoch, s",
    "real tokens/s",
    "host ms/update",
    "real tokens",
    "peak GiB",
)


def cells(figures):
    epoch = f"{figures['epoch_seconds']:.0f}"
    if "capped_at" in figures:
        epoch = f"about {epoch} (from {figures['capped_at']} of {figures['updates']} updates)"
    speed = f"{figures['tokens_per_second']:.0f}" if "tokens_per_second" in figures else "-"
    return (
        str(figures["compiles"]),
        epoch,
        speed + " (still compiling)" * figures.get("still_compiling", False),
        f"{1000 * figures['host_seconds']:.1f}",
        f"{figures['real_share']:.0%}",
        f"{figures['peak_bytes'] / 2**30:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for job in ("translation", "mbart", "wav2vec"):
        parser.add_argument(f"--{job}", type=Path, metavar="DATA", help="a prepared folder")
    parser.add_argument(
        "--no-bert", action="store_true", help="leave out the job that needs no data"
    )
    parser.add_argument(
        "--cap", type=int, default=30, metavar="SECONDS", help="for runs that never stop compiling"
    )
    parser.add_argument("--no-stock-tpu", action="store_true", help="compare with --cpu alone")
    args = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n|" + "---|" * len(COLUMNS))
    for job, (flags, own_sides) in JOBS.items():
        data = getattr(args, job, None)
        if not data and (job != "bert" or args.no_bert):
            continue
        for side, more in {**own_sides, **SIDES}.items():
            if args.no_stock_tpu and side.startswith("stock --tpu"):
                continue
            capped = side == "stock --tpu" or (side.startswith("stock --tpu") and job == "wav2vec")
            figures = measure(f"{flags} {ADAM} {more}", data, args.cap if capped else 3600)
            print("| " + " | ".join((job, side, *cells(figures))) + " |", flush=True)


if __name__ == "__main__":
    main()
