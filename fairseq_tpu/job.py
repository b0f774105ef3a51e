"""Split a config into what stock fairseq sees and what we do with `--tpu`.

Stock code takes its own broken paths wherever it finds `tpu` set. So it gets the config of a
one-process fp32 job on the host, and that is also the config in our checkpoints.
"""

import logging
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from fairseq_tpu import idle_flags
from fairseq_tpu.batching.shapes import parse_shapes
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.options import GROUP, PluginConfig, flag_name

logger = logging.getLogger(__name__)

_REFUSED = {
    "common.fp16": "a TPU has no fp16; replace --fp16 with --bf16 (common.bf16=true)",
    "common.memory_efficient_fp16": (
        "a TPU has no fp16; replace --memory-efficient-fp16 with --bf16"
    ),
    "common.amp": "replace --amp with --bf16",
    "common.cpu": "drop --cpu; without a TPU, --tpu runs on XLA:CPU by itself",
    "common.quantization_config_path": "drop --quantization-config-path",
    "distributed_training.cpu_offload": "drop --cpu-offload",
    "distributed_training.pipeline_model_parallel": "drop --pipeline-model-parallel",
    "distributed_training.use_sharded_state": "drop --use-sharded-state; a checkpoint is one file",
    "ema.store_ema": "drop --store-ema; fairseq's scripts/average_checkpoints.py averages weights",
    "optimization.use_bmuf": "drop --use-bmuf",
    "optimizer.fp16_adam_stats": "drop --fp16-adam-stats",
    "model.quant_noise_pq": "drop --quant-noise-pq",
    "model.quant_noise_scalar": "drop --quant-noise-scalar",
    "model.quant_noise.pq": "drop --quant-noise-pq",
    "model.quant_noise.scalar": "drop --quant-noise-scalar",
}

_ANNOUNCED = {
    "common.memory_efficient_bf16": "--memory-efficient-bf16 is --bf16 here: weights stay in fp32",
    "distributed_training.distributed_init_method": "--distributed-init-method has no effect: "
    "torch_xla finds the other hosts itself",
    "model.offload_activations": "--offload-activations only recomputes activations here",
}

_SHARES = (
    *(f"model.{name}dropout" for name in ("", "attention_", "activation_")),
    *(f"model.{name}layerdrop" for name in ("", "encoder_", "decoder_")),
    *(
        f"task.{name}"
        for name in ("mask", "mask_random", "mask_prob", "rotate", "permute_sentences")
    ),
    "criterion.label_smoothing",
)
_POSITIVE = (
    *(
        f"dataset.{size}{split}"
        for size in ("max_tokens", "batch_size")
        for split in ("", "_valid")
    ),
    "dataset.required_batch_size_multiple",
    "dataset.required_seq_len_multiple",
    "common.log_interval",
    "optimization.update_freq",
    "task.tokens_per_sample",
    "task.poisson_lambda",
)
_NOT_NEGATIVE = (
    "dataset.num_workers",
    "distributed_training.distributed_world_size",
    "optimization.clip_norm",
    "optimization.lr",
    "optimizer.weight_decay",
    "task.insert",
)

_ONLY_ON_XLA = (
    "no_replay",
    "metrics_debug",
    "compile_cache",
    "profile_dir",
    "coordinator",
    "tpu_model_parallel_group_len",
)


@dataclass(frozen=True)
class XlaSettings:
    bf16: bool = False
    shard_optimizer: bool = False
    shard_weights: bool = False
    recompute: bool = False
    sparse_tables: bool = True
    legacy_ddp: bool = False


