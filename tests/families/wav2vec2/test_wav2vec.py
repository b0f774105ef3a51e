"""wav2vec 2.0's static objective against the stock model on the unpadded batch, on the host."""

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from fairseq.criterions.wav2vec_criterion import Wav2vecCriterion
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from hypothesis import given
from hypothesis import strategies as st
from support.on_the_host import Comparison, assert_stocks_speech

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.families.speech import encoder as wav2vec2
from fairseq_tpu.families.speech.ctc_loss import ctc_loss
from fairseq_tpu.families.speech.tasks import TpuAudioPretrainingTask
from fairseq_tpu.families.wav2vec2.contrastive import Wav2vec
from fairseq_tpu.family import make_static, source_for
from fairseq_tpu.modules.layer_drop import draw_gates
from fairseq_tpu.modules.static_model import Settings

SIZES = [3000, 2790, 2200, 1901]
BATCH = Batch(np.arange(len(SIZES)), None)
MODEL = {
    "conv_feature_layers": "[(16, 10, 5), (16, 8, 4), (16, 4, 2)]",
    "encoder_layers": 2,
    "encoder_embed_dim": 32,
    "encoder_ffn_embed_dim": 32,
    "encoder_attention_heads": 2,
    "conv_pos": 16,
    "conv_pos_groups": 2,
    "final_dim": 16,
    "latent_vars": 4,
    "num_negatives": 10,
    "mask_length": 4,
    "quantize_targets": True,
    "feature_grad_mult": 0.1,
}
CONFORMER = {"layer_type": "conformer", "depthwise_conv_kernel_size": 7, "max_positions": 100}
LOGGED = ["prob_perplexity", "code_perplexity", "temp", "features_pen"]


class Job(Comparison):
    def __init__(self, folder, padding, **changes):
        random = np.random.default_rng(0)
        for number, size in enumerate(SIZES):
            soundfile.write(folder / f"{number}.wav", random.normal(0, 0.2, size), 16000)
        lines = "".join(f"{number}.wav\t{size}\n" for number, size in enumerate(SIZES))
        (folder / "train.tsv").write_text(f"{folder}\n{lines}")
        task = TpuAudioPretrainingTask(
            AudioPretrainingConfig(data=str(folder), enable_padding=padding)
        )
        task.plugin_options = PluginConfig(parity=True)
        task.load_dataset("train")
        torch.manual_seed(0)
        model = Wav2Vec2Model(Wav2Vec2Config(**{**MODEL, **changes}))
        criterion = Wav2vecCriterion(task, True, [0.1, 10] if model.quantizer else [10], LOGGED)
        source = source_for(task, task.dataset("train"), model, True)
        super().__init__(task, model, criterion, source, BATCH, Shape(6, (12000,)), updates=500)


@pytest.mark.parametrize("padding", [False, True], ids=["cropped", "padded"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"extractor_mode": "layer_norm", "layer_norm_first": True, "conv_bias": True},
        {"mask_channel_prob": 0.3, "mask_channel_length": 3, "mask_dropout": 0.1},
        {"mask_channel_prob": 0.3, "mask_channel_length": 3, "mask_channel_before": True},
        {"cross_sample_negatives": 5, "codebook_negatives": 3, "target_glu": True},
        {"num_negatives": 0, "cross_sample_negatives": 5, "negatives_from_everywhere": True},
        {"negatives_from_everywhere": True, "crop_seq_to_multiple": 5, "quantizer_depth": 2},
        {"quantize_targets": False, "negatives_from_everywhere": True, "feature_grad_mult": 0.0},
        {"quantize_targets": False, "pos_conv_depth": 2, "mask_selection": "poisson"},
        {"no_mask_overlap": True, "mask_prob": 0.3},
        {"pos_enc_type": "rel_pos", "attn_type": "espnet", **CONFORMER},
        {"pos_enc_type": "rope", "attn_type": "espnet", "layer_norm_first": True, **CONFORMER},
        {"required_seq_len_multiple": 7, "attn_type": "espnet", **CONFORMER},
        {"crop_seq_to_multiple": 3, **CONFORMER},
    ],
    ids=lambda changes: "-".join(changes) or "base",
)
def test_every_term_and_gradient_is_stocks(tmp_path, padding, changes):
    job = Job(tmp_path, padding, **changes)
    assert_stocks_speech(job, Shape(4, (3000,)), Shape(6, (12000,)))


