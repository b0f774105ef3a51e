"""`fairseq-tpu export`."""

from pathlib import Path
from typing import Any

import safetensors.torch

from fairseq_tpu.errors import UsageError, require_known_version
from fairseq_tpu.hub.bridge import (
    OUR_SPARES,
    SPARE_VERSION,
    Bridge,
    Outgoing,
    TokenizerFlags,
    Weights,
    bridges,
)
from fairseq_tpu.hub.heads import with_usual_head
from fairseq_tpu.hub.loading import THEIR_SPARES, load_model, name_of
from fairseq_tpu.hub.table import is_weight, listed
from fairseq_tpu.hub.writing import model_folder


def _load(
    checkpoint: str, data: Path | None, user_dir: str | None, flags: TokenizerFlags
) -> Outgoing:
    loaded = load_model(checkpoint, data, user_dir, (flags.source_lang, flags.target_lang))
    spares = loaded.extra_state.get(THEIR_SPARES)
    if spares:
        require_known_version(spares, SPARE_VERSION, checkpoint)
    imported = spares["weights"] if spares else {}
    return Outgoing(
        loaded.model, loaded.task, loaded.cfg, flags, loaded.folders, spares is not None, imported
    )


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


def export_model(
    checkpoint: str, out: Path, data: Path | None, user_dir: str | None, flags: TokenizerFlags
) -> None:
    with model_folder(out, "export") as (folder, _):
        job = _load(checkpoint, data, user_dir, flags)
        bridge = next((candidate for candidate in bridges() if candidate.fits(job)), None)
        if bridge is None:
            raise UsageError(f"--arch {name_of(job.cfg.model)} has no counterpart in transformers")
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
