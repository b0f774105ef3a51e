"""`hubert_pretraining`, with every problem of its manifests and labels named by file and line."""

import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, HubertDataset
from fairseq.tasks.hubert_pretraining import HubertPretrainingTask

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.saving.contents import ENCODER, plain_config

logger = logging.getLogger(__name__)

_SECONDS_OF_SLACK = 0.1


def _read_labels(clips: Clips, path: Path, dictionary: Dictionary) -> list[np.ndarray]:
    kind, unknown = np.min_scalar_type(len(dictionary)), dictionary.unk()
    codes = dictionary.indices

    def encode(line: str) -> np.ndarray:
        return np.array([codes.get(word, unknown) for word in line.split()], kind)

    labels = clips.labels(path, encode)
    if strange := [index for index, label in enumerate(labels) if (label == unknown).any()]:
        logger.warning(
            "%s: %d lines have a label that dict%s.txt lacks, and that trains as <unk>, such as "
            "line %d",
            *(path, len(strange), path.suffix, clips.places[strange[0]] + 1),
        )
    return labels


def _check_rate(clips: Clips, path: Path, labels: list[np.ndarray], rate: float) -> None:
    counts, seconds = np.array([len(label) for label in labels]), clips.measured / clips.sample_rate

    def mismatch(index: int) -> str:
        return (
            f"{path}, line {clips.places[index] + 1}: there are {counts[index]} labels, and at "
            f"--label-rate {rate:g} the clip needs {seconds[index] * rate:.0f}: "
            f"{clips.describe(index)}. Correct the line or the rate."
        )

    off = np.abs(counts / rate - seconds) > _SECONDS_OF_SLACK
    if (unlabelled := off & (counts == 0)).any():
        raise UsageError(mismatch(int(unlabelled.argmax())))
    if off.any():
        first = mismatch(int(off.argmax()))
        logger.warning("%d labels do not fit their clips. %s", off.sum(), first)


class LabelledClips(HubertDataset):
    """It reads its files in our way, and is collated in fairseq's."""

    def __init__(self, cfg: Any, clips: Clips, labels: dict[Path, Dictionary]) -> None:
        self.clips, self.sizes, self.describe = clips, clips.sizes, clips.describe
        self.measured = clips.measured
        self.label_paths, self.num_labels = list(labels), len(labels)
        self.label_list = [_read_labels(clips, *pair) for pair in labels.items()]
        self.label_rates = [cfg.label_rate] * len(labels)
        self.pad_list = [dictionary.pad() for dictionary in labels.values()]
        self.max_sample_size = sys.maxsize if cfg.max_sample_size is None else cfg.max_sample_size
        self.sample_rate, self.shuffle = cfg.sample_rate, True
        self.pad_audio, self.random_crop = cfg.pad_audio, cfg.random_crop
        self.single_target = cfg.single_target
        if cfg.label_rate > 0:
            for path, units in zip(labels, self.label_list, strict=True):
                _check_rate(clips, path, units, cfg.label_rate)

    def get_audio(self, index: int) -> torch.Tensor:
        return self.clips[index]["source"]

    def get_label(self, index: int, label_idx: int) -> torch.Tensor:
        return torch.from_numpy(self.label_list[label_idx][index].astype(np.int32))


class TpuHubertPretrainingTask(HubertPretrainingTask):
    def further_state(self, model: Any) -> dict[str, Any]:
        """fairseq leaves out a fine-tuned model's encoder, and fails if the config has it."""
        encoder = getattr(getattr(model, "cfg", None), "w2v_args", None)
        return {ENCODER: {"version": 1, "options": plain_config(encoder)}} if encoder else {}

    def adapt_checkpoint(self, state: dict[str, Any], path: str) -> None:
        units = state["model"].get("label_embs_concat")
        if self.cfg.fine_tuning or units is None:
            return
        if len(units) != (count := sum(map(len, self.dictionaries))):
            logger.warning(
                "%s has embeddings of %d units, and this job has %d, so those start at random",
                *(path, len(units), count),
            )
            state["model"]["label_embs_concat"] = torch.rand(count, units.size(1))

    def load_dictionaries(self) -> Any:
        for label in self.cfg.labels:
            if not (path := Path(self.get_label_dir(), f"dict.{label}.txt")).is_file():
                raise UsageError(f"there is no dictionary {path}; see --labels and --label-dir")
        return super().load_dictionaries()

    def load_dataset(self, split: str, **kwargs: Any) -> None:
        cfg = self.cfg
        dictionaries = [self.target_dictionary] if cfg.fine_tuning else self.dictionaries
        paths = [Path(self.get_label_dir(), f"{split}.{label}") for label in cfg.labels]
        if len(set(paths)) != len(dictionaries):
            raise UsageError(
                f"--labels is {list(cfg.labels)}; name each kind once, and one for fine-tuning"
            )
        for path in (path for path in paths if not path.is_file()):
            raise UsageError(f"there are no labels {path}; see --labels and --label-dir")
        clips = Clips(
            Path(cfg.data, f"{split}.tsv"),
            longest=cfg.max_keep_size,
            sample_rate=cfg.sample_rate,
            min_sample_size=cfg.min_sample_size,
            normalize=cfg.normalize,
        )
        labels = dict(zip(paths, dictionaries, strict=True))
        self.datasets[split] = LabelledClips(cfg, clips, labels)
