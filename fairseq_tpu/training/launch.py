"""Where fairseq's commands enter the plugin."""

import contextlib
import ctypes
import functools
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fairseq.trainer import Trainer
from omegaconf import DictConfig
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import fairseq_tpu
from fairseq_tpu.config import job
from fairseq_tpu.errors import Reasons, Refusal, UnsupportedError, without_traceback
from fairseq_tpu.patches import replaced
from fairseq_tpu.saving.lock import lock_save_dir
from fairseq_tpu.training import evaluation
from fairseq_tpu.training.base_trainer import BaseTrainer
from fairseq_tpu.training.process import Process
from fairseq_tpu.training.reference_trainer import ReferenceTrainer
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.xla import runtime
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.hosts import Hosts

_MOST_VIRTUAL_DEVICES = 8

Main = Callable[..., Any]


def start_xla(cfg: DictConfig) -> tuple[Devices, job.XlaSettings, Hosts]:
    """From here on the config describes the host's side."""
    settings, options = job.take_xla_settings(cfg), job.options_of(cfg)
    virtual = cfg.distributed_training.distributed_world_size
    parts = (options.tpu_model_parallel_group_len, options.num_hosts or 1)
    most = math.lcm(_MOST_VIRTUAL_DEVICES, *parts)
    virtual = most if virtual > most and virtual % most == 0 else virtual
    devices, hosts = runtime.start(options, virtual)
    job.settle_replicas(cfg, devices.count)
    job.set_everywhere(cfg, distributed_world_size=devices.count, distributed_rank=hosts.index)
    return devices, settings, hosts


def _command(main: Main) -> str:
    return Path(main.__code__.co_filename).stem


def _new_trainer(process: Process | None) -> Any:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        current = process or Process()
        if cls is Trainer:
            cls = ReferenceTrainer if current.devices is None else XlaTrainer
        trainer: Any = object.__new__(cls)
        if isinstance(trainer, BaseTrainer):
            trainer.process = current
        return trainer

    return staticmethod(new)


def choosing_trainer(new: Callable[..., Any]) -> Any:
    """For a script that calls fairseq's `main` itself, and so passes `_run` by."""
    return _new_trainer(None)


def _run(process: Process, main: Main, cfg: DictConfig, **kwargs: Any) -> None:
    process.loop, saving = sys.modules.get(main.__module__), cfg.checkpoint
    writes = _command(main) == "train" and not saving.no_save
    if writes and cfg.distributed_training.distributed_rank == 0:
        process.lock = lock_save_dir(saving.save_dir, saving.checkpoint_suffix or "")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(process.lock.release)
        cleanup.callback(lambda: process.trainer and process.trainer.finish())
        cleanup.enter_context(replaced(Trainer, "__new__", _new_trainer(process)))
        try:
            main(cfg, **kwargs)
        except Exception as error:
            if process.trainer is not None:
                process.trainer.stopper.rescue(error)
            raise


def _run_on_xla(cfg: DictConfig, main: Main, **kwargs: Any) -> None:
    command = _command(main)
    if command not in ("train", "validate", "eval_lm"):
        raise UnsupportedError(f"--tpu does not support fairseq's {command}; drop the flag")
    devices, settings, hosts = start_xla(cfg)
    with hosts.working():
        if command != "train":
            Reasons(settings.refused).raise_any()
        if command == "validate":
            evaluation.validate(cfg, devices, settings, hosts, **kwargs)
        elif command == "eval_lm":
            evaluation.evaluate_language_model(cfg, devices, settings, main)
        else:
            _run(Process(devices, settings, hosts), main, cfg, **kwargs)


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        with without_traceback():
            yield
    except ProcessExitedException as error:  # That rank has said why, unless it was killed.
        sys.exit(error.exit_code if error.exit_code > 0 else f"error: {error}")


def _run_rank(main: Main, refused: ctypes.c_bool, cfg: DictConfig, **kwargs: Any) -> None:
    """Without `--tpu`. With several GPUs, fairseq calls this in each process that it spawns."""
    fairseq_tpu.activate()
    try:
        with _without_traceback():
            _run(Process(), main, cfg, **kwargs)
    except Refusal:
        refused.value = True
        raise


def _run_ranks(call_main: Main, cfg: DictConfig, main: Main, **kwargs: Any) -> None:
    refused = multiprocessing.RawValue(ctypes.c_bool)
    try:
        call_main(cfg, functools.partial(_run_rank, main, refused), **kwargs)
    except ProcessRaisedException:
        # torch reports the first rank to exit, which may only have lost the one that said why.
        if refused.value:
            sys.exit(1)
        raise


def in_one_process(call_main: Main) -> Main:
    @functools.wraps(call_main)
    def launch(cfg: DictConfig, main: Main, **kwargs: Any) -> None:
        with _without_traceback():
            job.settle_options(cfg)
            if cfg.common.tpu:
                _run_on_xla(cfg, main, **kwargs)
            else:
                _run_ranks(call_main, cfg, main, **kwargs)

    return launch
