"""Attention in blocks, with its thresholds lowered to the size of a test."""

import copy
import sys

import pytest
import torch
from fairseq.modules import MultiheadAttention
from support.commands import shell
from support.sharding import matmul_flops, read_graphs

from fairseq_tpu.modules import blockwise, multihead, precision
from fairseq_tpu.modules.static_model import Settings, StaticModel

LENGTH, ROWS, WIDTH = 3 * blockwise.TILE - 20, 2, 16


@pytest.fixture
def blocks(monkeypatch):
    """The blocks of each pass, forward or backward."""
    monkeypatch.setattr(blockwise, "FEWEST_SCORES", 1)
    monkeypatch.setattr(blockwise, "SCORES_AT_ONCE", 2**17)
    seen, real = [], blockwise.Blockwise.blocks
    monkeypatch.setattr(
        blockwise.Blockwise, "blocks", lambda *given: seen.append(real(*given)) or seen[-1]
    )
    return seen


def results(forward, module, x, upstream):
    output = forward(x).float()
    grads = torch.autograd.grad((output * upstream).sum(), [x, *module.parameters()])
    return [output.detach(), *grads]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_output_and_gradients_are_stocks(blocks, causal, packed, dtype):
    torch.manual_seed(0)
    stock = MultiheadAttention(WIDTH, 2, self_attention=True)
    static = StaticModel(copy.deepcopy(stock), Settings(dtype, packed=packed))
    multihead.make_attention_static(static)
    precision.keep_sums_in_fp32(static)
    x, upstream = torch.randn(2, LENGTH, ROWS, WIDTH)
    x.requires_grad_()
    future = multihead.future_mask(LENGTH, x.device) if causal else None
    segments = torch.randint(1, 5, (ROWS, LENGTH)).sort().values
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [200]])
    hidden = segments[:, :, None] != segments[:, None] if packed else padding[:, None]
    whole = hidden.expand(ROWS, LENGTH, LENGTH).repeat_interleave(2, dim=0) * -1e9
    whole = whole + future if causal else whole
    static.inputs = {"source_segments": segments} if packed else {}

    expected = results(lambda x: stock(x, x, x, attn_mask=whole)[0], stock, x, upstream)
    ours = static.root
    found = results(lambda x: ours(x, x, x, padding, attn_mask=future)[0], ours, x, upstream)
    assert [len(block) for block in blocks] == [3, 3]
    assert blocks[0][0][1].stop == (blockwise.TILE if causal else LENGTH)
    scale = max(float(its.norm()) for its in expected[2:])
    for mine, its in zip(found, expected, strict=True):
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        assert (mine - its).norm() <= tolerance * max(float(its.norm()), 1e-2 * scale)


@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_row_skips_the_blocks_of_other_examples(blocks, causal):
    torch.manual_seed(0)
    length, longest = 8 * blockwise.TILE - 20, blockwise.TILE
    stock = MultiheadAttention(WIDTH, 2, self_attention=True)
    static = StaticModel(copy.deepcopy(stock), Settings(packed=True, longest_example=longest))
    multihead.make_attention_static(static)
    x, upstream = torch.randn(2, length, ROWS, WIDTH)
    x.requires_grad_()
    # Each example is of the greatest length, and ends just after or just before a block's edge.
    segments = (torch.arange(length) + torch.tensor([[1], [longest - 1]])) // longest + 1
    static.inputs = {"source_segments": segments}
    future = multihead.future_mask(length, x.device) if causal else None
    whole = (segments[:, :, None] != segments[:, None]).repeat_interleave(2, dim=0) * -1e9
    whole = whole + future if causal else whole

    expected = results(lambda x: stock(x, x, x, attn_mask=whole)[0], stock, x, upstream)
    ours = static.root
    found = results(lambda x: ours(x, x, x, attn_mask=future)[0], ours, x, upstream)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert max(keys.stop - keys.start for _, keys in blocks[0]) == (3 - causal) * longest


DROPOUT = """
import torch
from fairseq_tpu.modules import blockwise
from support.one_graph import on_a_device

blockwise.SCORES_AT_ONCE = 2**14
size = 2 * blockwise.TILE
torch.manual_seed(0)
queries, keys = (torch.randn(1, 1, size, 4) for _ in range(2))
upstream = torch.randn(size, size)
# With these values, the output is the matrix of weights after dropout.
on_host = [x.requires_grad_() for x in (queries, keys, torch.eye(size)[None, None])]

def run(upstream, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    output = blockwise.Blockwise(lambda x, *block: x, False, 0.25)(*inputs)
    return [output, *torch.autograd.grad(output, inputs, upstream[None, None])]

output, *grads = on_a_device(run, upstream, *on_host)
kept = (output != 0).float()
plain = ((queries @ keys.mT).softmax(dim=-1) * kept / 0.75) @ on_host[2]
expected = torch.autograd.grad(plain, on_host, upstream[None, None])
torch.testing.assert_close([output, *grads], [plain, *expected], atol=1e-4, rtol=1e-4)
first, second = kept.chunk(2, dim=2)
print(f"kept {kept.mean():.2f}, and in both blocks {(first * second).mean():.1f}")
"""


@pytest.mark.slow
def test_the_backward_pass_makes_the_same_scores_and_dropout_again(tmp_path):
    (tmp_path / "dropout.py").write_text(DROPOUT)
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    output = shell(sys.executable, tmp_path / "dropout.py", env=dump).output
    assert "kept 0.75, and in both blocks 0.6" in output
    asked, compiled = (matmul_flops(read_graphs(tmp_path, x)) for x in ("before", "after"))
    assert compiled == asked > 0
