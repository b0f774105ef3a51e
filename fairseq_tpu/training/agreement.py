"""Before update 1, the hosts of a pod confirm that they are about to run the same job."""

import os
import uuid
import zlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from omegaconf import OmegaConf

from fairseq_tpu.config.options import GROUP, flag_name
from fairseq_tpu.data.batching.layout import Layout
from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage
from fairseq_tpu.xla.hosts import Hosts

_SAME_COMMAND = "run the same command on every host"
_FIXES = {
    "checkpoint": "give every host the same --save-dir and --restore-file, such as a gs:// URL",
    "data": "copy the same data to every host, and use one --seed",
    "weights": "give every host the same model files and --seed",
}
_COMPARED = (
    "optimization",
    "dataset",
    "checkpoint",
    "optimizer",
    "lr_scheduler",
    "criterion",
    "model",
    GROUP,
)
# How a host works through its share, and what the facts below say better.
_OWN = ("num_workers", "data_buffer_size", "distributed_rank", "device_id", "host_index", "seed")


def _is_shared(name: str, value: Any) -> bool:
    """Text is left out, apart from a few flags, since it may be a path."""
    plain = isinstance(value, int | float | list) or name in ("_name", "adam_betas", "valid_subset")
    return plain and name.removeprefix(f"{GROUP}_") not in _OWN


def _facts(trainer: Any) -> dict[str, str]:
    iterator = trainer.train_iterator
    weights = 0
    for weight in trainer.get_model().parameters():
        weights = zlib.crc32(weight.detach().contiguous().view(torch.uint8).numpy(), weights)
    flags = {"precision and sharding": str(trainer.settings)}
    for group in _COMPARED:
        settings = trainer.cfg[group]
        is_older = isinstance(settings, Namespace)
        values = vars(settings) if is_older else OmegaConf.to_container(settings)
        flags |= {
            flag_name(name.removeprefix(f"{GROUP}_")): str(value)
            for name, value in values.items()
            if _is_shared(name, value)
        }
    lengths = (survey.lengths.tobytes() for survey, _ in trainer.validation_splits())
    valid = zlib.crc32(b"".join(lengths))
    return {
        "checkpoint": (
            f"update {trainer.get_num_updates()}, step {iterator.iterations_in_epoch} of "
            f"epoch {iterator.epoch}"
        ),
        **flags,
        "--log-interval": str(trainer.cfg.common.log_interval),
        "data": (
            f"{len(iterator.survey.examples)} examples, checksum "
            f"{iterator.schedule.fingerprint:08x}{valid:08x}"
        ),
        "weights": f"checksum {weights:08x}",
    }


def _check_save_dir(hosts: Hosts, save_dir: str) -> None:
    mark = f".hosts-{uuid.uuid4().hex}"
    if hosts.index == 0:
        storage.write(os.path.join(save_dir, mark), lambda file: None)
    path = os.path.join(save_dir, hosts.gather(mark)[0])
    views = hosts.gather([storage.exists(path), save_dir])
    if hosts.index == 0:
        storage.remove(path)
    for host, (sees, folder) in enumerate(views):
        if not sees:
            raise UsageError(
                f"host {host} does not see in its --save-dir {folder} what host 0 writes to "
                f"{views[0][1]}, so it could not resume; use a gs:// URL or a shared disk"
            )


def _confirm(hosts: Hosts, own_facts: dict[str, str]) -> None:
    first, *others = hosts.gather(own_facts)
    for name, expected in first.items():
        for host, facts in enumerate(others, 1):
            if facts.get(name) != expected:
                raise UsageError(
                    f"the hosts differ in their {name}: host 0 has {expected}, and host {host} has "
                    f"{facts.get(name)}; {_FIXES.get(name, _SAME_COMMAND)}"
                )


def confirm_same_job(hosts: Hosts, trainer: Any) -> None:
    if hosts.count == 1:
        return
    _confirm(hosts, _facts(trainer))
    if not trainer.cfg.checkpoint.no_save:
        _check_save_dir(hosts, trainer.cfg.checkpoint.save_dir)


def confirm_same_layouts(hosts: Hosts, layouts: Sequence[Layout]) -> None:
    shapes = (f"{x.kind.name.lower()} {' '.join(map(str, x.shapes))}" for x in layouts)
    _confirm(hosts, {"shapes": " and ".join(shapes)})
