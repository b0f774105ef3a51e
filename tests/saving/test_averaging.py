import gc
import math
import re
import resource
import weakref

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from support.commands import run, train, words
from support.jobs import TRANSLATION

from fairseq_tpu.cli.main import main
from fairseq_tpu.saving.averaging import choose

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(pairs, tmp_path_factory):
    """The rate is so high that the best are not the last."""
    folder = tmp_path_factory.mktemp("saved")
    job = "--cpu --batch-size 8 --max-update 5 --save-interval-updates 1 --lr 0.5 --num-workers 0"
    return folder, train(pairs, TRANSLATION, job, "--save-dir", folder, plugin="")


def assert_mean(out, folder, updates):
    def weights(path):
        return checkpoint_utils.load_checkpoint_to_cpu(str(path))["model"]

    parts = [weights(folder / f"checkpoint_1_{update}.pt") for update in updates]
    for name, value in weights(out).items():
        if "_float_tensor" not in name:
            torch.testing.assert_close(value, sum(part[name] for part in parts) / len(parts))


def test_the_last_the_best_and_named_ones(saved, pairs, tmp_path):
    folder, result = saved
    best = sorted(result.values("valid", "loss").argsort()[:2] + 1)
    assert best != [4, 5]
    named = [folder / f"checkpoint_1_{update}.pt" for update in (1, 3)]
    cases = {(3, 4, 5): (folder, "--last 3"), tuple(best): (folder, "--best 2"), (3, 1): named}
    cases[1, 2, 3, 4, 5] = sorted(folder.glob("*.pt"))  # With the last and the best.
    for number, (updates, flags) in enumerate(cases.items()):
        out = tmp_path / "new" / f"{number}.pt"
        assert main(words("average", flags, "--out", out)) == 0
        assert_mean(out, folder, updates)
    assert "BLEU" in run("generate", pairs, "--cpu --max-len-b 4 --path", out).output


def test_a_score_may_be_any_kind_of_number_or_missing(saved, tmp_path):
    for update, score in enumerate([2.0, np.float64(1), None, torch.tensor(1.5), math.nan], 1):
        state = torch.load(saved[0] / f"checkpoint_1_{update}.pt", weights_only=False)
        state["extra_state"]["val_loss"] = score
        torch.save(state, tmp_path / f"checkpoint_1_{update}.pt")
    assert [path[-4] for path in choose(str(tmp_path), 3, best=True)] == ["2", "4", "1"]


def test_one_checkpoint_is_in_memory_beside_the_sum(saved, tmp_path, monkeypatch):
    load, earlier, alive = checkpoint_utils.load_checkpoint_to_cpu, [], []

    def watched(path):
        gc.collect()
        alive.append(sum(weight() is not None for weight in earlier))
        state = load(path)
        earlier.append(weakref.ref(state["model"]["decoder.layers.0.fc1.weight"]))
        return state

    monkeypatch.setattr(checkpoint_utils, "load_checkpoint_to_cpu", watched)
    assert main(words("average --last 5", saved[0], "--out", tmp_path / "mean.pt")) == 0
    assert alive == [0] * 5


def test_a_full_disk_is_named_and_leaves_nothing(saved, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status = main(words("average --last 2", saved[0], "--out", tmp_path / "mean.pt"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and not list(tmp_path.iterdir())
    assert re.fullmatch(r"error: .*mean\.pt.*\n", capsys.readouterr().err)


def test_bad_input_is_named(saved, tmp_path, capsys):
    last, other = saved[0] / "checkpoint_last.pt", tmp_path / "other.pt"
    state = checkpoint_utils.load_checkpoint_to_cpu(str(last))
    state["model"]["decoder.layers.0.fc1.bias"] = torch.zeros(1)
    torch.save(state, other)
    torch.save(state["model"], tmp_path / "bare.bin")
    (tmp_path / "cut.pt").write_bytes(last.read_bytes()[:5000])
    for flags, named in (
        ((saved[0], "--last 6"), "has 5 different checkpoints, and not 6"),
        (saved[0], "add --last N"),
        ((last, other), "decoder.layers.0.fc1.bias is [32]"),
        ((last, tmp_path / "bare.bin"), "not a fairseq checkpoint"),
        ((last, tmp_path / "cut.pt"), "cut.pt is damaged"),
        ((last, tmp_path / "absent.pt"), "absent.pt does not exist"),
        ((last, "--out", other), "other.pt exists"),
    ):
        assert main(words("average --out", tmp_path / "mean.pt", flags)) == 2
        assert named in capsys.readouterr().err
    assert not list(tmp_path.glob("*mean*"))
