"""The feature extractor on windows, against the stock one on whole clips."""

import torch
import torch.nn.functional as F
from fairseq.models.wav2vec.wav2vec2 import ConvFeatureExtractionModel
from hypothesis import given
from hypothesis import strategies as st

from fairseq_tpu.families.speech.waveform import convolve
from fairseq_tpu.modules.precision import keep_sums_in_fp32
from fairseq_tpu.modules.static_model import Settings, StaticModel


@given(
    st.lists(st.tuples(st.just(4), st.integers(1, 6), st.integers(1, 4)), min_size=1, max_size=3),
    st.sampled_from(["default", "layer_norm"]),
    st.integers(1, 9),
    st.integers(120, 900),
    st.integers(0, 900),
)
def test_windows_give_stocks_features_and_gradients(layers, mode, rows, samples, padding):
    torch.manual_seed(0)
    stock = ConvFeatureExtractionModel(layers, mode=mode, conv_bias=mode == "layer_norm")
    clips = torch.randn(rows, samples) + torch.arange(rows)[:, None]
    expected = stock(clips).transpose(1, 2)
    first_extent = torch.tensor(stock.conv_layers[0][0](clips[:, None]).size(-1))

    batches = []
    stock.conv_layers[0][0].register_forward_hook(lambda _, __, y: batches.append(len(y)))
    ours = convolve(stock.conv_layers, F.pad(clips, (0, padding)), first_extent, torch.float32)
    ours = ours[:, : expected.size(1)]
    assert batches[0] % 8 == 0

    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    upstream, weights = torch.randn_like(expected), list(stock.parameters())
    found, wanted = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(y, weights, upstream)])
        for y in (ours, expected)
    )
    assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def test_bf16_keeps_the_first_gradient_of_a_waveform_with_an_offset():
    torch.manual_seed(0)
    stock = ConvFeatureExtractionModel([(16, 10, 5), (16, 3, 2)])
    static = StaticModel(stock, Settings(torch.bfloat16))
    keep_sums_in_fp32(static)
    clips = torch.randn(2, 100_000) + 1
    expected = stock(clips).transpose(1, 2)
    ours = convolve(static.root.conv_layers, clips, torch.tensor(19_999), torch.bfloat16)
    upstream, weight = torch.randn_like(expected), stock.conv_layers[0][0].weight
    (found,), (wanted,) = (
        torch.autograd.grad(y[:, : expected.size(1)].float(), weight, upstream)
        for y in (ours, expected)
    )
    assert (found - wanted).norm() <= 0.02 * wanted.norm()


def test_a_replica_without_clips_stays_finite():
    blocks = ConvFeatureExtractionModel([(4, 8, 8)]).conv_layers
    assert convolve(blocks, torch.zeros(2, 400), torch.tensor(0), torch.float32).isfinite().all()
