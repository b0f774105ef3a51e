"""Run a speech model over windows of audio: on the host, or on the devices in a few shapes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.search_shapes import on_grid
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import backbone_of, frames_of, without_head
from fairseq_tpu.families.speech.windows import Window, overlapping_windows
from fairseq_tpu.generation.resident import Resident, rewritten, upload_by_rows
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.downloads import SplitDownloads
from fairseq_tpu.xla.program import Named, Policy, Program
from fairseq_tpu.xla.tracing import enter, leave

_FEWEST_SAMPLES = 2**16
_SHORTEST_WINDOW = 64
"""In frames. A window's overlap must cover the convolutions' reach."""
_FULL_WINDOWS_AHEAD = 4
"""For each device, this much audio is read ahead, so that clips of one shape can run together."""

_Outputs = Iterator[tuple[Window, Tensor | None]]


class Readout(Protocol):
    """What is wanted of a model for each frame. Both methods give [frame, ...]."""

    def on_host(self, model: Any, source: Tensor) -> Tensor: ...

    def on_device(self, model: StaticModel, batch: dict[str, Tensor]) -> Tensor: ...


class Inference:
    """One window on each device at a time, since a group norm would hear a batch's padding."""

    def __init__(
        self, model: Any, task_cfg: Any, seconds: float, devices: Devices | None, bf16: bool
    ) -> None:
        self._model, self._devices = model, devices
        backbone = backbone_of(without_head(model))
        assert backbone, "each command refuses other models in its own words"
        self._backbone = backbone
        self._normalize = task_cfg.normalize
        self.sample_rate: int = task_cfg.sample_rate
        blocks = self._backbone.model.feature_extractor.conv_layers
        self.hop = int(np.prod([block[0].stride[0] for block in blocks]))
        """The samples from one frame to the next."""
        self._size = round(seconds * self.sample_rate)
        if self._size < _SHORTEST_WINDOW * self.hop:
            least = _SHORTEST_WINDOW * self.hop / self.sample_rate
            raise UsageError(
                f"--window is {seconds:g} seconds; this model needs at least {least:g}"
            )
        if devices:
            static = rewritten(model, bf16, self._backbone.aligned(self._size))
            self._resident = Resident.upload(static, devices)
            self._download = SplitDownloads(devices)

    def windows(self, recording: int, blocks: Iterable[np.ndarray]) -> Iterator[Window]:
        return overlapping_windows(recording, blocks, self._size, self.hop, self.sample_rate)

    def __call__(
        self, readout: Readout, windows: Iterable[Window]
    ) -> Iterator[tuple[int, Iterator[Tensor]]]:
        """Each recording's number, and its frames, a window at a time.

        A window that is too short for one frame gives nothing.
        """
        run = self._on_devices if self._devices else self._on_host
        outputs = run(readout, windows)
        for recording, parts in itertools.groupby(outputs, lambda pair: pair[0].recording):
            yield recording, (x[window.frames] for window, x in parts if x is not None)

    def _frames(self, window: Window) -> int:
        return self._backbone.kept_frames(len(window.samples))

    def _source(self, window: Window) -> Tensor:
        samples = torch.from_numpy(window.samples)[None]
        return F.layer_norm(samples, samples.shape) if self._normalize else samples

    def _on_host(self, readout: Readout, windows: Iterable[Window]) -> _Outputs:
        for window in windows:
            with torch.no_grad():
                heard = self._frames(window) > 0
                output = readout.on_host(self._model, self._source(window)) if heard else None
            yield window, output

    def _room(self, window: Window) -> int:
        """All windows of long recordings share one shape. Clips have powers of two below it."""
        room = on_grid(max(len(window.samples), _FEWEST_SAMPLES))
        return room if window.is_whole and room <= 0.75 * self._size else self._size

    def _padded(self, window: Window, room: int) -> dict[str, Any]:
        backbone, samples = self._backbone, len(window.samples)
        room, frames = backbone.aligned(room), backbone.frames(np.array([samples]), samples)
        return {
            "source": pad_to(self._source(window).numpy(), (1, room), 0),
            "padding_counts": frames_of(backbone.model, room) - frames.real,
            "nsentences": 1,
            **backbone.extents(samples, frames),
        }

    def _together(self, program: Program, devices: Devices, windows: Sequence[Window]) -> _Outputs:
        outputs: list[Tensor | None] = [None] * len(windows)
        waiting = [n for n, window in enumerate(windows) if self._frames(window) > 0]
        waiting.sort(key=lambda n: -self._room(windows[n]))
        for start in range(0, len(waiting), devices.count):
            chosen = waiting[start : start + devices.count]
            rows = [self._padded(windows[n], self._room(windows[chosen[0]])) for n in chosen]
            rows += rows[:1] * (devices.count - len(rows))
            inputs = upload_by_rows(devices, {k: np.stack([x[k] for x in rows]) for k in rows[0]})
            found = program({"state": self._resident.weights.state(), "inputs": inputs})
            for n, row in zip(chosen, self._download(found["frames"]), strict=False):
                outputs[n] = row[: self._frames(windows[n])]
        return zip(windows, outputs, strict=True)

    def _on_devices(self, readout: Readout, windows: Iterable[Window]) -> _Outputs:
        def trace(state: ModelState, inputs: dict[str, Tensor]) -> Named:
            batch = {name: rows[0] for name, rows in enter(inputs, 0).items()}
            with self._resident.on_one_device(state, batch):
                frames = readout.on_device(self._resident.static, batch)
            return {"frames": leave(frames[None])}

        devices = self._devices
        assert devices
        program = Policy().program("speech inference", trace, devices)
        program.rechecks = False
        ahead: list[Window] = []
        held = 0
        for window in windows:
            ahead.append(window)
            held += self._room(window)
            if held >= _FULL_WINDOWS_AHEAD * devices.count * self._size:
                yield from self._together(program, devices, ahead)
                ahead, held = [], 0
        yield from self._together(program, devices, ahead)
