"""Files on a disk or under an fsspec URL. A name appears only once its content is complete."""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from fairseq_tpu.errors import UsageError

logger = logging.getLogger(__name__)

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback, and then raises.

T = TypeVar("T")

OUTAGE_SECONDS = 600
"""How long a remote store may fail before we give up."""


class StoreError(UsageError):
    """A remote store has refused a request, or stayed out of reach."""


def _locate(path: str) -> tuple[Any, str]:
    # gcsfs would open a gRPC channel, which does not survive the loader's forks: grpc issue 32992.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    try:
        system, name = fsspec.core.url_to_fs(
            path if "://" in path else "file://" + os.path.abspath(path)
        )
    except (ImportError, ValueError) as error:
        fix = "install the `gcs` extra" if path.startswith(("gs:", "gcs:")) else error
        raise UsageError(f"cannot open {path}: {fix}") from None
    system.invalidate_cache()
    return system, name


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "fairseq_tpu")


def on_disk(path: str) -> str | None:
    """The absolute path, unless it is a remote URL."""
    system, name = _locate(path)
    return name if isinstance(system, LocalFileSystem) else None


def same_file(path: str, other: str) -> bool:
    return _locate(path) == _locate(other)


def _may_pass(error: Exception) -> bool:
    if isinstance(status := getattr(error, "code", None), int):
        return status >= 500 or status in (408, 429)
    # gcsfs reports a 403 as a bare OSError, and a 400 as a ValueError.
    return type(error) is not OSError and not isinstance(error, PermissionError | ValueError)


def ask(path: str, request: Callable[[Any, str], T], patient: bool = True) -> T:
    """`request(file system, name)`, repeated through a remote store's outage if `patient`."""
    began, pause = time.monotonic(), 1
    while True:
        system, name = _locate(path)
        try:
            return request(system, name)
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:  # Each store's library has its own, and few are an OSError.
            if isinstance(system, LocalFileSystem):
                raise
            problem = f"{path}: {error or type(error).__name__}"
            if not (patient and _may_pass(error) and time.monotonic() - began < OUTAGE_SECONDS):
                raise StoreError(f"{problem}; check the URL, credentials and network") from None
            logger.warning("%s; trying again in %d s", problem, pause)
        time.sleep(pause)
        pause = min(2 * pause, 30)


def exists(path: str) -> bool:
    try:
        ask(path, lambda system, name: system.info(name))  # `exists` may take an outage for a no.
    except FileNotFoundError:
        return False
    return True


def names_in(folder: str) -> list[str]:
    try:
        found = ask(folder, lambda system, name: system.ls(name, detail=False))
    except FileNotFoundError:
        return []
    return [path.rstrip("/").rpartition("/")[2] for path in found]


def make_folder(folder: str) -> None:
    if not _is_bucket(_locate(folder)[0]):  # It has no folders, and gcsfs would create the bucket.
        ask(folder, lambda system, name: system.makedirs(name, exist_ok=True), patient=False)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # As when the answer to a first try was lost.
        ask(path, lambda system, name: system.rm_file(name))


def _is_bucket(system: Any) -> bool:
    return "gs" in system.protocol


def _create(path: str, fill: Callable[[Any, str], None], patient: bool = True) -> None:
    """`fill(file system, name)` makes the content, which appears as `path` once it is complete."""

    def request(system: Any, name: str) -> None:
        if _is_bucket(system):  # An object appears whole by itself.
            return fill(system, name)
        # What a killed run leaves, the resumed one overwrites when it comes to the same name.
        folder, _, base = name.rpartition("/")
        partial = f"{folder}/.{base}.partial"
        try:
            fill(system, partial)
            system.mv(partial, name)
        except BaseException:
            with contextlib.suppress(OSError):
                system.rm_file(partial)
            raise

    ask(path, request, patient)


def write(path: str, dump: Callable[[IO[bytes]], object], patient: bool = True) -> None:
    def to_disk(system: Any, name: str) -> None:
        with open(name, "wb") as file:
            dump(file)
            file.flush()
            os.fsync(file.fileno())

    if on_disk(path):
        return _create(path, to_disk)
    # From a file, an upload goes in large pieces, and can be tried again.
    with tempfile.NamedTemporaryFile() as spool:
        dump(spool)
        spool.flush()
        _create(path, lambda system, name: system.put_file(spool.name, name), patient)


def save(path: str, state: dict[str, Any]) -> None:
    try:
        write(path, functools.partial(torch.save, state))
    except (OSError, RuntimeError) as error:
        # torch hides a failed write behind an error about the file's length.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), path) from None


def copy(source: str, target: str) -> bool:
    if original := on_disk(source):
        # No hard link: damage to one name must leave the others to fall back on.
        with open(original, "rb") as content:
            write(target, lambda file: shutil.copyfileobj(content, file, 2**24))
    else:
        _create(target, lambda system, name: system.cp_file(_locate(source)[1], name))
    return True


def move(source: str, target: str) -> None:
    if on_disk(source):
        os.rename(_locate(source)[1], _locate(target)[1])
    else:
        copy(source, target)
        remove(source)


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


@functools.lru_cache(maxsize=1)
def _download(path: str, version: str) -> str:
    download = os.path.join(_downloads().name, "checkpoint.pt")
    ask(path, lambda system, name: system.get_file(name, download))
    return download


def local_path(path: str) -> str:
    """For a remote file, a copy that lasts until another is asked for."""
    return on_disk(path) or _download(path, ask(path, lambda system, name: system.ukey(name)))


def through_storage(path_manager: type) -> type:
    methods: dict[str, Callable[..., Any]] = {
        "exists": exists,
        "isfile": exists,
        "ls": names_in,
        "rm": remove,
        "copy": lambda source, target, overwrite: copy(source, target),
        "get_local_path": local_path,
        "path_requires_pathmanager": lambda path: False,
    }
    return type("Storage", (path_manager,), {name: staticmethod(f) for name, f in methods.items()})


def check_writable(save_dir: str) -> None:
    def write_and_remove(system: Any, name: str) -> None:
        system.pipe_file(name, b"")
        system.rm_file(name)

    try:
        make_folder(save_dir)
        ask(os.path.join(save_dir, f".writable-{os.getpid()}"), write_and_remove, patient=False)
    except (OSError, StoreError) as error:
        raise UsageError(f"cannot write to --save-dir {save_dir}: {error}") from None


def checking_save_dir(verify: Callable[[str], None]) -> Callable[[str], None]:
    return functools.wraps(verify)(lambda save_dir: check_writable(save_dir))
