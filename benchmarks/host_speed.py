"""The host's share of the work, on one core: planning, packing, noising, and DLRM's random data."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from fairseq.data import indexed_dataset
from fairseq.tasks.multilingual_denoising import MultilingualDenoisingTask

from fairseq_tpu.batching.deal import Layout, deal_out
from fairseq_tpu.batching.packing import packed_shape
from fairseq_tpu.batching.shapes import Census, Limits, choose_shapes
from fairseq_tpu.families.bart.denoising import TpuMultilingualDenoisingTask
from fairseq_tpu.families.dlrm.data import RandomRows

random = np.random.default_rng(0)


def seconds(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def deal(lengths, packed):
    census, limits = [Census.of(lengths)], Limits(4096, row_multiple=8)
    shapes = (packed_shape(census, limits),) if packed else choose_shapes(census, 4, limits, 8)
    deal_out(np.arange(len(lengths)), lengths, Layout(shapes, 8, 8, packed), (1, 1))


def planning():
    source = random.lognormal(2.65, 0.3, 10**7)
    lengths = np.stack([source, source * random.lognormal(0.03, 0.15, 10**7)], axis=1).astype(
        np.int32
    )
    for name, packed in {"planning": False, "packing": True}.items():
        small, large = (seconds(deal, lengths[:count], packed) for count in (10**6, 10**7))
        print(
            f"{name} 10 million pairs: {large:.1f} s, {large / small:.0f} times that of 1 million"
        )


def noising(folder):
    (folder / "en").mkdir()
    (folder / "dict.txt").write_text("".join(f"w{n} 1\n" for n in range(8000)))
    builder = indexed_dataset.make_builder(f"{folder}/en/valid.bin", "mmap", 8004)
    for length in random.integers(8, 40, 20_000):
        builder.add_item(torch.from_numpy(np.append(random.integers(4, 8004, length), 2)))
    builder.finalize(f"{folder}/en/valid.idx")
    parser = argparse.ArgumentParser()
    MultilingualDenoisingTask.add_args(parser)
    parser.set_defaults(
        seed=1, bpe=None, dataset_impl=None, train_subset="train", valid_subset="valid"
    )
    flags = (
        "--langs en --add-lang-token --mask 0.35 --mask-length span-poisson "
        "--replace-length 1 --permute-sentences 1 --rotate 0 --tokens-per-sample 1026 "
        "--sample-break-mode complete"
    )
    rates = []
    for kind in (MultilingualDenoisingTask, TpuMultilingualDenoisingTask):
        task = kind.setup_task(parser.parse_args([str(folder), *flags.split()]))
        task.load_dataset("valid")
        data = task.dataset("valid")
        best = min(seconds(lambda data=data: [data[n] for n in range(len(data))]) for _ in range(3))
        rates.append(data.sizes.sum(dtype=int) / best / 1e6)
    print(
        f"noising at 1,024 tokens: {rates[1]:.1f} million tokens/s, "
        f"{rates[1] / rates[0]:.1f} times stock's"
    )


def row_by_row(rows, batch):
    """DLRM's own way: for each table and row, draw a bag, sort it, and add it to Python lists."""
    dense = random.random((batch, rows.dense_width)).astype(np.float32)
    tables = []
    for size in rows.table_sizes:
        indices = []
        for _ in range(batch):
            indices += np.unique(
                np.round(random.random(rows.bag) * (size - 1)).astype(np.int64)
            ).tolist()
        tables.append(torch.tensor(indices))
    return dense, tables, random.random(batch)


def dlrm_batches():
    rows = RandomRows([10**6] * 8, 512, 100, fixed=True)
    ours = min(seconds(rows.draw, random, 2048) for _ in range(9))
    slow = min(seconds(row_by_row, rows, 2048) for _ in range(3))
    print(
        f"a DLRM batch of the reference size: {1000 * ours:.0f} ms, {slow / ours:.0f} "
        "times faster than row by row"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    MultilingualDenoisingTask.load_dataset.__globals__[
        "logger"
    ].disabled = True  # It has a broken format.
    planning()
    with tempfile.TemporaryDirectory() as scratch:
        noising(Path(scratch))
    dlrm_batches()
