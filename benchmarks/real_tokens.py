"""The share of slots that hold real tokens with default flags, and what one long pair costs."""

import argparse
import tempfile
from pathlib import Path

import made_up_text
import numpy as np
from host_runs import OURS, REPLICAS, TRANSLATION, on_the_host


def dealt(trainer, start):
    iterator = start()
    deal, lengths = iterator.deal(shuffle=True), iterator.survey.lengths
    fewest = np.diff(deal.spans).sum(axis=(1, 2)).min()
    return lengths, len(deal.layout.shapes), deal.real_share(lengths), len(deal), fewest


def stock_batches(trainer, start):
    return len(start())


def rows(name, data, replicas, max_tokens, scratch):
    job = f"{TRANSLATION} --max-tokens {max_tokens}"
    stock = -(-on_the_host(stock_batches, data, job) // replicas)
    for packed in ("", "--pack"):
        flags = f"{job} {OURS} --emulate-replicas {replicas} {packed}"
        lengths, shapes, (used, overall), updates, _ = on_the_host(dealt, data, flags)
        longer = made_up_text.write_pairs(scratch / "longer", np.vstack([lengths, [1000, 900]]))
        *_, more, fewest = on_the_host(dealt, longer, flags)
        print(
            f"| {name}{', packed' * bool(packed)} | {replicas} x {max_tokens} | {shapes} "
            f"| {used:.1%} | {overall:.1%} | {updates} ({stock}) "
            f"| {more / updates - 1:+.1%} | {fewest} |",
            flush=True,
        )


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a prepared folder of pairs")
    data = parser.parse_args().data
    print(
        "| Data | Replicas x tokens | Shapes | Real tokens | With filler rows | Updates (stock's) "
        "| With the long pair | Its smallest update, in pairs |\n|" + "---|" * 8
    )
    for replicas, max_tokens in [(1, 4096), (REPLICAS, 640), (REPLICAS, 4096)] if data else ():
        rows(data.name, data, replicas, max_tokens, scratch)
    for pairs, longest in [(10**5, 100), (10**6, 200)]:
        folder = made_up_text.write_pairs(scratch / "wmt", made_up_text.wmt_like(pairs, longest))
        rows(f"WMT-like, {pairs:,} of up to {longest}", folder, REPLICAS, 4096, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
