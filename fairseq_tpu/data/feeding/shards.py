"""Data in several folders, `dir1:dir2:...`, of which each epoch reads one."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.dataclass import configs
from fairseq.tasks import TASK_REGISTRY

from fairseq_tpu.config.job import fields_of, lookup
from fairseq_tpu.data.batching.shapes import LengthHistogram
from fairseq_tpu.data.feeding.remembered import remembered
from fairseq_tpu.saving.contents import settings_of
from fairseq_tpu.user_code.foreign import is_foreign

_PLAIN = (
    "translation",
    "translation_from_pretrained_bart",
    "denoising",
    "multilingual_denoising",
    "masked_lm",
    "language_modeling",
)
_NOT_ABOUT_DATA = fields_of(
    configs.CommonConfig,
    configs.CheckpointConfig,
    configs.DistributedTrainingConfig,
    configs.OptimizationConfig,
) - {"seed"}
"""An older task's config is the whole command line."""


def loads_plainly(task: Any) -> bool:
    """Whether loading depends on the files and flags alone, and changes only `task.datasets`."""
    kind = type(task)
    return not is_foreign(kind) and any(TASK_REGISTRY.get(name) is kind for name in _PLAIN)


def folders_of(cfg: Any, task: Any, split: str) -> list[str]:
    """None unless there are several."""
    folders = (lookup(cfg, "task.data") or "").split(os.pathsep)
    return folders if len(folders) > 1 and task.has_sharded_data(split) else []


def load_aside(task: Any, split: str, epoch: int) -> Any:
    """An epoch's data set, while the task keeps its own."""
    other = copy.copy(task)
    other.datasets = dict(task.datasets)
    other.load_dataset(split, epoch=epoch, combine=True)
    return other.dataset(split)


def remembered_histogram(
    cfg: Any,
    split: str,
    folders: list[str],
    shard: int,
    limits: Any,
    take: Callable[[], LengthHistogram],
) -> LengthHistogram:
    """`shard` counts from 1. `limits` is whatever else `take` depends on."""
    folder, flags = Path(folders[shard - 1]), settings_of(cfg.task)
    files = [
        *folder.glob(f"{split}*"),
        *folder.glob(f"*/{split}*"),
        *Path(folders[0]).glob("dict*"),
    ]
    flags = {name: x for name, x in flags.items() if name not in {*_NOT_ABOUT_DATA, "data"}}
    found = remembered(
        filter(Path.is_file, files), [split, flags, limits], lambda: take().as_plain_data()
    )
    return LengthHistogram.from_plain_data(found)
