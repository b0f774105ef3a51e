"""Where fairseq's commands enter the plugin."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.trainer import Trainer
from omegaconf import DictConfig

from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.training import evaluation, job, planned_trainer
from fairseq_tpu.training.reference_trainer import ReferenceTrainer
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.xla.devices import Devices, keep_compiled_graphs, open_devices, use_full_precision


def start_xla(cfg: DictConfig) -> tuple[Devices, job.XlaSettings]:
    """From here on the config describes the host's side, and each Trainer is an XlaTrainer."""
    settings = job.take_xla_settings(cfg)
    devices = open_devices(cfg.distributed_training.distributed_world_size)
    job.set_everywhere(cfg, distributed_world_size=devices.count, distributed_rank=devices.host)
    options = job.options_of(cfg)
    job.count_replicas(options, devices.count)
    if options.parity:
        use_full_precision()
    keep_compiled_graphs(devices, options.compile_cache, "highest" if options.parity else "default")
    XlaTrainer.launched = (devices, settings)
    return devices, settings


def in_one_process(call_main: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_main)
    def launch(cfg: DictConfig, main: Callable[..., Any], **kwargs: Any) -> None:
        try:
            job.settle_options(cfg)
            if not cfg.common.tpu:
                return call_main(cfg, main, **kwargs)
            command = Path(main.__code__.co_filename).stem
            if command not in ("train", "validate", "eval_lm"):
                raise UnsupportedError(f"--tpu does not support fairseq's {command}; drop the flag")
            devices, settings = start_xla(cfg)
            if command == "validate":
                evaluation.validate(cfg, devices, settings, **kwargs)
            elif command == "eval_lm":
                evaluation.evaluate_language_model(cfg, devices, settings, main)
            else:
                main(cfg, **kwargs)
        except (UsageError, FileNotFoundError) as error:
            sys.exit(f"error: {error}")
        finally:
            XlaTrainer.launched = None
            planned_trainer.finish_current()

    return launch


def choosing_trainer(new: Callable[..., Any]) -> Any:
    def choose(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is Trainer:
            cls = ReferenceTrainer if XlaTrainer.launched is None else XlaTrainer
        return new(cls)

    return staticmethod(choose)


def after_flush(get_smoothed_values: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(get_smoothed_values)
    def flushed(name: str) -> Any:
        if planned_trainer.current is not None:
            planned_trainer.current.before_reading_meters(name)
        return get_smoothed_values(name)

    return flushed
