"""Our attention keeps its precision in bf16."""

import copy

import pytest
import torch
from fairseq.modules import MultiheadAttention

from fairseq_tpu.modules import multihead, precision
from fairseq_tpu.modules.static_model import Settings, StaticModel


def test_bf16_gradients_are_stocks_when_one_key_takes_nearly_all_attention():
    torch.manual_seed(0)
    stock = MultiheadAttention(64, 2, self_attention=True)
    static = StaticModel(copy.deepcopy(stock), Settings(torch.bfloat16))
    multihead.make_attention_static(static)
    precision.keep_sums_in_fp32(static)
    x, upstream = torch.randn(2, 32, 4, 64)
    favoured = torch.zeros(32, 32)
    favoured[:, 0] = 10

    def gradient(module):
        output, _ = module(x, x, x, attn_mask=favoured)
        return torch.autograd.grad((output.float() * upstream).sum(), module.q_proj.weight)[0]

    expected = gradient(stock)
    assert (gradient(static.root) - expected).norm() < 0.02 * expected.norm()


def rewritten(stock, dtype):
    static = StaticModel(copy.deepcopy(stock), Settings(dtype))
    multihead.make_attention_static(static)
    precision.keep_sums_in_fp32(static)
    return static.root


def output_and_gradients(module, x, upstream, **masks):
    output = module(x, x, x, **masks)[0].float()
    names, weights = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad((output * upstream).sum(), weights)
    return {"output": output, **dict(zip(names, grads, strict=True))}


@pytest.mark.parametrize(
    ("outlier", "extra_key"),
    [
        ("key_bias", False),
        ("key_bias_beside_an_adapter", False),
        ("shared_feature", False),
        ("shared_feature", True),
    ],
)
def test_bf16_is_close_to_stock_on_scores_in_the_thousands(outlier, extra_key):
    torch.manual_seed(0)
    stock = MultiheadAttention(64, 2, self_attention=True, add_bias_kv=extra_key)
    x, upstream = torch.randn(2, 32, 4, 64)
    with torch.no_grad():
        if outlier.endswith("adapter"):
            stock.q_proj.register_forward_hook(lambda module, inputs, output: output)
        if outlier.startswith("key_bias"):
            stock.k_proj.bias.normal_(0, 1000)
        else:  # bf16 holds these queries and keys exactly, but not their products.
            x[..., 0] = 1
            for linear in (stock.q_proj, stock.k_proj):
                linear.weight[0], linear.bias[0] = 0, 0
                linear.weight[0, 0] = 128
    expected = output_and_gradients(stock, x, upstream)
    found = output_and_gradients(rewritten(stock, torch.bfloat16), x, upstream)
    for name in ("output", "v_proj.weight"):
        assert (found[name] - expected[name]).norm() < 0.03 * expected[name].norm(), name


@pytest.mark.parametrize("add_zero_attn", [False, True])
@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_every_weight_gets_stocks_gradient(add_bias_kv, add_zero_attn):
    """The key bias too: none at all would spare it weight decay, and extra keys do reveal it."""
    torch.manual_seed(0)
    stock = MultiheadAttention(16, 2, add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
    torch.nn.init.normal_(stock.k_proj.bias)
    x, upstream = torch.randn(2, 6, 3, 16)
    masks = {
        "attn_mask": torch.full((6, 6), -1e9).triu(1),
        "key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4], [2]]),
    }
    torch.testing.assert_close(
        output_and_gradients(rewritten(stock, torch.float32), x, upstream, **masks),
        output_and_gradients(stock, x, upstream, **masks),
    )


@pytest.mark.parametrize("shape", [(6, 6), (3 * 2, 6, 6)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_each_form_of_mask_means_what_it_does_in_stock(shape, dtype):
    torch.manual_seed(0)
    stock, (x, upstream) = MultiheadAttention(16, 2), torch.randn(2, 6, 3, 16)
    mask = (torch.rand(shape) < 0.5).triu(1).to(dtype)
    torch.testing.assert_close(
        output_and_gradients(rewritten(stock, torch.float32), x, upstream, attn_mask=mask),
        output_and_gradients(stock, x, upstream, attn_mask=mask),
    )
