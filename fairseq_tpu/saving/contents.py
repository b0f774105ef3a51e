"""What goes into a checkpoint: plain data, which stock fairseq loads without us."""

import enum
import io
import pickle
import shutil
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from fairseq_tpu.config.options import GROUP
from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage

_FUSED = [
    f"{x}_{kind}" for x in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")
]

ENCODER = "fairseq_tpu_encoder"
"""In a fine-tuned HuBERT's `extra_state`: the options of the model that it began with."""


def plain_config(node: Any) -> Any:
    """fairseq converts the top of its config, but not another config that a model keeps in it."""
    if OmegaConf.is_config(node):
        return plain_config(OmegaConf.to_container(node, resolve=True, enum_to_str=True))
    if isinstance(node, enum.Enum):
        return node.name
    if isinstance(node, Namespace):
        return Namespace(**plain_config(vars(node)))
    if type(node) in (list, tuple):
        return type(node)(map(plain_config, node))
    if not isinstance(node, dict):
        return node
    kept = {
        key: plain_config(value)
        for key, value in node.items()
        if key != GROUP and not str(key).startswith(f"{GROUP}_")
    }
    if kept.get("user_dir") and Path(kept["user_dir"]).name == GROUP:
        kept["user_dir"] = None
    return kept


def settings_of(group: Any) -> dict[str, Any]:
    """A group of the config as a plain dict. An older class's group is a namespace."""
    plain = plain_config(group) or {}
    return vars(plain) if isinstance(plain, Namespace) else plain


def fused_copies(names: Collection[str]) -> list[str]:
    """fairseq 0.12.2 rebuilds these whenever it loads an encoder layer, and its git main refuses
    a checkpoint that has them."""
    layers = (name.removesuffix(_FUSED[0]) for name in names if name.endswith(_FUSED[0]))
    found = ([layer + name for name in (*_FUSED, "fc1.weight")] for layer in layers)
    return [name for copies in found if all(x in names for x in copies) for name in copies[:-1]]


def drop_fused_copies(weights: dict[str, Any]) -> None:
    for name in fused_copies(weights):
        del weights[name]


class _DryRun(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=2)
        self.sizes: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not torch.is_tensor(value):
            return None
        self.sizes[value.data_ptr()] = value.nbytes
        return 0


def _culprit(node: Any, path: str) -> str | None:
    try:
        _DryRun().dump(node)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        children = vars(node) if isinstance(node, Namespace) else node
        for key, child in children.items() if isinstance(children, dict) else ():
            if found := _culprit(child, f"{path}[{key!r}]"):
                return found
        return f"{path} cannot be pickled ({error})"
    return None


def check_can_save(state: dict[str, Any], save_dir: str) -> None:
    """Find out before the first update what the first save would."""
    if culprit := _culprit(state, "checkpoint"):
        raise UsageError(f"this job could not save: {culprit}. Keep plain data there.")
    dry_run = _DryRun()
    dry_run.dump(state)
    needed, folder = sum(dry_run.sizes.values()), storage.on_disk(save_dir)
    if folder and (free := shutil.disk_usage(folder).free) < needed:
        raise UsageError(
            f"--save-dir {save_dir} has {free / 2**20:,.0f} MiB free, and a checkpoint takes at "
            f"least {needed / 2**20:,.0f}; make room, or save elsewhere"
        )
