"""Files on a disk or under an fsspec URL. A name appears only once its content is complete."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import fsspec

from fairseq_tpu.errors import UsageError


def is_url(path: str) -> bool:
    return "://" in path


def _locate(path: str) -> tuple[Any, str]:
    try:
        system, name = fsspec.core.url_to_fs(
            path if is_url(path) else "file://" + os.path.abspath(path)
        )
    except (ImportError, ValueError) as error:
        fix = "install the `gcs` extra" if path.startswith(("gs:", "gcs:")) else error
        raise UsageError(f"cannot open {path}: {fix}") from None
    system.invalidate_cache()
    return system, name


def exists(path: str) -> bool:
    system, name = _locate(path)
    return system.exists(name)


def names_in(folder: str) -> list[str]:
    system, name = _locate(folder)
    found = system.ls(name, detail=False) if system.exists(name) else []
    return [path.rstrip("/").rpartition("/")[2] for path in found]


def make_folder(folder: str) -> None:
    system, name = _locate(folder)
    system.makedirs(name, exist_ok=True)


def remove(path: str) -> None:
    system, name = _locate(path)
    system.rm_file(name)


@contextlib.contextmanager
def reading(path: str) -> Iterator[IO[bytes]]:
    system, name = _locate(path)
    with system.open(name, "rb") as file:
        yield file


@contextlib.contextmanager
def _unfinished(path: str) -> Iterator[tuple[Any, str]]:
    system, name = _locate(path)
    # What a killed run leaves behind, the resumed one overwrites when it comes to the same name.
    folder, _, base = name.rpartition("/")
    partial = f"{folder}/.{base}.partial"
    try:
        yield system, partial
        if is_url(path):
            system.mv(partial, name)
        else:
            os.replace(partial, name)
    except BaseException:
        with contextlib.suppress(OSError):
            system.rm_file(partial)
        raise


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    with _unfinished(path) as (system, partial), system.open(partial, "wb") as file:
        yield file
        if not is_url(path):
            file.flush()
            os.fsync(file.fileno())


def copy(source: str, target: str) -> bool:
    if is_url(target):
        with _unfinished(target) as (system, partial):
            system.cp_file(_locate(source)[1], partial)
    else:
        # No hard link: damage to one name must leave the others to fall back on.
        with reading(source) as original, writing(target) as file:
            shutil.copyfileobj(original, file, 2**24)
    return True


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def local_path(path: str) -> str:
    """For a URL, a copy that lasts until the next call."""
    if not is_url(path):
        return path
    system, name = _locate(path)
    download = os.path.join(_downloads().name, "checkpoint.pt")
    system.get_file(name, download)
    return download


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


def checking_save_dir(verify: Callable[[str], None]) -> Callable[[str], None]:
    def check(save_dir: str) -> None:
        probe = os.path.join(save_dir, ".writable")
        try:
            make_folder(save_dir)
            with writing(probe):
                pass
            remove(probe)
        except OSError as error:
            raise UsageError(f"cannot write to --save-dir {save_dir}: {error}") from None

    return functools.wraps(verify)(check)
