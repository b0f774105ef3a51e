"""`fairseq-tpu average`: the mean of several checkpoints' weights."""

import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from fairseq import checkpoint_utils
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import dictionaries, storage
from fairseq_tpu.saving.catalog import Saved, checkpoints_in, require_whole, score_in
from fairseq_tpu.saving.contents import drop_fused_copies, plain_config

_KEPT = ("train_iterator", "metrics", "previous_training_time", dictionaries.KEY)
"""Of `extra_state`. The rest describes one checkpoint, and is untrue of a mean."""


def _score(file: Saved) -> float:
    if file.header.score is not None:
        return file.header.score
    state = checkpoint_utils.load_checkpoint_to_cpu(storage.local_path(file.path))
    return math.nan if (score := score_in(state)) is None else score


def choose(save_dir: str, count: int, best: bool) -> list[str]:
    """fairseq saves one state under several names, and that counts once."""
    saved = checkpoints_in(save_dir, "")
    for file in (file for file in saved if file.header.updates < 0):
        raise UsageError(f"{file.path} is damaged; remove it, or name the checkpoints one by one")
    scores = {file: _score(file) if best else 0 for file in saved}
    usable = [file for file in saved if not math.isnan(scores[file])]
    distinct = sorted({x.header.updates: x for x in usable}.values(), key=lambda x: -x.updates)
    if len(distinct) < count:
        raise UsageError(
            f"{save_dir} has {len(distinct)} different checkpoints"
            f"{' with a validation score' * best}, and not {count}"
        )
    distinct.sort(key=lambda file: -scores[file])
    return [file.path for file in distinct[:count]]


def _load(path: str) -> dict[str, Any]:
    require_whole(path)
    state = checkpoint_utils.load_checkpoint_to_cpu(storage.local_path(path))
    state.pop("last_optimizer_state", None)
    drop_fused_copies(state["model"])
    state["extra_state"] = {key: x for key, x in state["extra_state"].items() if key in _KEPT}
    return state


def _weights(state: dict[str, Any]) -> dict[tuple[str, str], Tensor]:
    return {
        (part, name): value
        for part in ("model", "criterion")
        for name, value in (state.get(part) or {}).items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def _digest(state: dict[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(_weights(state).items()):
        if "_float_tensor" not in name[1]:  # fairseq fills it with whatever memory holds.
            digest.update(value.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _add(sums: dict[tuple[str, str], Tensor], first: str, path: str, state: dict[str, Any]) -> None:
    weights = _weights(state)
    for key in sorted(sums.keys() | weights.keys()):
        mine, its = (list(x[key].shape) if key in x else "absent" for x in (sums, weights))
        if mine != its:
            raise UsageError(f"{key[1]} is {mine} in {first}, but {its} in {path}")
    # Tied weights are one tensor under several names.
    for key, total in {id(total): (key, total) for key, total in sums.items()}.values():
        total += weights[key]


def _as_sums(state: dict[str, Any]) -> dict[tuple[str, str], Tensor]:
    """In fp32, and in the place of the weights."""
    by_place: dict[Any, Tensor] = {}
    for (part, name), value in _weights(state).items():
        place = (value.data_ptr(), value.shape, value.stride())
        if place not in by_place:
            by_place[place] = value.float().clone()
        state[part][name] = by_place[place]
    return _weights(state)


def average(paths: Sequence[str], out: str) -> None:
    """Only the sum and one checkpoint are in memory at a time."""
    if storage.exists(out):
        raise UsageError(f"--out {out} exists; remove it, or name another file")
    for path in paths:
        if not storage.exists(path):
            raise UsageError(f"{path} does not exist")
        if os.path.isdir(path):
            raise UsageError(f"{path} is a folder; add --last N or --best N")
    newest, *others = sorted(paths, key=lambda path: -Saved(path).updates)
    print(f"reading {newest}")
    state = _load(newest)
    counted, known = {_digest(state): newest}, dictionaries.stored_digests(state, newest)
    sums = _as_sums(state)
    for path in others:
        print(f"reading {path}")
        other = _load(path)
        if known and dictionaries.stored_digests(other, path) not in ({}, known):
            raise UsageError(f"{path} and {newest} were trained with different dictionaries")
        # fairseq saves one state under several names, and `*.pt` finds them all.
        if (digest := _digest(other)) in counted:
            print(f"it has the weights of {counted[digest]}, which count once")
        else:
            counted[digest] = path
            _add(sums, newest, path, other)
        del other
    for total in {id(total): total for total in sums.values()}.values():
        total /= len(counted)
    state["cfg"] = plain_config(state["cfg"])
    storage.make_folder(os.path.dirname(out) or ".")
    storage.save(out, state)
    print(f"wrote {out}, the mean of {len(counted)} checkpoints")
