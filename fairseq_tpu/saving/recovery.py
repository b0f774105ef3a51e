"""Choose the checkpoint to resume from, when the last one is damaged or missing."""

import logging
import os
import re
import zipfile

from fairseq import checkpoint_utils

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage

logger = logging.getLogger(__name__)


def is_whole(path: str) -> bool:
    """torch does not verify the checksums in its files, so a changed byte would load."""
    with storage.reading(path) as file:
        if file.read(2) == b"\x80\x02":
            return True  # The format before torch 1.6, which has none.
        try:
            return zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            return False


def _numbered(folder: str, suffix: str) -> list[str]:
    """Newest first. An epoch's own checkpoint comes after those within it."""
    pattern = re.compile(rf"checkpoint(?:([0-9]+)|_([0-9]+)_([0-9]+)){re.escape(suffix)}\.pt")
    found = filter(None, map(pattern.fullmatch, storage.names_in(folder)))
    order = sorted(((int(m[1] or m[2]), float(m[3] or "inf"), m[0]) for m in found), reverse=True)
    return [os.path.join(folder, name) for *_, name in order]


def _updates(path: str) -> int:
    return checkpoint_utils.load_checkpoint_to_cpu(path)["optimizer_history"][-1]["num_updates"]


def resumable(path: str, save_dir: str, suffix: str) -> str:
    """A fresh start would overwrite the checkpoints in `save_dir`, so it needs there to be none."""
    exists = storage.exists(path)
    if exists and is_whole(path):
        return path
    problem = "is damaged" if exists else "does not exist"
    if os.path.normpath(path) != os.path.normpath(
        os.path.join(save_dir, f"checkpoint_last{suffix}.pt")
    ):
        raise UsageError(f"{path} {problem}; copy it again, or name another checkpoint")
    best = os.path.join(save_dir, f"checkpoint_best{suffix}.pt")
    candidates = [next(filter(is_whole, _numbered(save_dir, suffix)), None)]
    candidates.append(best if storage.exists(best) and is_whole(best) else None)
    newest = max(filter(None, candidates), key=_updates, default=None)
    if newest is not None:
        logger.warning(
            "%s %s; going on from %s, the newest good checkpoint. To start afresh, use "
            "an empty --save-dir.",
            path,
            problem,
            newest,
        )
    elif exists:
        raise UsageError(
            f"{path} is damaged, and {save_dir} has no other checkpoint; to start afresh, remove it"
        )
    return newest or path
