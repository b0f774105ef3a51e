"""A checkpoint's model and task, wherever its data has gone. It needs no `hub` extra."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fairseq
from fairseq import checkpoint_utils, models, tasks, utils
from fairseq.data import Dictionary, data_utils
from omegaconf import OmegaConf

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.prepared_folder import DESCRIPTION
from fairseq_tpu.hub.table import listed
from fairseq_tpu.saving import dictionaries, storage
from fairseq_tpu.saving.catalog import require_whole
from fairseq_tpu.saving.contents import ENCODER

THEIR_SPARES = "transformers_only"
"""In an imported checkpoint's `extra_state`: their weights that fairseq has no place for."""

_WITHIN_DATA = ("lang_dict", "fixed_dictionary", "source_dict", "target_dict", "label_dir")
_EXAMPLES = {"data2vec_audio": "data2vec"}
"""Models that fairseq ships, but registers only as a user dir."""
_CTC = ("wav2vec_ctc", "hubert_ctc")


@dataclass
class Loaded:
    model: Any
    task: Any
    cfg: Any
    folders: list[Path]
    """The one with its dictionaries, and the checkpoint's own."""
    extra_state: dict[str, Any]


def options_of(group: Any) -> Any:
    """A part of the config as a mapping, through which it can be changed."""
    if not OmegaConf.is_config(group):
        return vars(group)
    OmegaConf.set_struct(group, False)
    return group


def name_of(group: Any) -> str:
    return getattr(group, "_name", None) or getattr(group, "arch", None) or group.task


def post_process_of(cfg: Any) -> str:
    """How a CTC model's symbols become text."""
    return getattr(cfg.criterion, "post_process", None) or "letter"


def _data_folder(group: Any) -> Path:
    return Path(str(options_of(group).get("data") or "").split(os.pathsep)[0])


def _move_data(group: Any, data: Path) -> None:
    """Also the files that other options name, such as --lang-dict."""
    options, old = options_of(group), _data_folder(group)
    if "data" not in options:
        return
    for name in (name for name in _WITHIN_DATA if isinstance(options.get(name), str)):
        path = Path(options[name])
        places = [data / path.relative_to(old)] if path.is_relative_to(old) else []
        places += [path, data if name == "label_dir" else data / path.name]
        options[name] = str(next((place for place in places if place.exists()), path))
    options["data"] = str(data)


def _register(cfg: Any, checkpoint: str) -> None:
    names = {name_of(cfg.task), name_of(cfg.model)}
    if encoder := options_of(cfg.model).get("w2v_args"):
        names.add(name_of(getattr(encoder, "model", None) or encoder))
    for name in names & _EXAMPLES.keys() - models.MODEL_REGISTRY.keys():
        folder = Path(fairseq.__file__).parent / "examples" / _EXAMPLES[name]
        utils.import_user_module(Namespace(user_dir=str(folder)))
    known = {*tasks.TASK_REGISTRY, *models.MODEL_REGISTRY, *models.ARCH_MODEL_REGISTRY}
    if strange := names - known:
        raise UsageError(f"{checkpoint} needs {listed(strange)}; give its --user-dir")


def _lacks_pair(group: Any) -> bool:
    """A translation task may have taken its languages from the names of the data's files."""
    options = options_of(group)
    return "source_lang" in options and not (options["source_lang"] or options.get("lang_pairs"))


