"""The frames that HuBERT's units are clusters of: MFCCs, or the output of a model's layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchaudio.compliance import kaldi
from torchaudio.functional import compute_deltas

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import in_threads
from fairseq_tpu.families.speech.backbone import backbone_of, without_head
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.families.speech.encoder import contextualize, extract
from fairseq_tpu.families.speech.inference import Inference
from fairseq_tpu.hub.loading import Loaded, name_of
from fairseq_tpu.modules.static_model import StaticModel

_MFCC_SECONDS = 0.025
"""The length of one frame."""


def _units_or_frames(frames: Tensor, centroids: Tensor | None) -> Tensor:
    """With centroids, the number of the nearest for each frame."""
    if centroids is None:
        return frames
    # In bf16, close centroids would tie.
    with torch.autocast("xla", enabled=False):
        distances = (centroids * centroids).sum(dim=1) - 2 * frames @ centroids.t()
    return distances.argmin(dim=1).int()


@dataclass
class Mfccs:
    """Kaldi's 13 coefficients, with their first and second differences."""

    sample_rate: int
    label_rate: float = 100

    def _of(self, samples: Tensor, centroids: Tensor | None) -> list[Tensor]:
        if len(samples) < int(_MFCC_SECONDS * self.sample_rate):
            return []
        parts = [kaldi.mfcc(samples[None], sample_frequency=self.sample_rate).t()]
        for _ in range(2):
            parts.append(compute_deltas(parts[-1]))
        return [_units_or_frames(torch.cat(parts).t(), centroids)]

    def __call__(
        self, clips: Clips, indices: Sequence[int], centroids: Tensor | None = None
    ) -> Iterator[list[Tensor]]:
        """For each clip, its frames in parts; or with `centroids`, their units."""

        def read(index: int) -> list[Tensor]:
            return self._of(clips[index]["source"], centroids)

        return in_threads(read, indices, initializer=torch.set_num_threads, initargs=(1,))


def cut_after_layer(loaded: Loaded, layer: int) -> Any:
    """The model's encoder, changed so that its output is what `output_layer` gives in fairseq."""
    model = without_head(loaded.model)
    if backbone_of(model) is None:
        raise UsageError(
            f"--model is a {name_of(loaded.cfg.model)}; give HuBERT, wav2vec 2.0 or data2vec"
        )
    encoder = model.encoder
    if layer > len(encoder.layers):
        raise UsageError(f"--layer is {layer}, and the model has {len(encoder.layers)} layers")
    encoder.layers = encoder.layers[:layer]
    if encoder.layer_norm_first:  # This norm then follows the last layer.
        encoder.layer_norm = nn.Identity()
    return model


@dataclass
class _EncoderOutput:
    centroids: Tensor | None

    def on_host(self, model: Any, source: Tensor) -> Tensor:
        output = model(source, padding_mask=None, mask=False, features_only=True)
        return _units_or_frames(output["x"][0], self.centroids)

    def on_device(self, model: StaticModel, batch: dict[str, Tensor]) -> Tensor:
        root = model.root
        x = contextualize(root, root.layer_norm(extract(model, root, batch)), batch)[0].float()
        centroids = None if self.centroids is None else self.centroids.to(x.device)
        return _units_or_frames(x, centroids)


class LayerFeatures:
    """Units are chosen where the model runs, so only their numbers leave the devices."""

    def __init__(self, inference: Inference) -> None:
        self._inference, self.sample_rate = inference, inference.sample_rate
        self.label_rate = inference.sample_rate / inference.hop

    def __call__(
        self, clips: Clips, indices: Sequence[int], centroids: Tensor | None = None
    ) -> Iterator[list[Tensor]]:
        windows = (x for n in indices for x in self._inference.windows(n, clips.blocks(n)))
        return (list(parts) for _, parts in self._inference(_EncoderOutput(centroids), windows))
