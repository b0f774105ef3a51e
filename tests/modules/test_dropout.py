"""Dropouts that share random numbers are as good as dropouts that do not."""

import itertools
import json
import math
import sys

import pytest
import torch
from fairseq.modules import FairseqDropout
from support.commands import OPTIMISED, shell, xla
from support.jobs import ONE_SHAPE, TRANSLATION
from support.sharding import dump_graphs, read_graphs
from torch import nn

from fairseq_tpu.modules import shared_draws
from fairseq_tpu.modules.static_model import Settings, StaticModel


@pytest.mark.parametrize("rates", [(0.1,) * 4, (0.5,) * 4, (0.01, 0.3, 0.9, 0.25)])
def test_over_all_draws_the_four_masks_are_independent(rates):
    drawn = torch.arange(shared_draws.VALUES, dtype=torch.int32)
    outcome = torch.zeros_like(drawn)
    for multiplier, rate in zip(shared_draws.MULTIPLIERS, rates, strict=True):
        outcome = 2 * outcome + shared_draws.keeps(drawn, multiplier, rate)
    expected = [
        math.prod(probabilities)
        for probabilities in itertools.product(*((p, 1 - p) for p in rates))
    ]
    assert (outcome.bincount() / len(drawn)).tolist() == pytest.approx(expected, abs=2e-5)


def test_a_chain_of_dropouts_keeps_and_scales_as_stocks_does():
    torch.manual_seed(0)
    stock = nn.Sequential(*(FairseqDropout(0.1) for _ in range(5)), nn.Dropout(0.3))
    static = StaticModel(stock, Settings())
    shared_draws.share_draws(static)
    ones = torch.ones(1000, 1000)

    def ours():
        with static.given([], [], {}):
            return static.root(ones)

    first, second, expected = ours(), ours(), stock(ones)
    kept = float((expected > 0).float().mean())
    assert first.unique().tolist() == pytest.approx(expected.unique().tolist())
    assert float((first > 0).float().mean()) == pytest.approx(kept, abs=3e-3)
    assert float((first * second > 0).float().mean()) == pytest.approx(kept**2, abs=3e-3)
    stock.eval()
    assert torch.equal(ours(), ones)


ON_XLA = """
import torch
from fairseq_tpu.modules.shared_draws import MULTIPLIERS, VALUES, keeps
from support.one_graph import on_a_device

def masks(drawn):
    return [keeps(drawn, multiplier, 0.3) for multiplier in MULTIPLIERS]

drawn = torch.arange(VALUES, dtype=torch.int32)
pairs = zip(on_a_device(masks, drawn), masks(drawn))
print("equal masks:", sum(torch.equal(*pair) for pair in pairs))
for rows in (3, 1, 5):  # torch_xla must not take the mask of one trace for that of the next.
    (dropped,) = on_a_device(lambda x: [torch.nn.functional.dropout(x)], torch.ones(rows, 64))
    assert len(dropped.unique(dim=0)) == rows
"""


@pytest.mark.slow
def test_xla_overflows_to_the_same_masks(tmp_path):
    (tmp_path / "masks.py").write_text(ON_XLA)
    assert "equal masks: 4" in shell(sys.executable, tmp_path / "masks.py").output


IN_BF16 = """
import json, torch
import torch.nn.functional as F
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.operations.table import Rewrites
from support.one_graph import on_a_device

WAYS = {
    "dropout": lambda x, p: F.dropout(x, p),
    "in place": lambda x, p: F.dropout(x.clone(), p, inplace=True),
    "channels": lambda x, p: F.dropout1d(x.view(-1, 4, 1), p).view_as(x),
    "coins": lambda x, p: x.float() * torch.empty_like(x).bernoulli_(1 - p) / (1 - p),
}

def figures(x):
    with Rewrites(x.device, Conditions()):
        dropped = [way(x, p).float() for way in WAYS.values() for p in (0.002, 0.1, 0.3)]
    return [torch.stack([(y == 0).float().mean(), y.mean() / x.float().mean()]) for y in dropped]

x = (1 + torch.rand(4000, 1000)).bfloat16()
print(json.dumps(torch.stack(on_a_device(figures, x)).view(len(WAYS), 3, 2).tolist()))
"""


@pytest.mark.slow
def test_bf16_has_the_rate_and_keeps_the_mean(tmp_path):
    (tmp_path / "rates.py").write_text(IN_BF16)
    for way in json.loads(
        shell(sys.executable, tmp_path / "rates.py", env=OPTIMISED).output.splitlines()[-1]
    ):
        assert [rate for rate, _ in way] == pytest.approx([0.002, 0.1, 0.3], abs=7e-4)
        # As on a GPU, bf16 rounds a factor of 1.002 away.
        assert [mean for _, mean in way[1:]] == pytest.approx([1, 1], abs=1.2e-3)


@pytest.mark.slow
def test_fp32_draws_less_often_than_it_drops(pairs, tmp_path):
    def draws(name, flags):
        short_rows = f"{ONE_SHAPE} --rawloss-per-replica"  # Packed ones have a larger causal mask.
        dump_graphs(tmp_path / name, pairs, TRANSLATION, short_rows, "--dropout 0.3", flags, xla(2))
        gradient = read_graphs(tmp_path / name, "before")[0]
        assert all(math.prod(i.shapes[0]) < 999 for i in gradient if i.type.startswith("s64"))
        return [instruction.operation for instruction in gradient].count("rng-bit-generator")

    assert 0 < draws("shared", "") < draws("apart", "--bf16")
