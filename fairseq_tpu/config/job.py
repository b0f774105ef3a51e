"""Split a config into what stock fairseq sees and what we do with `--tpu`.

Stock code takes its own broken paths wherever it finds `tpu` set. So it gets the config of a
one-process fp32 job on the host, and that is also the config in our checkpoints.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from fairseq_tpu.config import idle_flags, notices
from fairseq_tpu.config.options import GROUP, PluginConfig, flag_name
from fairseq_tpu.data.batching.shapes import parse_shapes
from fairseq_tpu.errors import UnsupportedError, UsageError

_QUANT_NOISE = "it rewrites trained weights in each forward pass, so drop the flag"
_DROP = "drop the flag"
_REFUSED = {
    "common.cpu": ("--cpu", "without a TPU, it runs on XLA:CPU by itself"),
    "common.quantization_config_path": ("--quantization-config-path", _DROP),
    "distributed_training.pipeline_model_parallel": ("--pipeline-model-parallel", _DROP),
    "distributed_training.use_sharded_state": ("--use-sharded-state", "a checkpoint is one file"),
    "optimization.use_bmuf": ("--use-bmuf", _DROP),
    **{
        f"model.quant_noise{separator}{kind}": (f"--quant-noise-{kind}", _QUANT_NOISE)
        for kind in ("pq", "scalar")
        for separator in "_."
    },
}
"""By its path in the config, a flag and what to do about it."""

_AS_BF16 = ("memory_efficient_fp16", "fp16", "amp")

_DROPPED = {
    "distributed_training.cpu_offload": "--cpu-offload is dropped: all stays on the devices",
    "optimizer.fp16_adam_stats": "--fp16-adam-stats is dropped: Adam's state stays in fp32",
}

_ANNOUNCED = {
    **_DROPPED,
    "common.memory_efficient_bf16": "--memory-efficient-bf16 is --bf16 here: weights stay in fp32",
    "distributed_training.distributed_init_method": "--distributed-init-method has no effect: "
    "see --coordinator for how the hosts meet",
    "model.offload_activations": "--offload-activations only recomputes activations here",
}

_SHARES = (
    *(f"model.{name}dropout" for name in ("", "attention_", "activation_")),
    *(f"model.{name}layerdrop" for name in ("", "encoder_", "decoder_")),
    "task.mask",
    "task.mask_random",
    "task.mask_prob",
    "task.rotate",
    "task.permute_sentences",
    "criterion.label_smoothing",
    *(f"model.{name}_dropout" for name in ("pooler", "weight", "input", "adaptive_softmax")),
)
_POSITIVE = (
    "dataset.max_tokens",
    "dataset.max_tokens_valid",
    "dataset.batch_size",
    "dataset.batch_size_valid",
    "dataset.required_batch_size_multiple",
    "dataset.required_seq_len_multiple",
    "common.log_interval",
    "optimization.update_freq",
    "task.tokens_per_sample",
    "task.poisson_lambda",
    "task.sampling_temperature",
    "task.virtual_epoch_size",
    "task.virtual_data_size",
    "task.max_option_length",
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
    "no_sharding",
    "metrics_debug",
    "compile_cache",
    "profile_dir",
    "coordinator",
    "num_hosts",
    "host_index",
    "tpu_model_parallel_group_len",
)


@dataclass(frozen=True)
class XlaSettings:
    bf16: bool = False
    shard_optimizer: bool = False
    shard_weights: bool = False
    one_graph: bool = False
    """Whether an update is one batch on each device, so that it needs no sums in between."""
    recompute: bool = False
    sparse_tables: bool = True
    legacy_ddp: bool = False
    flat_gradients: bool = False
    """fairseq's optimizer for --fp16 and --bf16 takes a missing gradient for one of zero."""
    refused: tuple[str, ...] = ()
    """Why the job cannot run, to be said along with what the model will show."""


