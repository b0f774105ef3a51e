"""Let `--user-dir fairseq_tpu` find the installed package, and Hydra accept its keys."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.dataclass.configs import DistributedTrainingConfig, FairseqConfig
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf, open_dict

import fairseq_tpu
from fairseq_tpu.errors import UsageError
from fairseq_tpu.options import GROUP, WORLD_SIZE_UNSET, PluginConfig

logger = logging.getLogger(__name__)


def finding_plugin(import_user_module: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(import_user_module)
    def mended(args: Any) -> None:
        user_dir = getattr(args, "user_dir", None)
        if user_dir is None or Path(os.path.abspath(user_dir)).name != fairseq_tpu.__name__:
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


def _drop_plugin_keys(cfg: DictConfig) -> None:
    if OmegaConf.to_container(cfg[GROUP]) != dataclasses.asdict(PluginConfig()):
        raise UsageError(f"the {GROUP}.* keys need the plugin: add common.user_dir=fairseq_tpu")
    with open_dict(cfg):
        cfg._metadata.object_type = None  # A typed config does not let a field go.
        del cfg[GROUP]


def loading_plugin_first(add_defaults: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(add_defaults)
    def mended(cfg: DictConfig) -> None:
        if OmegaConf.get_type(cfg) is _Schema:
            utils.import_user_module(cfg.common)
            distributed = cfg.distributed_training
            on_xla = fairseq_tpu.is_active() and cfg.common.tpu
            if distributed.distributed_world_size == WORLD_SIZE_UNSET and not on_xla:
                distributed.distributed_world_size = (
                    DistributedTrainingConfig.distributed_world_size
                )
            if fairseq_tpu.is_active():
                from fairseq_tpu.command_line import adapt_hydra_config

                adapt_hydra_config(cfg)
            else:
                _drop_plugin_keys(cfg)
        add_defaults(cfg)

    return mended
