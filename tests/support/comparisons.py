"""Compare runs and checkpoints."""

import numpy as np
import torch
from fairseq import checkpoint_utils

from fairseq_tpu.saving.contents import drop_fused_copies
from support.commands import PLUGIN, reference, train, xla


def load(folder, name="checkpoint_last.pt"):
    state = checkpoint_utils.load_checkpoint_to_cpu(str(folder / name))
    drop_fused_copies(state["model"])
    return state


def assert_same_updates(ours, stock, tolerance=1e-4):
    assert ours.raw()
    assert [(u, n) for u, _, n in ours.raw()] == [(u, n) for u, _, n in stock.raw()]
    np.testing.assert_allclose(ours.losses(), stock.losses(), rtol=tolerance)
    gnorms = [run.values("train_inner", "gnorm") for run in (ours, stock)]
    assert len(gnorms[0]) == len(ours.raw())
    np.testing.assert_allclose(*gnorms, rtol=tolerance)


def assert_same_tensors(ours, stock, tolerance=1e-4):
    """Each within `tolerance` of its own norm, or of the typical one where that is near 0."""
    assert ours.keys() == stock.keys()
    # A key's bias does not move the loss, so its gradient is rounding noise, which Adam scales up.
    names = [n for n in stock if not str(n).endswith(("_float_tensor", "k_proj.bias"))]
    typical = torch.stack([stock[name].float().norm() for name in names]).median()
    for name in names:
        difference = (ours[name].float() - stock[name].float()).norm()
        assert difference <= tolerance * max(stock[name].float().norm(), typical), name


def assert_parity(*job, devices=8, tolerance=1e-4, **options):
    """Train on XLA and with stock modules. Returns both runs."""
    job = (*job, "--parity --no-save")
    ours = train(*job, xla(devices), "--metrics-debug --num-workers 2", **options)
    stock = train(*job, reference(devices), "--num-workers 0", **options)
    assert_same_updates(ours, stock, tolerance)
    np.testing.assert_allclose(
        ours.values("valid", "loss"), stock.values("valid", "loss"), tolerance
    )
    assert ours.graphs()[1] == 0
    assert not ours.host_operations()
    return ours, stock


def assert_same_logs_at_each_update(ours, stock, keys=("loss", "gnorm", "wpb", "bsz")):
    assert ours.raw() and not stock.raw()
    for key in keys:
        found, expected = (run.values("train_inner", key) for run in (ours, stock))
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=key)
    np.testing.assert_allclose(ours.values("valid", "loss"), stock.values("valid", "loss"), 1e-4)


def assert_same_run(*job, devices=8, replicas=None, ours="", own=(), late_graphs=False, env=None):
    """Two epochs against fairseq without the plugin, whose --update-freq stands for the GPUs."""
    job = ("--max-epoch 2 --dropout 0 --no-save --num-workers 0", job)
    flags = (xla(devices), f"--emulate-replicas {replicas}" * bool(replicas), ours)
    result = train(*job, flags, plugin=[PLUGIN, own], env=env)
    result.stock = train(*job, f"--cpu --update-freq {replicas or devices}", plugin=own, env=env)
    assert_same_logs_at_each_update(result, result.stock)
    assert late_graphs or result.graphs()[1] == 0
    return result


def assert_whole_set_parity(
    *job,
    devices=2,
    ours="",
    stock_plugin="",
    plugin=PLUGIN,
    env=None,
    late_graphs=False,
    dropout="--dropout 0",
):
    """Each update holds all the data, so fairseq's own batches must give the same figures."""
    job = ("--batch-size 32 --max-update 3 --no-save", job, dropout, "--update-freq 999")
    job += ("--num-workers 0",)
    flags = ("--num-batch-buckets 1 --parity --metrics-debug", xla(devices), ours)
    result = train(*job, flags, plugin=plugin, env=env)
    env = {key: value for key, value in (env or {}).items() if key != "WITH_PLUGIN"}
    stock = train(*job, "--cpu", plugin=stock_plugin, env=env)
    assert result.raw() and not stock.raw()
    for tag, key in [("train", "loss"), ("train", "gnorm"), ("valid", "loss")]:
        np.testing.assert_allclose(result.values(tag, key), stock.values(tag, key), rtol=1e-4)
    assert late_graphs or result.graphs()[1] == 0
    assert not result.host_operations()
    result.stock = stock
    return result