def lookup(cfg: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(cfg, DictConfig):
            cfg = cfg[key] if key in cfg else None  # noqa: SIM401 (`get` refuses unknown keys)
        else:
            cfg = getattr(cfg, key, None)
    return cfg


def fields_of(*groups: Any) -> set[str]:
    return {field.name for group in groups for field in fields(group)}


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
        shapes = parse_shapes(options.input_shapes, field_count=2)
        if cfg.dataset.max_tokens is None:
            cfg.dataset.max_tokens = max(shape.rows * max(shape.lengths) for shape in shapes)
            cfg.dataset.max_tokens_valid = cfg.dataset.max_tokens_valid or cfg.dataset.max_tokens
    _announce_batch_flags(cfg, options)
    if cfg.checkpoint.write_checkpoints_asynchronously:
        notices.give("--write-checkpoints-asynchronously is not needed: the plugin always does")
        cfg.checkpoint.write_checkpoints_asynchronously = False
    if not cfg.common.tpu:
        for name in _ONLY_ON_XLA:
            if getattr(options, name) != getattr(PluginConfig, name):
                notices.give(f"{flag_name(name)} has no effect without --tpu")
    with open_dict(cfg):
        cfg[GROUP] = vars(options)
    return options


def uses_legacy_ddp(cfg: DictConfig) -> bool:
    """That backend gives a weight without a gradient one of zero, so the optimizer still moves
    it."""
    return cfg.distributed_training.ddp_backend in ("legacy_ddp", "no_c10d")


def _announce_batch_flags(cfg: DictConfig, options: PluginConfig) -> None:
    if options.pack and (options.num_batch_buckets or 1) > 2:
        notices.give("--pack needs at most two shapes, so --num-batch-buckets has no effect")
    if options.pack and cfg.dataset.batch_size:
        notices.give(
            "with --pack, --batch-size counts rows, each of several examples; see --max-tokens"
        )
    if options.pack and cfg.dataset.curriculum:
        notices.give("with --pack, --curriculum keeps the data's order; it does not sort by length")
    idle_flags.announce(cfg, idle_flags.WITH_OUR_LOADER)
    if options.pack or options.input_shapes:
        idle_flags.announce(cfg, idle_flags.WITH_OUR_BATCHES)


def take_xla_settings(cfg: DictConfig) -> XlaSettings:
    given = (_REFUSED[path] for path in _REFUSED if lookup(cfg, path))
    refused = [f"--tpu does not support {flag}; {fix}" for flag, fix in given]
    distributed = cfg.distributed_training
    if distributed.ddp_backend == "slowmo":
        refused.append("--tpu does not support --ddp-backend slowmo; drop the flag")
    if cfg.common.model_parallel_size > 1:
        refused.append(
            "--tpu does not support --model-parallel-size; "
            "--ddp-backend fully_sharded spreads the weights over the devices"
        )
    # With these, fairseq could not even build the model, or our checks would only add noise.
    noisy = any(_QUANT_NOISE in reason for reason in refused)
    unbuildable = distributed.pipeline_model_parallel or cfg.common.quantization_config_path
    if unbuildable or noisy or cfg.common.model_parallel_size > 1:
        raise UnsupportedError(*refused)
    halves = [name for name in _AS_BF16 if cfg.common[name]]
    for name in halves:
        if name != "fp16" or "memory_efficient_fp16" not in halves:
            notices.give(f"{flag_name(name)} becomes --bf16, since a TPU has no fp16")
    for path, notice in _ANNOUNCED.items():
        if lookup(cfg, path):
            notices.give(notice)
    idle_flags.announce(cfg, idle_flags.ON_XLA)
    fully_sharded = distributed.ddp_backend == "fully_sharded"
    whole = options_of(cfg).no_sharding
    if whole and (fully_sharded or distributed.zero_sharding == "os"):
        raise UsageError(
            "--no-sharding contradicts --zero-sharding os and --ddp-backend fully_sharded; drop one"
        )
    settings = XlaSettings(
        bf16=bool(halves) or cfg.common.bf16 or cfg.common.memory_efficient_bf16,
        shard_optimizer=not whole,
        shard_weights=fully_sharded,
        legacy_ddp=uses_legacy_ddp(cfg),
        flat_gradients=(cfg.common.fp16 or cfg.common.bf16)
        and not (cfg.common.memory_efficient_fp16 or cfg.common.memory_efficient_bf16),
        recompute=bool(lookup(cfg, "model.checkpoint_activations")),
        refused=tuple(refused),
    )
    set_everywhere(cfg, tpu=False, bf16=False, memory_efficient_bf16=False, zero_sharding="none")
    off = (*_AS_BF16, *(path.partition(".")[2] for path in _DROPPED), "use_bmuf")
    set_everywhere(cfg, **dict.fromkeys(off, False))
    if fully_sharded or distributed.ddp_backend == "slowmo":
        # adaptive_loss refuses to be built under the default.
        adaptive = lookup(cfg, "criterion._name") == "adaptive_loss"
        set_everywhere(cfg, ddp_backend="legacy_ddp" if adaptive else "pytorch_ddp")
    return settings


def settle_replicas(cfg: DictConfig, present: int) -> None:
    """`--distributed-world-size` names the GPU run, whose updates any number of devices makes."""
    requested = cfg.distributed_training.distributed_world_size
    if requested and requested != present:
        cfg[GROUP].emulate_replicas = cfg[GROUP].emulate_replicas or requested
        notices.give(
            f"--distributed-world-size is {requested}, and there are {present} devices: they share "
            f"the batches of {cfg[GROUP].emulate_replicas} replicas, for the same updates"
        )
