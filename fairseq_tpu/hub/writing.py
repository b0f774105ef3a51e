"""The folder that a conversion writes, and the checkpoint in it."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.saving import dictionaries
from fairseq_tpu.saving.contents import plain_config


@contextmanager
def model_folder(out: Path, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    with new_folder(out, kind) as (folder, description):
        try:
            yield folder, description
        except (UsageError, OSError):
            raise
        except Exception as error:
            # safetensors and tokenizers have the system's error only in the text of their own.
            if found := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise


def _moved(node: Any, old: str, new: str) -> Any:
    if isinstance(node, Namespace):
        return Namespace(**_moved(vars(node), old, new))
    if isinstance(node, dict):
        return {key: _moved(value, old, new) for key, value in node.items()}
    return node.replace(old, new) if isinstance(node, str) else node


def new_checkpoint(
    cfg: Any, weights: dict[str, Any], task: Any, folder: Path, out: Path
) -> dict[str, Any]:
    """A stock checkpoint before any update. `cfg` names files in `folder`, which becomes `out`."""
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    return {
        "args": None,
        "cfg": _moved(plain_config(cfg), str(folder), str(out.resolve())),
        "model": weights,
        "optimizer_history": [{**history, "num_updates": 0}],
        "extra_state": {
            "train_iterator": {"epoch": 1, "iterations_in_epoch": 0},
            dictionaries.KEY: dictionaries.digests(task),
        },
    }
