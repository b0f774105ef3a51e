"""Checkpoints that an earlier fairseq has written, or its git main, as 0.12.2 needs them."""

import dataclasses
import functools
import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq import tasks
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY
from fairseq.dataclass.utils import omegaconf_no_object_check
from omegaconf import DictConfig, OmegaConf, open_dict

logger = logging.getLogger(__name__)

_ARCHITECTURES = {"denoising_large": "mbart_large"}
"""The released mBART-50 has a name that was never public."""
_WITH_LETTERS = ("wav2vec_ctc", "wav2vec_seq2seq")


def _rename(model: Any, task: Any) -> None:
    """Each is a namespace or a group of a config, and has its name under one of two keys."""
    for key in ("arch", "_name"):
        if (name := getattr(model, key, None)) in _ARCHITECTURES:
            setattr(model, key, _ARCHITECTURES[name])
        # Until 2021, this task did fine-tuning too.
        for its_key in ("task", "_name") if name in _WITH_LETTERS else ():
            if getattr(task, its_key, None) == "audio_pretraining":
                setattr(task, its_key, "audio_finetuning")


def _drop_unknown_keys(group: DictConfig, schema: Any) -> None:
    """They steer loading, logging or decoding that 0.12.2 lacks, and never the weights."""
    known = {field.name for field in dataclasses.fields(schema)}
    with open_dict(group):
        for key in list(group):
            if key not in known:
                logger.debug("%s has no %s, which the checkpoint sets", type(schema).__name__, key)
                del group[key]
            elif dataclasses.is_dataclass(part := getattr(schema, key)) and group[key]:
                _drop_unknown_keys(group[key], part)


def _upgrade(cfg: Any) -> None:
    if not isinstance(cfg, DictConfig):
        return
    model, task, criterion = (cfg.get(key, None) for key in ("model", "task", "criterion"))
    _rename(model, task)
    _upgrade(getattr(model, "w2v_args", None))  # The config of the pretraining.
    for group, schemas in (
        (task, tasks.TASK_DATACLASS_REGISTRY),
        (criterion, CRITERION_DATACLASS_REGISTRY),
    ):
        schema = schemas.get(getattr(group, "_name", None))
        if isinstance(group, DictConfig) and schema and schema.__module__.startswith("fairseq."):
            _drop_unknown_keys(group, schema())
    name = getattr(task, "_name", None)
    has_no_schema = name in tasks.TASK_REGISTRY and name not in tasks.TASK_DATACLASS_REGISTRY
    if isinstance(task, DictConfig) and has_no_schema:  # Main has given it one.
        with omegaconf_no_object_check():
            cfg.task = Namespace(**OmegaConf.to_container(task, resolve=True) | {"task": name})


def of_any_version(upgrade_state: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(upgrade_state)
    def mended(state: dict[str, Any]) -> Any:
        _rename(state.get("args"), state.get("args"))
        state = upgrade_state(state)
        _upgrade(state.get("cfg"))
        return state

    return mended
