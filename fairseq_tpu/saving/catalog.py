"""The checkpoints in a save dir, and how far each has come, without loading their tensors."""

import functools
import math
import os
import pickle
import re
import shlex
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from fairseq_tpu.config.options import GROUP
from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage

_BEFORE_ZIP = b"\x80\x02"
"""How a file begins in the format before torch 1.6, which has no checksums."""


class _Anything:
    """Stands in for every class and function that a pickle names, so none of them runs."""

    def __init__(self, *unused: Any, **also_unused: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _Skimmer(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, tensor: Any) -> None:
        return None


def _skim(file: IO[bytes]) -> Any:
    old = file.read(2) == _BEFORE_ZIP
    file.seek(0)
    if old:
        return [_Skimmer(file, encoding="latin1").load() for _ in range(4)][-1]
    archive = zipfile.ZipFile(file)
    (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    return _Skimmer(archive.open(name)).load()


# What zipfile and pickle raise for bytes that are not what they should be.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError),
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
)


@dataclass(frozen=True)
class Header:
    updates: int = -1
    runs: int = 0
    """How many runs have led to it: fairseq adds an entry to its history at each start."""
    has_optimizer: bool = False
    command: str | None = None
    score: float | None = math.nan
    """See `score_in`."""


def score_in(state: dict[str, Any]) -> float | None:
    """That of the validation at the save, with higher being better, and NaN if there was none.

    None if it is a tensor or a NumPy number, which skimming does not read.
    """
    score, cfg = state["extra_state"].get("val_loss"), state.get("cfg")
    if score is None:
        return math.nan
    if isinstance(score, _Anything) or not isinstance(cfg, Mapping):
        return None
    highest = cfg.get("checkpoint", {}).get("maximize_best_checkpoint_metric")
    return float(score) if highest else -float(score)


def _format(path: str) -> str | None:
    """What it is, if it is certainly no fairseq checkpoint."""
    if os.path.isdir(path):
        return "a folder"
    with open(path, "rb") as file:
        if file.read(9)[4:] == b"\0\0\0\0{":
            return "a safetensors file"
        file.seek(0)
        try:
            state = _skim(file)
        except _DAMAGE:
            return None
    described = isinstance(state, dict) and state.keys() & {"optimizer_history", "best_loss"}
    return None if described else "a file of bare weights"


def refuse_other_formats(path: str) -> None:
    if kind := _format(storage.local_path(path)):
        folder = shlex.quote(path if os.path.isdir(path) else os.path.dirname(path) or ".")
        raise UsageError(
            f"{path} is {kind}, and not a fairseq checkpoint. If it is a Hugging Face model, run "
            f"`fairseq-tpu import {folder} --out FOLDER`, and use FOLDER/model.pt."
        ) from None


@dataclass(frozen=True)
class Saved:
    path: str
    named_epoch: int | None = None
    named_updates: int | None = None

    @functools.cached_property
    def header(self) -> Header:
        def read(system: Any, name: str) -> Header:
            with system.open(name, "rb", block_size=2**16) as file:
                try:
                    state = _skim(file)
                    history = state["optimizer_history"]
                    return Header(
                        int(history[-1].get("num_updates", 0)),
                        len(history),
                        state.get("last_optimizer_state") is not None,
                        state["extra_state"].get(GROUP, {}).get("command"),
                        score_in(state),
                    )
                except _DAMAGE:
                    return Header()

        return storage.ask(self.path, read)

    @property
    def updates(self) -> int:
        return self.header.updates if self.named_updates is None else self.named_updates

    def is_whole(self) -> bool:
        """torch does not verify the checksums in its files, so a changed byte would load."""
        with open(storage.local_path(self.path), "rb") as file:
            if file.read(2) == _BEFORE_ZIP:
                return True
            try:
                return zipfile.ZipFile(file).testzip() is None
            except _DAMAGE:
                return False


def require_whole(path: str) -> None:
    refuse_other_formats(path)
    if not Saved(path).is_whole():
        raise UsageError(f"{path} is damaged, or is no checkpoint")


def checkpoints_in(save_dir: str, suffix: str) -> list[Saved]:
    """Those under any of the names that fairseq gives."""
    pattern = re.compile(
        r"checkpoint(?:([0-9]+)|_[0-9]+_([0-9]+)|_last|_best|\.best_.+_-?[0-9]+\.[0-9]+)"
        + re.escape(f"{suffix}.pt")
    )
    found = filter(None, map(pattern.fullmatch, sorted(storage.names_in(save_dir))))
    return [
        Saved(os.path.join(save_dir, name[0]), *(int(n) if n else None for n in name.groups()))
        for name in found
    ]