def lookup(cfg: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(cfg, DictConfig):
            cfg = cfg[key] if key in cfg else None  # noqa: SIM401 (`get` refuses unknown keys)
        else:
            cfg = getattr(cfg, key, None)
    return cfg


def set_everywhere(node: Any, **values: Any) -> None:
    """fairseq copies a flag into each config that refers to it."""
    if isinstance(node, Namespace):
        vars(node).update({key: value for key, value in values.items() if key in vars(node)})
    elif isinstance(node, DictConfig):
        for key in node:
            if key in values:
                node[key] = values[key]
            elif not OmegaConf.is_missing(node, key):
                set_everywhere(node[key], **values)


def options_of(cfg: DictConfig) -> PluginConfig:
    return PluginConfig(**OmegaConf.to_container(cfg[GROUP])) if GROUP in cfg else PluginConfig()


def _check_ranges(cfg: DictConfig) -> None:
    ranges: list[tuple[tuple[str, ...], Callable[[float], bool], str]] = [
        (_SHARES, lambda value: 0 <= value <= 1, "from 0 to 1"),
        (_POSITIVE, lambda value: value > 0, "above 0"),
        (_NOT_NEGATIVE, lambda value: value >= 0, "0 or more"),
    ]
    for paths, allowed, wanted in ranges:
        for path in paths:
            found = lookup(cfg, path)
            for value in found if isinstance(found, ListConfig) else [found]:
                if isinstance(value, int | float) and not allowed(value):
                    flag = flag_name(path.partition(".")[2])
                    raise UsageError(f"{flag} ({path}) is {value}; it must be {wanted}")


def settle_options(cfg: DictConfig) -> PluginConfig:
    """Check our flags, and let them imply the stock flags that they stand in for."""
    options = options_of(cfg)
    if buckets := lookup(cfg, "task.num_batch_buckets"):
        options.num_batch_buckets = options.num_batch_buckets or buckets
        cfg.task.num_batch_buckets = 0
    options.check()
    _check_ranges(cfg)
    if options.input_shapes:
        if options.num_batch_buckets:
            raise UsageError("--input-shapes names the shapes itself; drop --num-batch-buckets")
        shapes = parse_shapes(options.input_shapes, fields=2)
        if cfg.dataset.max_tokens is None:
            cfg.dataset.max_tokens = max(shape.rows * max(shape.lengths) for shape in shapes)
            cfg.dataset.max_tokens_valid = cfg.dataset.max_tokens_valid or cfg.dataset.max_tokens
    _announce_batch_flags(cfg, options)
    if cfg.checkpoint.write_checkpoints_asynchronously:
        logger.warning("--write-checkpoints-asynchronously is not needed: the plugin always does")
        cfg.checkpoint.write_checkpoints_asynchronously = False
    if not cfg.common.tpu:
        for name in _ONLY_ON_XLA:
            if getattr(options, name) != getattr(PluginConfig, name):
                logger.warning("%s has no effect without --tpu", flag_name(name))
    with open_dict(cfg):
        cfg[GROUP] = vars(options)
    return options


def uses_legacy_ddp(cfg: DictConfig) -> bool:
    """That backend gives a weight without a gradient one of zero, so the optimizer still moves
    it."""
    return cfg.distributed_training.ddp_backend in ("legacy_ddp", "no_c10d")


def _announce_batch_flags(cfg: DictConfig, options: PluginConfig) -> None:
    if options.pack and (options.num_batch_buckets or 1) > 1:
        logger.warning("--pack needs one shape, so --num-batch-buckets has no effect")
    if options.pack and cfg.dataset.batch_size:
        logger.warning(
            "with --pack, --batch-size counts rows, each of several examples; see --max-tokens"
        )
    if options.pack and cfg.dataset.curriculum:
        logger.warning(
            "with --pack, --curriculum keeps the data's order; it does not sort by length"
        )
    idle_flags.announce(cfg, idle_flags.WITH_OUR_BATCHES)


def take_xla_settings(cfg: DictConfig) -> XlaSettings:
    for path, fix in _REFUSED.items():
        if lookup(cfg, path):
            raise UnsupportedError(f"--tpu does not support {path}: {fix}")
    if cfg.common.model_parallel_size > 1:
        raise UnsupportedError(
            "--tpu does not support --model-parallel-size; "
            "--ddp-backend fully_sharded spreads the weights over the devices"
        )
    distributed = cfg.distributed_training
    if distributed.ddp_backend == "slowmo":
        raise UnsupportedError("--tpu does not support --ddp-backend slowmo; drop the flag")
    for path, notice in _ANNOUNCED.items():
        if lookup(cfg, path):
            logger.warning(notice)
    idle_flags.announce(cfg, idle_flags.ON_XLA)
    fully_sharded = distributed.ddp_backend == "fully_sharded"
    settings = XlaSettings(
        bf16=cfg.common.bf16 or cfg.common.memory_efficient_bf16,
        shard_optimizer=fully_sharded or distributed.zero_sharding == "os",
        shard_weights=fully_sharded,
        legacy_ddp=uses_legacy_ddp(cfg),
        recompute=bool(lookup(cfg, "model.checkpoint_activations")),
    )
    set_everywhere(cfg, tpu=False, bf16=False, memory_efficient_bf16=False, zero_sharding="none")
    if fully_sharded:
        set_everywhere(cfg, ddp_backend="pytorch_ddp")
    return settings


def count_replicas(options: PluginConfig, devices: int) -> int:
    if options.emulate_replicas % devices:
        raise UsageError(
            f"--emulate-replicas {options.emulate_replicas} must be a multiple of the "
            f"{devices} devices"
        )
    return options.emulate_replicas or devices
