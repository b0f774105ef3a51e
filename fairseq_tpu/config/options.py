"""Every flag of ours. `some_flag` is `--some-flag`, and `fairseq_tpu.some_flag` in Hydra."""

from argparse import ArgumentParser
from dataclasses import dataclass, field, fields
from typing import Any, Optional

from fairseq_tpu.errors import UsageError

GROUP = "fairseq_tpu"
WORLD_SIZE_UNSET = 0
"""Stands for a missing --distributed-world-size, since fairseq's default looks like a choice."""


def flag(default: Any, text: str, *aliases: str, **argparse_options: Any) -> Any:
    metadata = {"aliases": aliases, "argparse": {"help": text, **argparse_options}}
    return field(default=default, metadata=metadata)


@dataclass
class PluginConfig:
    num_batch_buckets: Optional[int] = flag(
        None,
        "use at most K batch shapes (default: as many as are worth their compile)",
        "--num-buckets",
        type=int,
        metavar="K",
    )
    input_shapes: Any = flag(
        None,
        "batches of our own, in these shapes for each replica, as in 256x64 512x32",
        "--input_shapes",
        nargs="+",
        metavar="ROWSxLENGTH",
    )
    pack: bool = flag(
        False, "fill every row, with batches of our own in place of fairseq's", action="store_true"
    )
    emulate_replicas: int = flag(
        0,
        "make the updates of N replicas on another number of devices",
        type=int,
        metavar="N",
    )
    rawloss_interval: int = flag(
        1, "print the RAWLOSS of every Nth update; 0 prints none", type=int, metavar="N"
    )
    rawloss_per_replica: bool = flag(
        False, "print a RAWLOSS line for each replica", action="store_true"
    )
    parity: bool = flag(
        False,
        "make devices comparable: no dropout, no layer drop, full fp32 matmuls",
        action="store_true",
    )
    no_replay: bool = flag(
        False, "trace the model at every update, not once per shape", action="store_true"
    )
    no_sharding: bool = flag(
        False, "keep all weights and optimizer state on each device", action="store_true"
    )
    generate_on_host: bool = flag(
        False, "generate with fairseq's own code on the host, even with --tpu", action="store_true"
    )
    new_dictionary: bool = flag(
        False,
        "fine-tune on another dictionary: each token starts with the weights at its place",
        action="store_true",
    )
    max_skipped_updates: int = flag(
        10,
        "stop once N updates in a row were skipped for a non-finite gradient; 0 never stops",
        type=int,
        metavar="N",
    )
    tpu_model_parallel_group_len: int = flag(
        1, "shard embedding tables over groups of M devices", type=int, metavar="M"
    )
    coordinator: Optional[str] = flag(
        None, "where a pod's hosts meet (default: port 12390 of host 0)", metavar="ADDRESS:PORT"
    )
    num_hosts: int = flag(
        0, "join H processes at --coordinator; on Cloud TPU, leave it out", type=int, metavar="H"
    )
    host_index: Optional[int] = flag(
        None, "which of --num-hosts this process is, from 0", type=int, metavar="I"
    )
    host_timeout: int = flag(
        600, "take a host of a pod for dead after this much silence", type=int, metavar="SECONDS"
    )
    compile_cache: Optional[str] = flag(
        None,
        "keep compiled graphs in this folder or bucket, or `off` (default: ~/.cache/fairseq_tpu)",
        metavar="FOLDER",
    )
    profile_dir: Optional[str] = flag(
        None,
        "write a profile of a few updates here; --profile means SAVE_DIR/profile",
        metavar="FOLDER",
    )
    metrics_debug: bool = flag(
        False,
        "print the counts and times of compiles, executions and transfers after each epoch",
        "--metrics_debug",
        action="store_true",
    )

    def check(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value < 0:
                raise UsageError(f"{flag_name(name)} is {value}; it cannot be negative")
        for name in ("num_batch_buckets", "tpu_model_parallel_group_len", "host_timeout"):
            if getattr(self, name) == 0:
                raise UsageError(f"{flag_name(name)} is 0; it must be at least 1")

    def check_pod(self, has_chips: bool) -> None:
        """Cloud TPU knows what the flags leave out."""
        address, _, port = (self.coordinator or "").rpartition(":")
        if self.coordinator and not (address and port.isdecimal()):
            raise UsageError(f"--coordinator {self.coordinator} is not ADDRESS:PORT")
        given = [bool(self.coordinator), bool(self.num_hosts), self.host_index is not None]
        if any(given[1:] if has_chips else given) and not all(given):
            raise UsageError("give --coordinator, --num-hosts and --host-index together")
        if self.host_index is not None and self.host_index >= self.num_hosts:
            raise UsageError(
                f"--host-index is {self.host_index}; with --num-hosts {self.num_hosts} it runs "
                f"from 0 to {self.num_hosts - 1}"
            )


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


FIELDS = fields(PluginConfig)
POD = ("coordinator", "num_hosts", "host_index", "host_timeout")


def add_flags(parser: ArgumentParser, *names: str) -> None:
    """For a `fairseq-tpu` command that starts the devices."""
    for option in (option for option in FIELDS if option.name in names):
        parser.add_argument(
            flag_name(option.name), default=option.default, **option.metadata["argparse"]
        )
