"""Compiled graphs on a disk or in a bucket, so that a second start compiles nothing.

JAX's own cache is written by a pod's first host alone, and so would leave the others to compile.
An entry is its format's name, a digest of its key and content, and the compressed executable.
"""

import contextlib
import hashlib
import logging
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage

logger = logging.getLogger(__name__)

MOST_BYTES = 10 * 2**30
_FORMAT = b"fairseq_tpu graph 1\n"
_ENTRY = re.compile(r"\.?[0-9a-f]{64}\.graph(\.partial)?")


def _compiler(devices: Sequence[Any]) -> list[Any]:
    """All that a compile depends on besides its module."""
    client = devices[0].client
    facts = [jax.__version__, jax.lib.__version__, client.platform, client.platform_version]
    facts += [(x.id, x.process_index, x.device_kind, getattr(x, "coords", ())) for x in devices]
    facts += [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_MEGACORE")]
    facts += sorted(x for x in os.environ.items() if x[0].startswith("JAX_"))
    if client.platform == "cpu":
        facts += re.findall(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
    return facts


class CompileCache:
    def __init__(self, folder: str) -> None:
        self.folder, self._on_disk = folder, storage.on_disk(folder)
        self._warned = False

    @classmethod
    def open(cls, folder: str | None) -> "CompileCache | None":
        """Whoever can write an entry can run code in this process, so nobody else may."""
        if folder == "off":
            return None
        cache = cls(folder or os.path.join(storage.cache_folder(), "graphs"))
        if cache._on_disk:
            with cache.forgiving():
                os.makedirs(cache._on_disk, 0o700, exist_ok=True)
                found = os.stat(cache._on_disk)
                if found.st_uid != os.geteuid() or found.st_mode & 0o022:
                    logger.warning(
                        "others can write to the compile cache %s, so it is not used; make it "
                        "your own with mode 700, or name another --compile-cache",
                        cache.folder,
                    )
                    return None
                return cache
            return None
        return cache

    @contextlib.contextmanager
    def forgiving(self) -> Any:
        """A cache that fails costs only a compile."""
        try:
            yield
        except FileNotFoundError:
            pass
        except (OSError, UsageError, ValueError, jax.errors.JaxRuntimeError) as error:
            if not self._warned:
                logger.warning("the next start will compile again (%s); see --compile-cache", error)
            self._warned = True

    def entry_for(self, lowered: Any, devices: Sequence[Any]) -> "Entry":
        digest = hashlib.sha256(_FORMAT + repr(_compiler(devices)).encode())
        digest.update(lowered.as_text().encode())
        return Entry(self, digest.hexdigest(), lowered, devices)

    def read(self, key: str) -> bytes | None:
        path = os.path.join(self.folder, f"{key}.graph")
        with self.forgiving():
            stored = storage.ask(path, lambda system, name: system.cat_file(name), patient=False)
            digest, content = stored[len(_FORMAT) :][:32], stored[len(_FORMAT) + 32 :]
            if stored.startswith(_FORMAT) and digest == _digest(key, content):
                if self._on_disk:
                    with contextlib.suppress(OSError):
                        os.utime(storage.local_path(path))  # So that it is among the last to go.
                return zlib.decompress(content)
            logger.warning("%s is damaged, and is compiled again", path)
        return None

    def write(self, key: str, executable: bytes) -> None:
        content, path = zlib.compress(executable, 1), os.path.join(self.folder, f"{key}.graph")
        with self.forgiving():
            stored = _FORMAT + _digest(key, content) + content
            storage.write(path, lambda file: file.write(stored), patient=False)
            if self._on_disk:
                os.chmod(storage.local_path(path), 0o600)
            storage.ask(self.folder, _prune, patient=False)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _prune(system: Any, folder: str) -> None:
    """Those that were used longest ago go first; in a bucket, those that were written first."""
    listed = system.ls(folder, detail=True)
    entries = [x for x in listed if _ENTRY.fullmatch(os.path.basename(x["name"]))]
    room = MOST_BYTES
    for entry in sorted(entries, key=lambda x: x.get("mtime") or x.get("created"), reverse=True):
        if (room := room - entry["size"]) < 0:
            system.rm_file(entry["name"])


@dataclass
class Entry:
    cache: CompileCache
    key: str
    lowered: Any
    devices: Sequence[Any]

    def load(self) -> Any:
        if (executable := self.cache.read(self.key)) is None:
            return None
        structures = self.lowered.in_tree, self.lowered.out_tree
        try:
            return serialize_executable.deserialize_and_load(
                executable, *structures, execution_devices=self.devices
            )
        except jax.errors.JaxRuntimeError as error:
            logger.warning("a graph of the compile cache does not load: %s", error)
            return None

    def store(self, compiled: Any) -> None:
        with self.cache.forgiving():
            self.cache.write(self.key, serialize_executable.serialize(compiled)[0])
