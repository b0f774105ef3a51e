"""Where fairseq's commands enter the plugin."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.trainer import Trainer
from omegaconf import DictConfig

from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.options import PluginConfig
from fairseq_tpu.training import evaluation, job, planned_trainer
from fairseq_tpu.training.hosts import Hosts, Pod
from fairseq_tpu.training.reference_trainer import ReferenceTrainer
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.xla.devices import Devices, keep_compiled_graphs, open_devices, use_full_precision

_PORT = 12390


def meet_hosts(devices: Devices, options: PluginConfig) -> Hosts:
    if devices.hosts == 1:
        return Hosts()
    coordinator = options.coordinator or f"{devices.first_host_address()}:{_PORT}"
    return Pod(devices.host, devices.hosts, coordinator, options.host_timeout)


def start_xla(cfg: DictConfig) -> tuple[Devices, job.XlaSettings, Hosts]:
    """From here on the config describes the host's side, and each Trainer is an XlaTrainer."""
    settings, options = job.take_xla_settings(cfg), job.options_of(cfg)
    devices = open_devices(cfg.distributed_training.distributed_world_size)
    job.count_replicas(options, devices.count)
    if options.parity:
        use_full_precision()
    keep_compiled_graphs(devices, options.compile_cache, "highest" if options.parity else "default")
    hosts = meet_hosts(devices, options)
    job.set_everywhere(cfg, distributed_world_size=devices.count, distributed_rank=hosts.index)
    XlaTrainer.launched = (devices, settings, hosts)
    return XlaTrainer.launched


def _run_on_xla(cfg: DictConfig, main: Callable[..., Any], **kwargs: Any) -> None:
    command = Path(main.__code__.co_filename).stem
    if command not in ("train", "validate", "eval_lm"):
        raise UnsupportedError(f"--tpu does not support fairseq's {command}; drop the flag")
    devices, settings, hosts = start_xla(cfg)
    failure = None
    try:
        if command == "validate":
            evaluation.validate(cfg, devices, settings, hosts, **kwargs)
        elif command == "eval_lm":
            evaluation.evaluate_language_model(cfg, devices, settings, main)
        else:
            main(cfg, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        failure = str(error).rstrip(".") or type(error).__name__
        raise
    finally:
        XlaTrainer.launched = None
        hosts.leave(failure)


def in_one_process(call_main: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_main)
    def launch(cfg: DictConfig, main: Callable[..., Any], **kwargs: Any) -> None:
        try:
            try:
                job.settle_options(cfg)
                (_run_on_xla if cfg.common.tpu else call_main)(cfg, main, **kwargs)
            finally:
                planned_trainer.finish_current()
        except (UsageError, FileNotFoundError) as error:
            sys.exit(f"error: {error}")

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
