"""`prepare units`, against the features that fairseq's own scripts cluster."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import fairseq
import numpy as np
import pytest
import soundfile
import torch
from fairseq.data import HubertDataset
from scipy.cluster.vq import vq
from support import hub
from support.commands import shell
from support.hub import command
from support.jobs import WAVEFORM

from fairseq_tpu.families.hubert.units import learn_centroids

HUBERT = "--task hubert_pretraining --arch hubert --labels \"['km']\" --label-rate 50"
THREE_LAYERS = "--encoder-layers 3 --normalize"


@pytest.fixture
def data(clips, tmp_path):
    (folder := tmp_path / "data").mkdir()
    root, *rows = (clips / "train.tsv").read_text().splitlines()
    soundfile.write(folder / "tiny.wav", np.zeros(30), 16000)
    splits = {"train": rows[:12], "valid": [rows[12], f"{folder}/tiny.wav\t30", rows[13]]}
    for split, chosen in splits.items():
        (folder / f"{split}.tsv").write_text("\n".join([root, *chosen]) + "\n")
    return folder


def assert_units_of(features, out):
    centroids, seen = np.load(out / "centroids.npy"), set()
    for split in ("train", "valid"):
        root, *rows = (out / f"{split}.tsv").read_text().splitlines()
        for row, line in zip(rows, (out / f"{split}.km").read_text().splitlines(), strict=True):
            path = Path(root, row.split("\t")[0])
            expected = [] if path.name == "tiny.wav" else vq(features(path), centroids)[0].tolist()
            assert list(map(int, line.split())) == expected
            seen.update(expected)
    assert len(seen) == len(centroids) == len((out / "dict.km.txt").read_text().splitlines())


def test_units_of_mfccs(data, tmp_path, capsys, monkeypatch):
    scripts = Path(fairseq.__file__).parent / "examples/hubert/simple_kmeans"
    # The script's way of storing features needs a package that its reader does not.
    storing = SimpleNamespace(get_path_iterator=None, dump_feature=None)
    monkeypatch.setitem(sys.modules, "feature_utils", storing)
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    reader = runpy.run_path(scripts / "dump_mfcc_feature.py")["MfccFeatureReader"](16000)
    reader.read_audio = lambda path, ref_len: soundfile.read(path)[0]
    for out in (tmp_path / "again", tmp_path / "units"):
        assert "--label-rate 100" in command(
            capsys, "prepare units", data, "--clusters 8 --out", out
        )
    assert_units_of(lambda path: reader.get_feats(path).numpy(), out)
    assert (out / "train.km").read_text() == (tmp_path / "again/train.km").read_text()
    stock = HubertDataset(str(out / "train.tsv"), 16000, [str(out / "train.km")], [100], [1], [2])
    assert len(stock[0]["label_list"][0].split()) == pytest.approx(stock.sizes[0] / 160, abs=3)


def second_layer(model, **which):
    def features(path):
        sound = torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]
        with torch.no_grad():
            found = model.extract_features(torch.layer_norm(sound, sound.shape), None, **which)
        return (found["x"] if isinstance(found, dict) else found[0])[0].numpy()

    return features


@pytest.mark.parametrize(
    "place",
    ["--generate-on-host", pytest.param("--distributed-world-size 2", marks=pytest.mark.slow)],
)
def test_units_of_a_layer(place, clips, data, tmp_path, capsys):
    flags = (WAVEFORM, HUBERT, THREE_LAYERS, "--layer-norm-first")
    model, _ = hub.untrained(tmp_path / "model.pt", clips, flags)
    job = ("prepare units", data, "--clusters 8 --layer 2 --model", tmp_path / "model.pt", place)
    job += ("--out", out := tmp_path / "units")
    command(capsys, job) if "host" in place else shell("fairseq-tpu", job)
    assert_units_of(second_layer(model, output_layer=2), out)
    assert json.loads((out / "fairseq_tpu.json").read_text())["label_rate"] == 50


@pytest.mark.family("wav2vec2")
def test_units_of_a_fine_tuned_wav2vec(clips, data, tmp_path, capsys):
    encoder = (WAVEFORM, "--task audio_pretraining --arch wav2vec2", THREE_LAYERS)
    hub.untrained(tmp_path / "encoder.pt", clips, encoder)
    ctc = "--task audio_finetuning --labels ltr --criterion ctc --arch wav2vec_ctc --normalize"
    model, _ = hub.untrained(
        tmp_path / "model.pt", clips, ctc, "--w2v-path", tmp_path / "encoder.pt"
    )
    job = ("prepare units --generate-on-host", data, "--model", tmp_path / "model.pt")
    job += ("--clusters 8 --out", out := tmp_path / "units")
    assert "the model has 3 layers" in command(capsys, job, "--layer 4", fails=True)
    command(capsys, job, "--layer 2")
    assert_units_of(second_layer(model.w2v_encoder.w2v_model, layer=1), out)


def test_k_means_finds_clusters_that_lie_apart():
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 10, (12, 20))
    frames = (centres[rng.integers(12, size=3000)] + rng.normal(0, 0.1, (3000, 20))).astype("f4")
    assert vq(centres, learn_centroids(frames, 12, rng))[1].max() < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 6", "--model and --layer go together"),
        ("--tpu", "MFCCs are computed on the host"),
        ("--clusters 5000", "too few for 5000 clusters"),
        ("--sample-rate 8000", "is sampled at 16000 Hz"),
    ],
)
def test_a_refusal_leaves_no_folder(flags, message, data, tmp_path, capsys):
    job = ("prepare units", data, flags, "--out", tmp_path / "units")
    assert message in command(capsys, job, fails=True)
    assert not (tmp_path / "units").exists()
