"""Keep what a scan of some files has found, for as long as they do not change."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fairseq_tpu.saving.storage import cache_folder

VERSION = 1


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(files: Iterable[Path], question: Any, scan: Callable[[], Any]) -> Any:
    """The answer of `scan`, which is plain data. A cache that cannot be used only costs time."""
    stamps = sorted(map(_stamp, files))
    # Named without the times, so that changed files overwrite their entry.
    key = json.dumps([[stamp[0] for stamp in stamps], question], sort_keys=True, default=str)
    entry = Path(cache_folder(), f"{hashlib.sha256(key.encode()).hexdigest()}.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(entry.read_text())
        if stored["version"] == VERSION and stored["files"] == stamps:
            return stored["answer"]
    answer = scan()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = entry.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps({"version": VERSION, "files": stamps, "answer": answer}))
        draft.replace(entry)
    return answer
