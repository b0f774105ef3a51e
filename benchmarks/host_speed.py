"""The host's time for a batch of DLRM's random data, on one core."""

import time

import numpy as np
import torch

from fairseq_tpu.families.dlrm.data import RandomRows

random = np.random.default_rng(0)


def seconds(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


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
    dlrm_batches()