@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("mode", ["default", "layer_norm"])
def test_features_do_not_depend_on_the_bucket(tmp_path, padding, mode):
    job = Job(tmp_path, padding, extractor_mode=mode)
    model, net_input = job.static.root, job.sample["net_input"]
    assert job.source.crops == (net_input["source"].size(1) == min(SIZES)) != padding
    stock = job.model.extract_features(net_input["source"], net_input.get("padding_mask"))
    real = torch.ones(stock["x"].shape[:2], dtype=bool) if not padding else ~stock["padding_mask"]
    assert net_input["padding_counts"].tolist() == (~real).sum(dim=1).tolist()
    for shape in (Shape(4, (3000,)), Shape(5, (12000,))):
        inputs = {name: x for name, x in job.inputs(shape).items() if not name.startswith("masked")}
        x = wav2vec2.contextualize(
            model, model.layer_norm(wav2vec2.extract(job.static, model, inputs)), inputs
        )
        torch.testing.assert_close(
            x[wav2vec2.real_frames(inputs, x.size(1))], stock["x"][real], atol=1e-4, rtol=0
        )


def test_each_replica_drops_layers_of_its_own(tmp_path):
    model = Job(tmp_path, False).model
    model.encoder.layerdrop = 0.3
    kept = draw_gates(make_static(model, Settings()).gates, torch.Generator().manual_seed(1), 500)
    assert kept.mean(axis=0) == pytest.approx([0.7, 0.7], abs=0.06)


def test_negatives_are_other_masked_frames_of_the_same_row(tmp_path):
    inputs = Job(tmp_path, True).inputs(Shape(5, (4000,)))
    drawn, count = inputs["negatives"], int(inputs["masked_counts"][0])
    assert (drawn[:4, :count, :count].sum(dim=-1) == MODEL["num_negatives"]).all()
    assert drawn.sum() == 4 * count * MODEL["num_negatives"]
    assert not drawn.diagonal(dim1=1, dim2=2).any()
    assert not (
        inputs["masked_frames"] & ~wav2vec2.real_frames(inputs, inputs["masked_frames"].size(1))
    ).any()


def test_what_is_refused_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match="--quantize-input"):
        Job(tmp_path, False, quantize_input=True)
    with pytest.raises(UsageError, match="needs --attn-type espnet"):
        Job(tmp_path, False, pos_enc_type="rel_pos", **CONFORMER)


def test_frames_fill_their_tiles_in_every_layer(tmp_path):
    job, seen = Job(tmp_path, False), set()
    for layer in job.static.root.encoder.layers:
        layer.fc1.register_forward_hook(lambda _, __, y: seen.add(tuple(y.shape[:2])))
    for samples in (3000, 4000):  # They give 73 and 98 frames.
        job.ours(Shape(5, (samples,)))
    assert seen == {(5, 80), (5, 104)}


def test_a_dropped_conformer_layer_keeps_its_statistics(tmp_path):
    job = Job(tmp_path, True, **CONFORMER)
    job.model.encoder.layerdrop = 0.5
    static = make_static(job.model, Settings(longest=4000))
    inputs = job.inputs(Shape(6, (4000,))) | {"gates": torch.tensor([1.0, 0.0])}
    with static.given([], [], inputs):
        Wav2vec(job.criterion, job.model)(static, inputs)
    job.model.encoder.layerdrop, job.model.encoder.layers = 0, job.model.encoder.layers[:1]
    job.stock()
    kept, dropped = (layer.conv_module.batch_norm for layer in static.root.encoder.layers)
    stock = job.model.encoder.layers[0].conv_module.batch_norm
    torch.testing.assert_close(kept.state_dict(), stock.state_dict())
    assert stock.num_batches_tracked == 1
    assert dropped.num_batches_tracked == 0 and not dropped.running_mean.any()


rows = st.tuples(st.integers(1, 12), st.lists(st.integers(1, 3), max_size=8))


@given(st.lists(rows, min_size=1, max_size=4), st.integers(0, 99), st.booleans())
def test_ctc_is_torchs(batch, seed, zero_infinity):
    frames, lengths = torch.tensor([[n, len(labels)] for n, labels in batch]).t()
    labels = torch.tensor([[*letters, *[2] * (9 - len(letters))] for _, letters in batch])
    logits = 2 * torch.randn(len(batch), 13, 4, generator=torch.Generator().manual_seed(seed))
    logits.requires_grad_()
    ours = ctc_loss(logits.log_softmax(-1), labels, frames, lengths, 0, zero_infinity)
    torchs = F.ctc_loss(
        logits.log_softmax(-1).transpose(0, 1), labels, frames, lengths, 0, "none", zero_infinity
    )
    torch.testing.assert_close(ours, torchs, rtol=1e-5, atol=1e-5)
    mine, theirs = (torch.autograd.grad(loss.sum(), logits)[0] for loss in (ours, torchs))
    finite = torchs.isfinite()
    torch.testing.assert_close(mine[finite], theirs[finite], rtol=0, atol=1e-4)
    assert mine.isfinite().flatten(1).all(dim=1).tolist() == finite.tolist()
