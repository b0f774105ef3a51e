"""What torch_xla makes of a job: the module that a TPU would get, and its precision."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.commands import reference, train, xla
from support.comparisons import assert_same_updates
from support.jobs import CTC, FCONV, LM, MBART, ONE_SHAPE, ROBERTA, TRANSLATION, WAV2VEC
from support.sharding import parse_graph

from fairseq_tpu.xla import full_precision

slow = pytest.mark.slow
LOWERING = ["--user-dir", Path(__file__).parents[1] / "lowering_plugin"]
BARE = f"{ONE_SHAPE} --parity --no-save --disable-validation --num-workers 0"
OWN_MODEL = f"{TRANSLATION} --arch products"
DLRM = (
    "--task dlrm --arch dlrm --criterion dlrm --optimizer sgd --arch-embedding-size 50-3 "
    "--arch-sparse-feature-size 4 --arch-mlp-bot 5-4 --arch-mlp-top 8-1 --num-batches 2"
)
FAMILIES = {
    "transformer": ("pairs", TRANSLATION),
    "mbart": ("multilingual", f"{MBART} --checkpoint-activations"),
    "roberta": ("monolingual", ROBERTA),
    "lm": ("monolingual", LM),
    "wav2vec2": ("speech", WAV2VEC),
    "ctc": ("speech", CTC),
    "dlrm": (None, DLRM),
    "fconv": ("pairs", FCONV),
    "own": ("pairs", OWN_MODEL),
}
MARKS = {"own": (), "dlrm": [slow, pytest.mark.family("dlrm")]}


def gradient_graph(folder, *job):
    """Traced, and not compiled."""
    path = folder / "graph.txt"
    train(*job, BARE, xla(2), plugin=LOWERING, env={"FIRST_GRAPH_TO": str(path)})
    return parse_graph(path.read_text())


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=MARKS.get(name, slow)) for name in FAMILIES]
)
def test_every_product_asks_for_the_highest_precision(request, tmp_path, family):
    data, flags = FAMILIES[family]
    job = [request.getfixturevalue(data)] if data else []
    if family == "ctc":
        once = "--cpu --max-update 1 --disable-validation --save-dir"
        train(job, WAV2VEC, ONE_SHAPE, once, tmp_path)
        job += ["--w2v-path", tmp_path / "checkpoint_last.pt"]
    graph = gradient_graph(tmp_path, job, flags)
    products = [i for i in graph if i.operation in ("dot", "convolution")]
    convolves = family in ("wav2vec2", "ctc", "fconv", "own")
    assert len({i.operation for i in products}) == 1 + convolves
    assert not [i for i in products if "operand_precision={highest,highest}" not in i.rest]


@given(st.data(), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_spelt_out_convolutions_are_torchs(data, axes, groups, transposed):
    def sizes(least, most):
        return [data.draw(st.integers(least, most)) for _ in range(axes)]

    stride, padding, dilation = sizes(1, 3), sizes(0, 3), sizes(1, 2)
    extra = [data.draw(st.integers(0, step - 1)) * transposed for step in stride]
    x = torch.randn(2, 2 * groups, *sizes(7, 9), dtype=torch.float64)
    channels = (2 * groups, 3) if transposed else (3 * groups, 2)
    kernel, bias = torch.randn(*channels, *sizes(1, 3)).double(), torch.randn(3 * groups).double()
    options = (stride, padding, dilation, transposed, extra, groups)
    y = torch.convolution(x, kernel, bias, *options)
    torch.testing.assert_close(full_precision._convolution(x, kernel, bias, *options), y)
    if not transposed:
        arguments = (torch.randn_like(y), x, kernel, bias.shape, *options, [True] * 3)
        torch.testing.assert_close(
            full_precision._convolution_backward(*arguments),
            torch.ops.aten.convolution_backward(*arguments),
        )


@slow
def test_a_tpus_lowerings_give_stocks_updates(pairs, tmp_path):
    job = (pairs, OWN_MODEL, BARE, "--max-update 4")
    ours = train(*job, xla(2), plugin=LOWERING)
    assert_same_updates(ours, train(*job, reference(2), plugin=LOWERING))
    gathers = [i for i in gradient_graph(tmp_path, pairs, OWN_MODEL) if i.operation == "gather"]
    assert gathers and [16, 16] not in [i.shapes[0] for i in gathers], "it lowers as for a CPU"
