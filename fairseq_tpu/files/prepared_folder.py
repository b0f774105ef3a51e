"""Write a prepared folder whole or not at all."""

import json
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from fairseq_tpu.errors import UsageError, require_known_version

FORMAT_VERSION = 1
DESCRIPTION = "fairseq_tpu.json"
_REMOVE_LATER = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'


def _exit(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


@contextmanager
def _scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """A shell removes it once we write a line or die, so not even an abort leaves it behind."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{name}.", dir=parent))
    remover = subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_LATER, scratch], stdin=subprocess.PIPE, start_new_session=True
    )
    # Unwinding also stops our children, and has the folder gone by the time that we exit.
    previous = signal.signal(signal.SIGTERM, _exit)
    try:
        yield scratch
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
        remover.communicate(b"\n")


@contextmanager
def new_folder(out: Path, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a scratch folder that becomes `out`, and the description that is stored in it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} exists and is not empty; remove it, or name another folder")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder stays: it may be a mount point, or someone's working directory.
    with _scratch_folder(out if out.exists() else out.parent, out.name) as scratch:
        folder, description = scratch / out.name, {"version": FORMAT_VERSION, "kind": kind}
        try:
            folder.mkdir()
            yield folder, description
            (folder / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")
        except OSError as error:
            # A failed write names no file, and the scratch folder's name would tell nothing.
            if error.errno and str(error.filename or scratch).startswith(str(scratch)):
                raise UsageError(f"cannot write {out}: {error.strerror}") from None
            raise
        if out.exists():
            for path in list(folder.iterdir()):
                path.rename(out / path.name)
        else:
            folder.rename(out)


def read_description(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.exists():
        raise UsageError(f"{path} does not exist; make {folder} with `fairseq-tpu prepare {kind}`")
    description = json.loads(path.read_text())
    require_known_version(description, FORMAT_VERSION, folder)
    if description["kind"] != kind:
        raise UsageError(f"{folder} holds {description['kind']} data, not {kind} data")
    return description