def _task(state: dict[str, Any], folders: list[Path], checkpoint: str) -> tuple[Any, Path]:
    """With the dictionaries of the first folder that has the right ones."""
    cfg, errors = state["cfg"], []
    for folder in folders:
        if folder != _data_folder(cfg.task):
            for group in (cfg.task, cfg.model):
                _move_data(group, folder)
        try:
            if _lacks_pair(cfg.task) and None in data_utils.infer_language_pair(folder):
                raise UsageError(
                    f"{checkpoint} does not name its languages, and {folder} has no training data "
                    "that would; give --source-lang and --target-lang, or that data as --data"
                )
            task = tasks.setup_task(cfg.task)
            if _lacks_pair(cfg.task):
                cfg.task.source_lang, cfg.task.target_lang = data_utils.infer_language_pair(folder)
            task.load_state_dict(state.get("task_state") or {})
            dictionaries.digests(task)  # A speech task reads its files only when it is asked.
            dictionaries.require_same(state, task, checkpoint)
            return task, folder
        except OSError as error:
            errors.append(
                f"{checkpoint} needs its dictionaries; give the folder that has them as --data, "
                f"or put them beside it. {error}"
            )
        except UsageError as error:
            errors.append(str(error))
    raise UsageError(errors[0])


def _find_encoder(cfg: Any, folders: list[Path], checkpoint: str) -> None:
    """Stock fairseq saves a fine-tuned HuBERT without its encoder's options."""
    if cfg.w2v_args is not None:
        return
    path = Path(cfg.w2v_path)
    if not storage.exists(cfg.w2v_path):
        places = (folder / path.name for folder in folders)
        # Both files may be called checkpoint_last.pt.
        itself = storage.local_path(checkpoint)
        others = [place for place in places if place.is_file() and not place.samefile(itself)]
        if not others:
            raise UsageError(
                f"{checkpoint} does not hold its encoder's options, which are in {path}; put that "
                "file back, or into the folder of --data"
            )
        cfg.w2v_path = str(others[0])


def stand_in_units(weights: Mapping[str, Any]) -> dict[str, Any]:
    """A task's state for a fine-tuned HuBERT, which asks how many units' embeddings it keeps."""
    if (embeddings := weights.get("w2v_encoder.w2v_model.label_embs_concat")) is None:
        return {"dictionaries": [None]}
    units = Dictionary()
    for unit in range(len(embeddings) - len(units)):
        units.add_symbol(str(unit))
    return {"dictionaries": [units] if len(embeddings) else []}


def load_model(
    checkpoint: str,
    data: Path | None,
    user_dir: str | None,
    pair: tuple[str | None, str | None] = (None, None),
) -> Loaded:
    if not storage.exists(checkpoint):
        raise UsageError(f"{checkpoint} does not exist")
    if data is not None and not data.is_dir():
        raise UsageError(f"--data {data} is no folder")
    utils.import_user_module(Namespace(user_dir=user_dir))
    path = Path(storage.local_path(checkpoint))
    require_whole(checkpoint)
    state = checkpoint_utils.load_checkpoint_to_cpu(str(path))
    state["args"] = state["last_optimizer_state"] = None
    cfg = options_of(state["cfg"])
    _register(cfg, checkpoint)
    if _lacks_pair(cfg.task) and all(pair):
        cfg.task.source_lang, cfg.task.target_lang = pair
    folders = [data] if data else [_data_folder(cfg.task), path.parent]
    if not data and THEIR_SPARES in state["extra_state"] and (path.parent / DESCRIPTION).exists():
        folders = [path.parent]
    task, folder = _task(state, folders, checkpoint)
    if ENCODER in state["extra_state"]:
        encoder = state["extra_state"][ENCODER]["options"]
        options_of(cfg.model)["w2v_args"] = OmegaConf.create(encoder)
    if name_of(cfg.model) in _CTC:
        _find_encoder(cfg.model, [folder, path.parent], checkpoint)
    if name_of(cfg.model) == "hubert_ctc":
        task.load_state_dict(stand_in_units(state["model"]))
    try:
        (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task(
            [str(path)], task=task, state=state
        )
    except RuntimeError as error:
        raise UsageError(
            f"{checkpoint} does not load with the dictionaries in {folder}; give the folder that "
            f"it was trained on as --data. {error}"
        ) from None
    return Loaded(model.eval(), task, cfg, [folder, path.parent], state["extra_state"])
