"""`fairseq-tpu import`."""

import pickle
import shlex
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from fairseq import tasks
from transformers.utils import cached_file

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.bridge import OUR_SPARES, SPARE_VERSION, Bridge, Incoming, Weights, bridges
from fairseq_tpu.hub.loading import THEIR_SPARES
from fairseq_tpu.hub.table import is_weight, listed
from fairseq_tpu.hub.tokenizer_files import MODEL
from fairseq_tpu.hub.writing import model_folder, new_checkpoint
from fairseq_tpu.saving import storage

_WEIGHT_FILES = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
"""In the order in which transformers looks for them."""
_SINES = "embed_positions.weights"
"""Old versions of transformers saved this table, which both sides compute."""


def _source(name: str) -> str:
    path = Path(name)
    if not path.exists():
        if name.startswith((".", "/")) or name.count("/") > 1:
            raise UsageError(f"{name} does not exist; give a folder, or a name such as org/model")
        return name
    folder = path if path.is_dir() else path.parent
    loaded = next((file_name for file_name in _WEIGHT_FILES if (folder / file_name).exists()), None)
    if not path.is_dir() and path.name not in ("config.json", loaded):
        raise UsageError(
            f"transformers loads a folder, and would not take {path.name} from {folder}; put the "
            "weights in a folder of their own as model.safetensors, beside a config.json"
        )
    if not (folder / "config.json").exists():
        raise UsageError(f"{folder} has no config.json, which transformers saves with a model")
    return str(folder)


def _snapshot(name: str, revision: str) -> Path:
    """The folder with that revision's small files. Its name is the commit's."""
    if Path(name).exists():
        raise UsageError(f"--revision is for a name on the hub, and {name} is a folder; drop it")
    small = ["*.json", "*.model", "*.txt", OUR_SPARES]
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=small)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot get --revision {revision} of {name}: {error}") from None
    return Path(folder)


def _choose(name: str) -> Bridge:
    config, _ = transformers.PreTrainedConfig.get_config_dict(name)
    for key in ("auto_map", "quantization_config"):
        if config.get(key):
            raise UsageError(
                f"the config.json of {name} has {key}; only plain weights of transformers' own "
                "classes are imported, and a model's own code is never run"
            )
    importing = (bridge for bridge in bridges() if bridge.imports)
    types = {bridge: bridge.their_class.config_class.model_type for bridge in importing}
    fitting = [bridge for bridge, kind in types.items() if kind == config.get("model_type")]
    if not fitting:
        raise UsageError(
            f"{name} has the model_type {config.get('model_type')!r}; those that can be imported "
            f"are {listed(set(types.values()))}"
        )
    named = config.get("architectures") or ()
    return next((bridge for bridge in fitting if bridge.architecture in named), fitting[0])


def _load(bridge: Bridge, name: str, commit: str | None) -> tuple[Any, Weights]:
    """Their model, and the weights in its files that it does not use."""
    try:
        model, found = bridge.their_class.from_pretrained(
            name,
            revision=commit,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except pickle.UnpicklingError:
        raise UsageError(
            f"the weights of {name} are damaged, a Git LFS pointer, or more than plain tensors; "
            "download them again"
        ) from None
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise UsageError(f"transformers cannot load {name}: {error}") from None
    if misshapen := [key for key, *_ in found["mismatched_keys"]]:
        raise UsageError(f"in {name}, config.json gives other shapes than {listed(misshapen)} have")
    prefix, table = f"{model.base_model_prefix}.", bridge.table
    unexpected = (key for key in found["unexpected_keys"] if not key.endswith(_SINES))
    unused = {prefix + key.removeprefix(prefix): key for key in unexpected}
    if strays := [key for full, key in unused.items() if not table.is_only_theirs(full)]:
        raise UsageError(f"{name} has weights with no counterpart in fairseq: {listed(strays)}")
    missing = found["missing_keys"]
    needed = [key for key in missing if key.startswith(prefix) and "masked_spec" not in key]
    if needed:
        raise UsageError(f"{name} lacks weights that its config.json needs: {listed(needed)}")
    if missing:
        print(f"{name} lacks {listed(missing)}; they get random values, and need training")
    if not unused:
        return model, {}
    base = transformers.AutoModel.from_pretrained(name, revision=commit).state_dict()
    return model, {key: base[key.removeprefix(prefix)] for key in unused}


def _filled(bridge: Bridge, job: Incoming, model: Any) -> Weights:
    state, used, filled, fresh = model.state_dict(), set(), set(), []
    for name, weight in list(state.items()):
        theirs = job.weights.get(bridge.table.their_name(name) or "")
        if not is_weight(name):
            if name.endswith(("_weight", "_bias")):
                del state[name]
        elif theirs is not None:
            weight.copy_(theirs)
            used.add(theirs.data_ptr())
            filled.add(weight.data_ptr())
        elif weight.data_ptr() in filled:  # It is tied to an earlier one.
            continue
        elif name in job.our_spares and job.our_spares[name].shape == weight.shape:
            weight.copy_(job.our_spares[name])
        elif bridge.table.is_only_ours(name):
            fresh += [name] * bool(weight.numel())
        else:
            raise UsageError(f"{job.name} has no counterpart of fairseq's weight {name}")
    if left := [name for name, theirs in job.weights.items() if theirs.data_ptr() not in used]:
        raise UsageError(f"{job.name} has weights with no counterpart in fairseq: {listed(left)}")
    if fresh:
        print(f"fairseq's model also has {listed(fresh)}; they get random values")
    return state


def import_model(name: str, out: Path, revision: str | None = None) -> None:
    with model_folder(out, "model") as (folder, description):
        name = _source(name)
        snapshot = _snapshot(name, revision) if revision else None
        source = str(snapshot or name)
        bridge = _choose(source)
        theirs, unused = _load(bridge, name, snapshot.name if snapshot else None)
        path = cached_file(source, OUR_SPARES, _raise_exceptions_for_missing_entries=False)
        our_spares = safetensors.torch.load_file(path) if path else {}
        job = Incoming(source, theirs, theirs.state_dict(), our_spares, folder, description)
        cfg = bridge.bring_in(job)
        task = tasks.setup_task(cfg.task)
        model = task.build_model(cfg.model)
        weights = _filled(bridge, job, model)
        bridge.check(model, theirs)
        if unused:
            print(f"fairseq has no use for {listed(unused)}; {MODEL} keeps them for an export")
        spares = {key: value.clone() for key, value in (job.their_spares | unused).items()}
        state = new_checkpoint(cfg, weights, task, folder, out)
        state["extra_state"][THEIR_SPARES] = {"version": SPARE_VERSION, "weights": spares}
        bridge.finish_import(job, state, task)
        storage.save(str(folder / MODEL), state)
    print(f"wrote {out / MODEL}" + (f", from commit {snapshot.name}" if snapshot else ""))
    for purpose, words in job.advice.items():
        flags = shlex.join(word.replace(str(folder), str(out)) for word in words)
        print(f"{purpose}:\n  {flags}")
