"""Greedy CTC decoding of audio files. fairseq's own decoder needs flashlight even for that."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from fairseq.data.data_utils import post_process
from torch import Tensor

from fairseq_tpu.batching.padding import pad_to
from fairseq_tpu.batching.search_shapes import on_grid
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import backbone_of, frames_of, without_head
from fairseq_tpu.families.speech.ctc import collapse, letter_scores
from fairseq_tpu.generation.resident import Resident, rewritten, upload_by_rows
from fairseq_tpu.hub.loading import Loaded, name_of, post_process_of
from fairseq_tpu.step.device_state import ModelState
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.downloads import SplitDownloads
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.tracing import enter, leave

_FEWEST_SAMPLES = 2**16
_TURNS_AHEAD = 32
"""Clips are read this far ahead, so that those of one shape can share a turn."""


def _check(path: Path, sample_rate: int) -> int:
    """Returns its number of samples."""
    try:
        audio = soundfile.info(path)
    except soundfile.LibsndfileError as error:
        raise UsageError(f"{path} cannot be read: {error.error_string}") from None
    if audio.samplerate != sample_rate:
        raise UsageError(
            f"{path} is sampled at {audio.samplerate} Hz; resample it to {sample_rate}"
        )
    return audio.frames


def _read(path: Path, normalize: bool) -> Tensor:
    try:
        samples = torch.from_numpy(soundfile.read(path, dtype="float32", always_2d=True)[0])
    except soundfile.LibsndfileError as error:
        raise UsageError(f"{path} cannot be read: {error.error_string}") from None
    clip = samples.mean(dim=1)
    return F.layer_norm(clip, clip.shape) if normalize and len(clip) else clip


def _on_host(model: Any, clips: Iterable[Tensor]) -> Iterator[Tensor]:
    for clip in clips:
        if frames_of(without_head(model), len(clip)) <= 0:
            yield torch.zeros(0)
            continue
        with torch.no_grad():
            output = model(source=clip[None], padding_mask=None)
        yield model.get_normalized_probs(output, log_probs=True)[:, 0].argmax(dim=-1)


class _OnDevices:
    """One clip on each device, since a group norm would hear the padding of a batch."""

    def __init__(self, model: Any, devices: Devices, bf16: bool, longest: int) -> None:
        self._backbone: Any = backbone_of(without_head(model))
        self._devices = devices
        self._model = Resident.upload(rewritten(model, bf16, self._room(longest)), devices)
        self._program = Policy().program("transcription", self._trace, devices)
        self._program.rechecks, self._download = False, SplitDownloads(devices)

    def _room(self, samples: int) -> int:
        return self._backbone.aligned(on_grid(max(samples, _FEWEST_SAMPLES)))

    def _trace(self, state: ModelState, inputs: dict[str, Tensor]) -> Named:
        batch = {name: rows[0] for name, rows in enter(inputs, 0).items()}
        with self._model.on_one_device(state, batch):
            best = letter_scores(self._model.static, batch).argmax(dim=-1).int()
        return {"best": leave(best)}

    def _padded(self, clip: Tensor, room: int) -> dict[str, Any]:
        frames = self._backbone.frames(np.array([len(clip)]), len(clip))
        return {
            "source": pad_to(clip.numpy()[None], (1, room), 0),
            "padding_counts": frames_of(self._backbone.model, room) - frames.real,
            "nsentences": 1,
            **self._backbone.extents(len(clip), frames),
        }

    def _together(self, clips: Sequence[Tensor]) -> list[Tensor]:
        devices, found = self._devices, [torch.zeros(0)] * len(clips)
        kept = [self._backbone.kept_frames(len(clip)) for clip in clips]
        waiting = sorted((n for n in range(len(clips)) if kept[n] > 0), key=lambda n: -kept[n])
        for start in range(0, len(waiting), devices.count):
            turn = waiting[start : start + devices.count]
            room = self._room(max(len(clips[n]) for n in turn))
            own = [self._padded(clips[n], room) for n in turn]
            own += own[:1] * (devices.count - len(own))
            inputs = upload_by_rows(devices, {k: np.stack([x[k] for x in own]) for k in own[0]})
            best = self._program({"state": self._model.weights.state(), "inputs": inputs})["best"]
            for number, row in zip(turn, self._download(best), strict=False):
                found[number] = row[: kept[number]]
        return found

    def __call__(self, clips: Iterator[Tensor]) -> Iterator[Tensor]:
        while window := list(itertools.islice(clips, _TURNS_AHEAD * self._devices.count)):
            yield from self._together(window)


def transcribe(
    loaded: Loaded, paths: Sequence[Path], devices: Devices | None, bf16: bool
) -> Iterator[str]:
    model, task, cfg = loaded.model, loaded.task, loaded.cfg
    if backbone_of(without_head(model)) is None or without_head(model) is model:
        raise UsageError(
            f"--arch {name_of(cfg.model)} has no head for CTC; fine-tune it as wav2vec_ctc or "
            "hubert_ctc first"
        )
    longest = max(_check(path, task.cfg.sample_rate) for path in paths)
    clips, letters = (_read(path, task.cfg.normalize) for path in paths), task.target_dictionary
    decode = _OnDevices(model, devices, bf16, longest) if devices else None
    for best in decode(clips) if decode else _on_host(model, clips):
        spelt = letters.string(collapse(best, letters.bos()))
        yield post_process(spelt, post_process_of(cfg))
