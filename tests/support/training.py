"""Compare a training run, and its checkpoint, with that of fairseq without the plugin."""

import numpy as np

from support.commands import train, xla
from support.comparisons import assert_same_tensors, load


def _moments(folder):
    state = load(folder)["last_optimizer_state"]["state"]
    return {number: slots["exp_avg"] for number, slots in state.items() if slots["exp_avg"].any()}


def assert_same_training(folder, *job, ours=""):
    """Each update holds all the data. Adam's first moments are a sum of every gradient so far."""
    job = ("--batch-size 32 --max-update 3 --no-epoch-checkpoints", job, "--dropout 0")
    job += ("--update-freq 999 --num-workers 0 --lr 1e-4 --adam-eps 1e-4 --save-dir",)
    flags = ("--num-batch-buckets 1 --parity --metrics-debug", xla(2), ours)
    result = train(job, folder / "ours", flags)
    result.stock = train(job, folder / "stock", "--cpu", plugin="")
    assert result.raw() and not result.stock.raw()
    for tag, key in [("train", "loss"), ("train", "gnorm"), ("valid", "loss")]:
        np.testing.assert_allclose(result.values(tag, key), result.stock.values(tag, key), 1e-4)
    assert result.graphs()[1] == 0
    assert not result.host_operations()
    found, expected = _moments(folder / "ours"), _moments(folder / "stock")
    assert_same_tensors({n: found.get(n, 0 * x) for n, x in expected.items()}, expected)
    return result
