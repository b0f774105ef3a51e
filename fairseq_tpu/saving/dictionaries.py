"""Which dictionaries a checkpoint was trained with, since weights know a token only by its place.

Whatever writes a checkpoint sets `state["extra_state"][KEY] = digests(task)`, and whatever reads
one calls `require_same`.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary

from fairseq_tpu.errors import Refusal, UsageError, require_known_version, without_traceback
from fairseq_tpu.patches import replaced

KEY, VERSION = "fairseq_tpu_dictionaries", 1

_SIDES = {"source": "source_dictionary", "target": "target_dictionary"}
_ROLES = {**_SIDES, "label": "label_dictionary", "unit": "dictionaries", "language": "dicts"}
_APPENDED = re.compile(r"<mask>|<unused\d*>|madeupword\d+|\[[\w:.-]+\]|__[\w:.-]+__")
"""What tasks put after the words of a file: the mask, padding and language tags."""
_MISFIT = re.compile(
    r"size mismatch for \S*embed_tokens\.weight: .*?\[(\d+), (\d+)\].*?\[(\d+), \2\]"
)
"""torch's words for embeddings of the right width and another number."""


def _dictionaries(task: Any) -> dict[str, Dictionary]:
    found: dict[str, Any] = {}
    for role, attribute in _ROLES.items():
        try:
            held = getattr(task, attribute, None)
        except NotImplementedError:
            continue
        held = dict(enumerate(held)) if isinstance(held, list | tuple) else held
        found |= {f"{role} {k}": x for k, x in held.items()} if isinstance(held, Mapping) else {}
        found[role] = held
    return {role: held for role, held in found.items() if isinstance(held, Dictionary)}


def _digest(symbols: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(symbols).encode(errors="surrogatepass")).hexdigest()


def _describe(dictionary: Dictionary) -> dict[str, Any]:
    symbols = list(map(str, dictionary.symbols))
    words = len(symbols)
    while words and _APPENDED.fullmatch(symbols[words - 1]):
        words -= 1
    # Tasks spell one language's tag as [de] or as __de__.
    tags = [symbol.strip("[]_") for symbol in symbols[words:]]
    return {
        "size": len(symbols),
        "words": _digest(symbols[:words]),
        "tags": _digest(tags),
        "sorted_tags": _digest(sorted(tags)),
        "mask": dictionary.indices.get("<mask>"),
    }


def digests(task: Any) -> dict[str, Any]:
    found = _dictionaries(task)
    described = {id(x): _describe(x) for x in {id(x): x for x in found.values()}.values()}
    return {"version": VERSION, "roles": {role: described[id(x)] for role, x in found.items()}}


def stored_digests(state: dict[str, Any], path: str) -> dict[str, dict[str, Any]]:
    """By role. fairseq itself keeps the dictionaries of speech tasks, and no others."""
    task = SimpleNamespace(**(state.get("task_state") or {}))
    stored = state["extra_state"].get(KEY) or digests(task)
    require_known_version(stored, VERSION, path)
    return stored["roles"]


def _was_resized(state: dict[str, Any], stored_size: int, size: int) -> bool:
    """A script may have trimmed or grown the embeddings, and left the rest of the file alone."""
    rows = (len(x) for x in state["model"].values() if torch.is_tensor(x) and x.dim())
    return size != stored_size and stored_size not in rows


def _other_size(path: str, rows: int, size: int) -> str:
    return (
        f"{path} has embeddings for {rows:,} tokens, and this job's dictionary has {size:,}, with "
        "its language tags. Give the dictionary and the --langs or --lang-dict that the model had, "
        "or add languages and pieces to the model with `fairseq-tpu vocab`."
    )


def _fits_itself(task: Any, dictionary: Dictionary, rows: int) -> bool:
    """A task may add rows for its tags, and BART drops that of an unused `<mask>`."""
    without_mask = rows == len(dictionary) + 1 and "<mask>" not in dictionary
    return without_mask or hasattr(task, "adapt_checkpoint")


def require_same(state: dict[str, Any], task: Any, path: str, fine_tuning: bool = False) -> None:
    """Fine-tuning may have other classes or tags, or another number of units: it learns them."""
    stored = stored_digests(state, path)
    current = digests(task)["roles"] if stored else {}
    roles = [role for role in stored if role in current and not (fine_tuning and role == "label")]
    if any(role.startswith("language ") for role in roles):  # Any of those may be the source.
        roles = [role for role in roles if role not in _SIDES]
    for role in roles:
        old, new = stored[role], current[role]
        other_units = role.startswith("unit") and old["size"] != new["size"]
        if (fine_tuning and other_units) or _was_resized(state, old["size"], new["size"]):
            continue
        if old["words"] != new["words"]:
            folder = getattr(getattr(state.get("cfg"), "task", None), "data", None)
            raise UsageError(
                f"{path} was trained with another {role} dictionary ({old['size']:,} entries, "
                f"where this job's has {new['size']:,}), so its weights stand for other tokens. "
                f"Use the dictionary and tokenizer that it had{f' in {folder}' * bool(folder)}; "
                "`fairseq-tpu prepare --vocab-from` makes new data with those, and `fairseq-tpu "
                "vocab` adds pieces to a model."
                + " To train its weights on new tokens, add --new-dictionary."
                * (fine_tuning and old["size"] == new["size"])
            )
        resized = fine_tuning and old["size"] != new["size"]
        if resized and not _fits_itself(task, _dictionaries(task)[role], old["size"]):
            raise UsageError(
                f"{_other_size(path, old['size'], new['size'])} If your own code resizes the "
                "embeddings, add --new-dictionary."
            )
        if old.get("sorted_tags") == new["sorted_tags"] and old["mask"] != new["mask"]:
            raise UsageError(
                f"{path} has this job's language tags in other places of its {role} dictionary. "
                "If it comes from `fairseq-tpu vocab`, prepare the data again, with its folder as "
                "--vocab-from."
            )
        if old["tags"] != new["tags"] and old["size"] == new["size"] and not fine_tuning:
            raise UsageError(
                f"{path} was trained with other language tags in its {role} dictionary, or in "
                "another order; give the --langs, --lang-dict or --lang-pairs that it had"
            )


def checking_models(load_models: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_models)
    def checked(*args: Any, **kwargs: Any) -> Any:
        load, loaded = checkpoint_utils.load_checkpoint_to_cpu, []

        def noting(path: str, *args: Any, **kwargs: Any) -> Any:
            state = load(path, *args, **kwargs)
            # Only the shapes are needed, and an ensemble's files would not fit in memory twice.
            shapes = {k: x.to("meta") for k, x in state["model"].items() if torch.is_tensor(x)}
            loaded.append(({**state, "model": shapes, "last_optimizer_state": None}, path))
            return state

        try:
            with replaced(checkpoint_utils, "load_checkpoint_to_cpu", noting):
                models, cfg, task = load_models(*args, **kwargs)
        except RuntimeError as error:
            if not (loaded and (found := _MISFIT.search(str(error)))):
                raise
            raise Refusal(_other_size(loaded[-1][1], int(found[1]), int(found[3]))) from None
        with without_traceback():
            for state, path in loaded:
                require_same(state, task, path)
        return models, cfg, task

    return checked
