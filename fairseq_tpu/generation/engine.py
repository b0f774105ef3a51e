"""What searching and scoring share: the models on the devices, and their batches."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.search_shapes import SearchShape
from fairseq_tpu.data.batching.shapes import Limits
from fairseq_tpu.generation.resident import Resident
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.downloads import SplitDownloads
from fairseq_tpu.xla.program import Policy

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOGS = 30


@dataclass
class Engine:
    models: list[Resident]
    devices: Devices
    limits: Limits
    """fairseq's batch flags, which hold for each device."""
    policy: Policy = field(default_factory=Policy)
    may_gather: bool = False
    """Whether each device has room for whole weights, which spares the steps their gathering."""
    between_batches: Callable[[], None] = lambda: None
    steps: int = 0
    reads: int = 0
    computed_rows: int = 0
    live_rows: int = 0
    """Both are summed over steps and devices. A live row holds a sentence."""

    def __post_init__(self) -> None:
        self._download, self._logged_at = SplitDownloads(self.devices), time.monotonic()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Around the work on one state of a model in training."""
        models = self.models
        if self.may_gather:
            self.models = [model.gathered(self.policy) for model in models]
        try:
            yield
        finally:
            self.models = models

    def states(self) -> list[ModelState]:
        return [model.weights.state() for model in self.models]

    def read(self, array: Array) -> np.ndarray:
        self.reads += 1
        return self._download(array).numpy()

    def batches(self, shape: SearchShape, examples: np.ndarray) -> Iterator[np.ndarray]:
        """Each row's example, spread over the devices, and padded with copies of the first."""
        devices = self.devices.count
        size = shape.rows * devices
        for start in range(0, len(examples), size):
            self.between_batches()
            if time.monotonic() > self._logged_at + _SECONDS_BETWEEN_LOGS:
                logger.info("%d of %d sentences in %s are done", start, len(examples), shape)
                self._logged_at = time.monotonic()
            batch = pad_to(examples[start : start + size], (size,), examples[start])
            yield batch.reshape(shape.rows, devices).T.flatten()


def padded_sources(
    sources: Sequence[np.ndarray], lengths: Sequence[int], room: int, pad: int
) -> dict[str, np.ndarray]:
    """An encoder's inputs."""
    frames = sources[0].dtype.kind == "f"
    rows = [pad_to(source, (room, *source.shape[1:]), 0 if frames else pad) for source in sources]
    arrays = {"src_tokens": np.stack(rows), "src_lengths": np.array(lengths)}
    return arrays | {"stock_widths": np.array(list(map(len, sources)))} if frames else arrays


def of_ensemble(scores: list[Tensor]) -> Tensor:
    """The log of the mean of the models' probabilities."""
    if len(scores) == 1:
        return scores[0]
    stacked = torch.stack(scores)
    top = stacked.amax(dim=0).clamp(min=-1e30)
    return (stacked - top).exp().sum(dim=0).log() + top - math.log(len(scores))
