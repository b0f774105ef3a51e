"""bf16 on a filter bank like a trained one, whose channels differ greatly in loudness."""

import torch
from fairseq.models.wav2vec.wav2vec2 import ConvFeatureExtractionModel

from fairseq_tpu.families.speech.waveform import convolve
from fairseq_tpu.modules.precision import keep_sums_in_fp32
from fairseq_tpu.modules.static_model import Settings, StaticModel


def test_a_quiet_band_is_heard_beside_a_loud_one():
    torch.manual_seed(0)
    stock = ConvFeatureExtractionModel([(8, 10, 5), (8, 3, 2)])
    kernel = stock.conv_layers[0][0].weight
    with torch.no_grad():
        kernel[..., -3:] = 0
        for _ in range(3):  # Each difference takes more of the low tones out.
            kernel.copy_(kernel - kernel.roll(1, -1))
    clips = (torch.arange(4000) * 0.05).sin() + 1e-4 * torch.randn(2, 4000)
    static = StaticModel(stock, Settings(torch.bfloat16))
    keep_sums_in_fp32(static)
    expected = stock(clips).transpose(1, 2)
    found = convolve(static.root.conv_layers, clips, torch.tensor(799), torch.bfloat16)
    assert (found[:, : expected.size(1)] - expected).norm() < 0.03 * expected.norm()
