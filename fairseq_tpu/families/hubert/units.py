"""Learn k-means on a sample of the training frames, and write a unit for every frame."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.hubert.features import LayerFeatures, Mfccs
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.files.prepared_folder import new_folder

Features = Mfccs | LayerFeatures

_FRAMES_PER_CLUSTER = 400
_LEAST_SHARE = 0.1
"""Of a sampled clip's frames. Neighbours are alike, but each further clip has to be computed."""
_SEEDING_FRAMES_PER_CLUSTER = 20
"""k-means++ passes over its frames once for each cluster."""
_ITERATIONS = 30


def find_manifests(folder: Path) -> list[Path]:
    """The training split's first."""
    if not (train := folder / "train.tsv").is_file():
        raise UsageError(f"there is no manifest {train}; `fairseq-tpu prepare audio` writes one")
    return [train, *sorted(set(folder.glob("[!.]*.tsv")) - {train})]


def _sample(clips: Clips, features: Features, wanted: int, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(len(clips))
    frames = clips.measured[order] * features.label_rate / features.sample_rate
    share = max(wanted / max(1, frames.sum()), _LEAST_SHARE)
    chosen = order[: np.searchsorted(frames.cumsum() * share, wanted) + 1].tolist()
    found = tqdm(features(clips, chosen), "sampling", len(chosen), unit=" clips", disable=None)
    kept = [part.numpy()[rng.random(len(part)) < share] for parts in found for part in parts]
    return rng.permutation(np.concatenate(kept)) if kept else np.zeros((0, 1), np.float32)


def learn_centroids(frames: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """`frames` are in random order."""
    seeds = np.unique(frames[: _SEEDING_FRAMES_PER_CLUSTER * clusters], axis=0)
    if len(seeds) < clusters:
        raise UsageError(
            f"a sample of train.tsv has {len(seeds)} distinct frames, too few for {clusters} "
            "clusters; add audio, or lower --clusters"
        )
    with warnings.catch_warnings(action="ignore"):  # An empty cluster shows in the units' count.
        start, _ = kmeans2(seeds, clusters, 1, minit="++", rng=rng)
        return kmeans2(frames, start, _ITERATIONS, minit="matrix")[0].astype(np.float32)


def _write_units(path: Path, clips: Clips, features: Features, centroids: np.ndarray) -> np.ndarray:
    """Returns how often each unit occurs."""
    counts = np.zeros(len(centroids), np.int64)
    found = features(clips, range(len(clips)), torch.from_numpy(centroids))
    with path.open("w") as file:
        for parts in tqdm(found, path.stem, len(clips), unit=" clips", disable=None):
            units = [unit for part in parts for unit in part.tolist()]
            np.add.at(counts, units, 1)
            file.write(" ".join(map(str, units)) + "\n")
    return counts


def prepare_units(
    manifests: list[Path], out: Path, features: Features, clusters: int, seed: int
) -> None:
    """`out` gets the manifests too, and so is all that pretraining needs."""
    rng = np.random.default_rng(seed)
    with new_folder(out, "units") as (folder, description):
        splits = [Clips(path, sample_rate=features.sample_rate) for path in manifests]
        frames = _sample(splits[0], features, _FRAMES_PER_CLUSTER * clusters, rng)
        print(f"learning {clusters} clusters from {len(frames)} frames")
        centroids = learn_centroids(frames, clusters, rng)
        np.save(folder / "centroids.npy", centroids)
        for path, clips in zip(manifests, splits, strict=True):
            shutil.copyfile(path, folder / path.name)
            counts = _write_units(folder / f"{path.stem}.km", clips, features, centroids)
            print(
                f"{path.stem}: {len(clips)} clips, {counts.sum()} frames, "
                f"{np.count_nonzero(counts)} of the {clusters} units"
            )
        (folder / "dict.km.txt").write_text("".join(f"{unit} 1\n" for unit in range(clusters)))
        description["label_rate"] = features.label_rate
    print(f"wrote {out}; pretrain on it with --label-rate {features.label_rate:g}")
