"""`fairseq-tpu export`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import safetensors.torch
from fairseq import checkpoint_utils, models, tasks, utils
from omegaconf import OmegaConf

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.bridge import (
    OUR_SPARES,
    SPARE_VERSION,
    THEIR_SPARES,
    Bridge,
    Outgoing,
    Weights,
    bridges,
)
from fairseq_tpu.hub.heads import with_usual_head
from fairseq_tpu.hub.table import is_weight, listed
from fairseq_tpu.prepared_folder import DESCRIPTION, new_folder
from fairseq_tpu.saving import storage
from fairseq_tpu.saving.catalog import require_whole

_WITHIN_DATA = (
    "lang_dict",
    "lang_pairs",
    "fixed_dictionary",
    "source_dict",
    "target_dict",
    "label_dir",
)


def _name_of(group: Any) -> str:
    return getattr(group, "_name", None) or getattr(group, "arch", None) or group.task


def _move_data(group: Any, data: Path) -> None:
    """Also the files within that folder which other options name, such as --lang-dict."""
    options = vars(group) if isinstance(group, Namespace) else group
    if "data" not in options:
        return
    old = Path(str(getattr(group, "data", None) or "").split(os.pathsep)[0])
    for name in (name for name in _WITHIN_DATA if name in options):
        if isinstance(value := options[name], str) and Path(value).is_relative_to(old):
            moved = data / Path(value).relative_to(old)
            options[name] = str(moved) if moved.exists() else value
    options["data"] = str(data)


def _load(checkpoint: str, data: Path | None) -> Outgoing:
    if not storage.exists(checkpoint):
        raise UsageError(f"{checkpoint} does not exist")
    path = Path(storage.local_path(checkpoint))
    require_whole(checkpoint)
    state = checkpoint_utils.load_checkpoint_to_cpu(str(path))
    cfg, spares = state["cfg"], state["extra_state"].get(THEIR_SPARES)
    state["args"] = state["last_optimizer_state"] = None
    if spares and spares["version"] > SPARE_VERSION:
        raise UsageError(f"{checkpoint} was imported by a newer fairseq_tpu; upgrade")
    known = {*tasks.TASK_REGISTRY, *models.MODEL_REGISTRY, *models.ARCH_MODEL_REGISTRY}
    if strange := {_name_of(cfg.task), _name_of(cfg.model)} - known:
        raise UsageError(f"{checkpoint} needs {listed(strange)}; give its --user-dir")
    if data is None and spares and (path.parent / DESCRIPTION).exists():
        data = path.parent
    if data is not None:
        for group in (cfg.task, cfg.model):
            _move_data(group, data)
    folder = Path((getattr(cfg.task, "data", None) or "").split(os.pathsep)[0])
    OmegaConf.set_struct(cfg, False)
    try:
        (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task(
            [str(path)], state=state
        )
    except (FileNotFoundError, RuntimeError) as error:
        raise UsageError(
            f"{checkpoint} does not load with the dictionaries in {folder}; give the folder that "
            f"it was trained on as --data. {error}"
        ) from None
    imported = spares["weights"] if spares else {}
    return Outgoing(model, task, cfg, [folder, path.parent], spares is not None, imported)


def _renamed(bridge: Bridge, model: Any) -> tuple[Weights, Weights, list[str]]:
    """Their weights, ours that are kept aside, and the names of those that have no place."""
    ours = {name: value for name, value in model.state_dict().items() if is_weight(name)}
    ours = with_usual_head(ours, model)
    names = {name: bridge.table.their_name(name) for name in ours}
    weights = {theirs: ours[name] for name, theirs in names.items() if theirs}
    placed = {value.data_ptr() for value in weights.values()}
    left = {name: x for name, x in ours.items() if x.numel() and x.data_ptr() not in placed}
    spares = {name: x for name, x in left.items() if bridge.table.is_only_ours(name)}
    return weights, spares, [name for name in left if name not in spares]


def _their_model(bridge: Bridge, settings: dict[str, Any], weights: Weights) -> Any:
    config = bridge.their_class.config_class(**settings)
    if not settings.get("tie_word_embeddings", True):
        # transformers saves only one name of a tensor, and would fill the others at random.
        weights = {name: value.clone() for name, value in weights.items()}
    model, found = bridge.their_class.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if strays := {*found["missing_keys"], *found["unexpected_keys"]}:
        raise UsageError(
            f"only one of this model and transformers' {bridge.architecture} has {listed(strays)}"
        )
    return model


def export_model(checkpoint: str, out: Path, data: Path | None, user_dir: str | None) -> None:
    with new_folder(out, "export") as (folder, _):
        utils.import_user_module(Namespace(user_dir=user_dir))
        job = _load(checkpoint, data)
        bridge = next((own for own in bridges() if own.fits(job)), None)
        if bridge is None:
            raise UsageError(f"--arch {_name_of(job.cfg.model)} has no counterpart in transformers")
        weights, spares, strays = _renamed(bridge, job.model)
        settings = bridge.send_out(job, weights, folder)
        if strays:
            raise UsageError(
                f"{checkpoint} has weights with no counterpart in transformers' "
                f"{bridge.architecture}: {listed(strays)}"
            )
        unused = {key: x for key, x in job.imported.items() if bridge.table.is_only_theirs(key)}
        weights |= {key: x for key, x in job.imported.items() if key not in unused}
        theirs = _their_model(bridge, settings, weights)
        if (generation := folder / "generation_config.json").exists():
            theirs.generation_config = theirs.generation_config.from_pretrained(generation.parent)
        theirs.save_pretrained(folder, state_dict=theirs.state_dict() | unused)
        del theirs
        bridge.check(job.model, bridge.their_class.from_pretrained(folder))
        if spares:
            metadata = {"version": str(SPARE_VERSION)}
            safetensors.torch.save_file(spares, folder / OUR_SPARES, metadata)
            print(f"{bridge.architecture} has no use for {listed(spares)}; {OUR_SPARES} has them")
    print(f"wrote {out}, for transformers' {bridge.architecture}")
