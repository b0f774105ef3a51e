"""Stock flags that steer machinery which we replace. A job that sets one is told so."""

import dataclasses
from collections.abc import Mapping, Sequence

from fairseq.dataclass.configs import FairseqConfig
from omegaconf import DictConfig

from fairseq_tpu.config import notices
from fairseq_tpu.config.options import flag_name

Table = Mapping[str, Sequence[str]]
"""The flags' paths, by what is said of them."""


def _paths(group: str, names: str) -> list[str]:
    return [f"{group}.{name}" for name in names.split()]


WITH_OUR_LOADER: Table = {
    "has no effect on our loader, which has a buffer of its own": ["dataset.data_buffer_size"],
}

WITH_OUR_BATCHES: Table = {
    "has no effect on our batches, which each epoch makes anew": [
        *_paths("dataset", "grouped_shuffling update_epoch_batch_itr update_ordered_indices_seed"),
        "distributed_training.fix_batches_to_gpus",
    ],
    "drops only an epoch's last, incomplete --update-freq group of our batches": [
        "optimization.skip_remainder_batch"
    ],
}

ON_XLA: Table = {
    "has no effect with --tpu: XLA sums the gradients, in fp32": _paths(
        "distributed_training",
        "ddp_comm_hook bucket_cap_mb find_unused_parameters gradient_as_bucket_view "
        "broadcast_buffers slowmo_momentum slowmo_base_algorithm localsgd_frequency",
    ),
    "has no effect with --tpu: one process on each host drives all of its devices": [
        *_paths(
            "distributed_training",
            "distributed_num_procs distributed_rank distributed_backend distributed_port "
            "device_id distributed_no_spawn nprocs_per_node fast_stat_sync",
        ),
        "common.all_gather_list_size",
    ],
    "has no effect with --tpu: XLA lays out the model and its memory": [
        *_paths(
            "distributed_training",
            "no_reshard_after_forward fp32_reduce_scatter not_fsdp_flatten_parameters "
            "pipeline_balance pipeline_devices pipeline_chunks pipeline_checkpoint "
            "pipeline_encoder_balance pipeline_encoder_devices "
            "pipeline_decoder_balance pipeline_decoder_devices",
        ),
        "common.empty_cache_freq",
        "eval_lm.softmax_batch",
    ],
    "has no effect with --tpu: weights stay in fp32, and the loss is not scaled": _paths(
        "common",
        "fp16_no_flatten_grads fp16_init_scale fp16_scale_window fp16_scale_tolerance "
        "min_loss_scale threshold_loss_scale on_cpu_convert_precision "
        "amp_batch_retries amp_init_scale amp_scale_window",
    ),
    "has no effect with --tpu: the noise of validation follows --seed": [
        "dataset.fixed_validation_seed"
    ],
}


def _is_set(cfg: DictConfig, path: str) -> bool:
    group, name = path.split(".")
    if group not in cfg or cfg[group] is None or name not in cfg[group]:
        return False
    fields = dataclasses.fields(getattr(FairseqConfig, group))
    default = next(field.default for field in fields if field.name == name)
    if isinstance(default, str) and default.startswith("${"):  # It follows another flag.
        group_followed, name_followed = default[2:-1].split(".")
        default = cfg[group_followed][name_followed]
    value = cfg[group][name]
    return value != default and str(value) != str(default)  # A choice may be an enum or its name.


def announce(cfg: DictConfig, table: Table) -> None:
    for notice, paths in table.items():
        for path in paths:
            if _is_set(cfg, path):
                notices.give(f"{flag_name(path.partition('.')[2])} {notice}")
