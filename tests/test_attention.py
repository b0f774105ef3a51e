"""Our attention keeps its precision in bf16."""

import copy

import torch
from fairseq.modules import MultiheadAttention

from fairseq_tpu.modules import attention, precision
from fairseq_tpu.modules.static_model import Settings, StaticModel


def test_bf16_gradients_are_stocks_when_one_key_takes_nearly_all_attention():
    torch.manual_seed(0)
    stock = MultiheadAttention(64, 2, self_attention=True)
    static = StaticModel(copy.deepcopy(stock), Settings(torch.bfloat16))
    attention.make_attention_static(static)
    precision.keep_sums_in_fp32(static)
    x, upstream = torch.randn(2, 32, 4, 64)
    favoured = torch.zeros(32, 32)
    favoured[:, 0] = 10

    def gradient(module):
        output, _ = module(x, x, x, attn_mask=favoured)
        return torch.autograd.grad((output.float() * upstream).sum(), module.q_proj.weight)[0]

    expected = gradient(stock)
    assert (gradient(static.root) - expected).norm() < 0.02 * expected.norm()
