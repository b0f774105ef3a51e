"""Write a prepared folder whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError

FORMAT_VERSION = 1
DESCRIPTION = "fairseq_tpu.json"


@contextmanager
def new_folder(out: Path, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a scratch folder that becomes `out`, and the description that is stored in it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} exists and is not empty; remove it, or name another folder")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.parent))
    try:
        folder, description = scratch / out.name, {"version": FORMAT_VERSION, "kind": kind}
        folder.mkdir()
        yield folder, description
        (folder / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")
        if out.exists():  # It may be a mount point, or someone's working directory.
            for path in folder.iterdir():
                shutil.move(path, out)
        else:
            folder.rename(out)
    finally:
        shutil.rmtree(scratch)


def read_description(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.exists():
        raise UsageError(f"{path} does not exist; make {folder} with `fairseq-tpu prepare {kind}`")
    description = json.loads(path.read_text())
    if description["version"] > FORMAT_VERSION:
        raise UsageError(f"{folder} was prepared by a newer fairseq_tpu; upgrade to read it")
    if description["kind"] != kind:
        raise UsageError(f"{folder} holds {description['kind']} data, not {kind} data")
    return description
