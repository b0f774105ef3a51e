"""Our flags in fairseq's parser, and their way from there into the config."""

import argparse
import functools
import json
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from fairseq.dataclass.configs import DistributedTrainingConfig
from omegaconf import DictConfig

from fairseq_tpu.compat import replace_unk
from fairseq_tpu.compat.spellings import hints, on_devices, respell, stock_name, task_for
from fairseq_tpu.config.options import FIELDS, GROUP, POD, WORLD_SIZE_UNSET, PluginConfig, flag_name
from fairseq_tpu.errors import Refusal
from fairseq_tpu.generation import commands

logger = logging.getLogger(__name__)

_FP16 = {"--fp16": "fp16", "--memory-efficient-fp16": "memory_efficient_fp16"}

_HALVES = (*_FP16.values(), "amp", "bf16", "memory_efficient_bf16")
_FOR_GENERATION = (
    *("generate_on_host", "metrics_debug", "no_replay", "parity", "compile_cache"),
    *POD,
)
PREFIX = f"{GROUP}_"
"""Before our flags' names in a namespace, where a task's own `num_batch_buckets` must stay 0."""


def _add_flags(parser: argparse.ArgumentParser) -> None:
    """After all others. A flag that a user's code has too is theirs."""
    group, taken = parser.add_argument_group(GROUP), parser._option_string_actions
    stocks = taken.pop("--num-batch-buckets", None)  # That of fairseq's translation task.
    if stocks is not None:
        stocks.option_strings, stocks.help = ["--unused-num-batch-buckets"], argparse.SUPPRESS
    for field in FIELDS:
        names = [x for x in (flag_name(field.name), *field.metadata["aliases"]) if x not in taken]
        parser.set_defaults(**{PREFIX + field.name: field.default})
        if names:
            group.add_argument(*names, dest=PREFIX + field.name, **field.metadata["argparse"])
    parser.set_defaults(num_batch_buckets=0)
    if parser.get_default("distributed_world_size") is not None:
        parser.set_defaults(distributed_world_size=WORLD_SIZE_UNSET)


def _add_hints(parser: argparse.ArgumentParser) -> None:
    def error(message: str) -> None:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        found = hints(unknown, parser._option_string_actions)
        type(parser).error(parser, ". ".join([message, *found]))

    vars(parser)["error"] = error


def _profile_dir(save_dir: str) -> str:
    return "profile" if "://" in save_dir else os.path.join(save_dir, "profile")


def _settle(args: argparse.Namespace, generating: bool) -> None:
    on_xla = getattr(args, "tpu", False)
    if not on_xla and getattr(args, "distributed_world_size", None) == WORLD_SIZE_UNSET:
        args.distributed_world_size = DistributedTrainingConfig.distributed_world_size
    if on_xla and getattr(args, "profile", False):
        # fairseq would start CUDA's profiler before we see the job again.
        args.profile = False
        folder = getattr(args, PREFIX + "profile_dir", None)
        setattr(
            args, PREFIX + "profile_dir", folder or _profile_dir(getattr(args, "save_dir", "."))
        )
    if generating:
        replace_unk.settle(args)
    if on_xla and generating:
        _note_generation(args)


def _note_generation(args: argparse.Namespace) -> None:
    """Leaves the arguments of a job on the host, in fp32."""
    options = PluginConfig(**{field.name: getattr(args, PREFIX + field.name) for field in FIELDS})
    if args.distributed_rank:
        raise Refusal(
            "with --tpu, one process decodes all the data on all devices; drop --distributed-rank"
        )
    halves = [name for name in _HALVES if getattr(args, name, False)]
    for name in (name for name in halves if "bf16" not in name):
        logger.warning("%s becomes --bf16, since a TPU has no fp16", flag_name(name))
    for field in (field for field in FIELDS if field.name not in _FOR_GENERATION):
        if getattr(options, field.name) != field.default:
            logger.warning("%s has no effect on generation", flag_name(field.name))
    job = commands.Job(args, options, bool(halves), args.distributed_world_size)
    vars(args).update(dict.fromkeys(["tpu", *halves], False), distributed_world_size=1)
    vars(args).update({PREFIX + field.name: field.default for field in FIELDS})
    if options.generate_on_host:
        logger.warning("generation runs on the host, in fp32, because of --generate-on-host")
    else:
        args.cpu = True
        commands.request(job)


def with_plugin_flags(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def parse_with_flags(
        parser: argparse.ArgumentParser,
        input_args: list[str] | None = None,
        parse_known: bool = False,
        suppress_defaults: bool = False,
        modify_parser: Callable[[argparse.ArgumentParser], None] | None = None,
    ) -> Any:
        def modify(parser: argparse.ArgumentParser) -> None:
            # fairseq shows us the parser twice, and answers --help after the first time.
            shown.append(parser)
            if len(shown) == (1 if {"-h", "--help"} & {*words} else 2):
                _add_flags(parser)
            _add_hints(parser)
            if modify_parser is not None:
                modify_parser(parser)

        shown: list[argparse.ArgumentParser] = []
        generating = parser.get_default("beam") is not None  # Asked before a task adds its flags.
        words = respell(sys.argv[1:] if input_args is None else input_args)
        # fairseq's parser refuses these beside --tpu; `job.py` translates them.
        halves = [word for word in words if word in _FP16 and "--tpu" in words]
        words = [word for word in words if word not in halves]
        parsed = parse(parser, words, parse_known, suppress_defaults, modify)
        args: Any = parsed[0] if isinstance(parsed, tuple) else parsed
        vars(args).update({_FP16[word]: True for word in halves})
        _settle(args, generating)
        return parsed

    return parse_with_flags


def _override_value(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return json.dumps(value)


def with_plugin_overrides(overrides_for: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(overrides_for)
    def with_ours(args: argparse.Namespace) -> tuple[list[str], list[str]]:
        overrides, deletes = overrides_for(args)
        for field in FIELDS:
            if hasattr(args, PREFIX + field.name):
                value = _override_value(getattr(args, PREFIX + field.name))
                overrides.append(f"+{GROUP}.{field.name}={value}")
        return overrides, deletes

    return with_ours


def adapt_hydra_config(cfg: DictConfig) -> None:
    for group in ("task", "criterion"):
        if isinstance(cfg.get(group), DictConfig) and "_name" in cfg[group]:
            cfg[group]._name = stock_name(cfg[group]._name)
    if all(isinstance(cfg.get(x), DictConfig) and "_name" in cfg[x] for x in ("task", "criterion")):
        cfg.task._name = task_for(cfg.task._name, cfg.criterion._name)
    if cfg.common.tpu and isinstance(cfg.get("optimizer"), DictConfig) and "_name" in cfg.optimizer:
        cfg.optimizer._name = on_devices(cfg.optimizer._name)
    if cfg.common.tpu and cfg.common.profile:
        cfg.common.profile = False
        cfg[GROUP].profile_dir = cfg[GROUP].profile_dir or _profile_dir(cfg.checkpoint.save_dir)
