"""Models that convolve a waveform into frames and mask some, as the host sees them.

For XLA the masks are drawn on the host, ahead of the update. Without `--tpu` the stock model draws
them itself, and `seeded` has it arrive at the same ones.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.data import data_utils
from fairseq.models.hubert import HubertCtc
from fairseq.models.wav2vec import TransformerEncoder, Wav2VecCtc
from fairseq.modules.conformer_layer import ConformerEncoderLayer

from fairseq_tpu.data.batching.shapes import round_up
from fairseq_tpu.data.sources.source import Source
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import acts_as, families
from fairseq_tpu.patches import replaced

FRAME_MULTIPLE = 8
"""A TPU stores the axis before the channels in tiles of this many."""
_MASKS = 1


@contextlib.contextmanager
def stream(seed: int, purpose: int) -> Iterator[None]:
    stream_seed = int(np.random.SeedSequence([seed, purpose]).generate_state(1)[0])
    with data_utils.numpy_seed(stream_seed), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream_seed)
        yield


def _convolutions(model: Any) -> list[tuple[int, int]]:
    blocks = model.feature_extractor.conv_layers
    return [(block[0].kernel_size[0], block[0].stride[0]) for block in blocks]


def frames_of(model: Any, samples: Any, layers: int | None = None) -> Any:
    """By the convolutions' own arithmetic, for a number or an array."""
    for kernel, stride in _convolutions(model)[:layers]:
        samples = (samples - kernel) // stride + 1
    return samples


def _samples_for(model: Any, frames: int) -> int:
    for kernel, stride in reversed(_convolutions(model)):
        frames = (frames - 1) * stride + kernel
    return frames


@dataclass(frozen=True)
class Frames:
    """Those of a stock batch."""

    extent: int
    kept: int
    """What the encoder gets of them."""
    real: np.ndarray
    """For each row."""
    padded: bool
    """Whether the stock model masks with regard to `real`."""


class Backbone:
    """Each family that has such a model says in a subclass how it differs."""

    stock_class: type
    calls: tuple[str, ...] = ()
    """The model's methods that a subclass may replace."""
    fewest_spans = 2

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def describes(cls, model: Any) -> bool:
        return acts_as(model, cls.stock_class, cls.calls)

    def pretraining_source(self, task: Any, dataset: Any, training: bool) -> Source:
        raise UnsupportedError(f"it does not pretrain {type(self.model).__name__}")

    def kept_frames(self, samples: Any) -> Any:
        return frames_of(self.model, samples)

    def frames(self, sizes: np.ndarray, samples: int) -> Frames:
        """For clips of `sizes` in a batch that is `samples` wide."""
        kept = self.kept_frames(samples)
        real = np.minimum(frames_of(self.model, sizes), kept)
        return Frames(frames_of(self.model, samples), kept, real, bool((sizes < samples).any()))

    def _layer_multiple(self) -> int:
        """This encoder pads the frames itself, which only a conformer's convolution can tell."""
        encoder = self.model.encoder
        convolves = any(isinstance(layer, ConformerEncoderLayer) for layer in encoder.layers)
        pads = type(encoder) is TransformerEncoder
        return encoder.required_seq_len_multiple if convolves and pads else 1

    def aligned(self, samples: int) -> int:
        """The samples that a shape has on the devices, so that its frames fill their tiles."""
        multiple = math.lcm(FRAME_MULTIPLE, self._layer_multiple())
        frames = round_up(max(1, frames_of(self.model, samples)), multiple)
        return max(samples, _samples_for(self.model, frames))

    def extents(self, samples: int, frames: Frames) -> dict[str, int]:
        """A batch's length along the way. The host counts, since XLA divides integers as floats."""
        return {
            "first_extent": frames_of(self.model, samples, layers=1),
            "extent": frames.extent,
            "kept_extent": frames.kept,
            "layer_extent": round_up(frames.kept, self._layer_multiple()),
        }

    def span_options(self) -> dict[str, Any]:
        cfg = self.model.cfg
        return {"require_same_masks": cfg.require_same_masks, "mask_dropout": cfg.mask_dropout}

    def masks(self, frames: Frames, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """[row, frame] and [row, channel]."""
        model, rows = self.model, len(frames.real)
        width = len(model.mask_emb)
        draw = type(model).apply_mask.__globals__["compute_mask_indices"]

        def channels() -> np.ndarray:
            if model.mask_channel_prob <= 0:
                return np.zeros((rows, width), bool)
            return draw(
                (rows, width),
                None,
                model.mask_channel_prob,
                model.mask_channel_length,
                model.mask_channel_selection,
                model.mask_channel_other,
                no_overlap=model.no_mask_channel_overlap,
                min_space=model.mask_channel_min_space,
            )

        def spans() -> np.ndarray:
            if model.mask_prob <= 0:
                return np.zeros((rows, frames.kept), bool)
            padding = torch.from_numpy(np.arange(frames.kept) >= frames.real[:, None])
            return draw(
                (rows, frames.kept),
                padding if frames.padded else None,
                model.mask_prob,
                model.mask_length,
                model.mask_selection,
                model.mask_other,
                min_masks=self.fewest_spans,
                no_overlap=model.no_mask_overlap,
                min_space=model.mask_min_space,
                **self.span_options(),
            )

        with stream(seed, _MASKS):
            return (channels(), spans())[::-1] if channels_first(model) else (spans(), channels())

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        return replaced(self.model, "apply_mask", stream(seed, _MASKS)(self.model.apply_mask))


def channels_first(model: Any) -> bool:
    return getattr(model, "mask_channel_before", False)


def without_head(model: Any) -> Any:
    has_head = any(acts_as(model, kind, ("forward",)) for kind in (Wav2VecCtc, HubertCtc))
    return model.w2v_encoder.w2v_model if has_head else model


def backbone_of(model: Any) -> Backbone | None:
    families()  # Each defines its own kinds.
    return next((kind(model) for kind in Backbone.__subclasses__() if kind.describes(model)), None)
