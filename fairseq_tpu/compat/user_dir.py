"""Switch the plugin on: by `--user-dir fairseq_tpu`, beside another user dir, or by `--tpu`."""

import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.dataclass.configs import DistributedTrainingConfig, FairseqConfig
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf, open_dict

import fairseq_tpu
from fairseq_tpu.config.options import GROUP, WORLD_SIZE_UNSET, PluginConfig
from fairseq_tpu.errors import UsageError

logger = logging.getLogger(__name__)


STAY_OFF = "FAIRSEQ_TPU_STAY_OFF"
"""Set this to 1 to have stock fairseq's own `--tpu`."""


def _is_plugin(user_dir: str) -> bool:
    return Path(os.path.abspath(user_dir)).name == fairseq_tpu.__name__


def _switch_on_for(flag: str) -> None:
    if not fairseq_tpu.is_active() and os.environ.get(STAY_OFF, "0") in ("", "0"):
        fairseq_tpu.activate()
        logger.warning("%s switches fairseq_tpu on; %s=1 keeps it off", flag, STAY_OFF)


def _without_plugin_dir(words: Sequence[str]) -> list[str]:
    """fairseq keeps only the last --user-dir, and that has to be the user's own."""
    split = [x for w in words for x in (w.split("=", 1) if w.startswith("--user-dir=") else [w])]
    dirs = [place for place in range(1, len(split)) if split[place - 1] == "--user-dir"]
    ours = [place for place in dirs if _is_plugin(split[place])]
    if ours:
        fairseq_tpu.activate()
    if len(ours) == len(dirs):
        return split
    return [word for place, word in enumerate(split) if place not in ours and place + 1 not in ours]


def switching_on(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def mended(parser: Any, input_args: list[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        words = _without_plugin_dir(sys.argv[1:] if input_args is None else input_args)
        for flag in {"--tpu", "--bf16", "--memory-efficient-bf16"}.intersection(words):
            _switch_on_for(flag)  # fairseq takes the other two to mean --tpu.
        if not fairseq_tpu.is_active():
            return parse(parser, words, *args, **kwargs)
        # No patch of its own: a script may have looked this function up before the plugin was on.
        from fairseq_tpu.compat.command_line import with_plugin_flags

        return with_plugin_flags(parse)(parser, words, *args, **kwargs)

    return mended


def finding_plugin(import_user_module: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(import_user_module)
    def mended(args: Any) -> None:
        user_dir = getattr(args, "user_dir", None)
        if user_dir is None or not _is_plugin(user_dir):
            return import_user_module(args)
        installed = Path(fairseq_tpu.__file__).resolve().parent
        named = Path(user_dir).resolve()
        if not fairseq_tpu.is_active() and named != installed and (named / "patches.py").exists():
            logger.warning("using the installed %s, not the copy in %s", installed, named)
        fairseq_tpu.activate()

    return mended


@dataclasses.dataclass
class _Schema(FairseqConfig):
    distributed_training: DistributedTrainingConfig = dataclasses.field(
        default_factory=lambda: DistributedTrainingConfig(distributed_world_size=WORLD_SIZE_UNSET)
    )
    fairseq_tpu: PluginConfig = dataclasses.field(default_factory=PluginConfig)


def with_plugin_keys(hydra_init: Callable[[str], None]) -> Callable[[str], None]:
    @functools.wraps(hydra_init)
    def mended(cfg_name: str = "config") -> None:
        hydra_init(cfg_name)
        ConfigStore.instance().store(name=cfg_name, node=_Schema)

    return mended


def _has_plugin_keys(cfg: DictConfig) -> bool:
    return OmegaConf.to_container(cfg[GROUP]) != dataclasses.asdict(PluginConfig())


def _drop_plugin_keys(cfg: DictConfig) -> None:
    if _has_plugin_keys(cfg):
        raise UsageError(f"the {GROUP}.* keys need the plugin: add common.user_dir=fairseq_tpu")
    with open_dict(cfg):
        cfg._metadata.object_type = None  # A typed config does not let a field go.
        del cfg[GROUP]


def loading_plugin_first(add_defaults: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(add_defaults)
    def mended(cfg: DictConfig) -> None:
        if OmegaConf.get_type(cfg) is _Schema:
            utils.import_user_module(cfg.common)
            if cfg.common.tpu:
                _switch_on_for("common.tpu")
            elif cfg.common.user_dir and _has_plugin_keys(cfg):  # Hydra takes one user dir.
                _switch_on_for(f"a {GROUP}.* key")
            distributed = cfg.distributed_training
            on_xla = fairseq_tpu.is_active() and cfg.common.tpu
            if distributed.distributed_world_size == WORLD_SIZE_UNSET and not on_xla:
                default = DistributedTrainingConfig.distributed_world_size
                distributed.distributed_world_size = default
            if fairseq_tpu.is_active():
                from fairseq_tpu.compat.command_line import adapt_hydra_config

                adapt_hydra_config(cfg)
            else:
                _drop_plugin_keys(cfg)
        add_defaults(cfg)

    return mended
