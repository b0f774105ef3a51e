"""One run at a time writes to a save dir, and a killed run keeps no other out."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import storage

logger = logging.getLogger(__name__)

VERSION = 1
BEAT_SECONDS = 5.0
_MISSED_BEATS = 4


def _holder() -> dict[str, Any]:
    return {"version": VERSION, "holder": f"process {os.getpid()} on {socket.gethostname()}"}


def _in_use(path: str, content: bytes | None) -> UsageError:
    holder = json.loads(content or "{}").get("holder", "starting now")
    return UsageError(
        f"another run ({holder}) is saving to {os.path.dirname(path)}; "
        "stop it, or give this one a --save-dir of its own"
    )


class Lock:
    """That of a run which saves nothing."""

    def confirm(self) -> None:
        """Raises if another run has taken over."""

    def release(self) -> None:
        pass


class _DiskLock(Lock):
    """The kernel drops it with the process. Unlike with flock, forked workers do not inherit it."""

    def __init__(self, path: str) -> None:
        self._path = path
        while True:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (open for the whole run)
            self._take()
            with contextlib.suppress(FileNotFoundError):  # Its last holder may have removed it.
                if os.path.samestat(os.fstat(self._file.fileno()), os.stat(path)):
                    break
        self._file.truncate(0)
        self._file.write(json.dumps(_holder()).encode())

    def _take(self) -> None:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.seek(0)
                raise _in_use(self._path, self._file.read()) from None
            logger.warning("cannot lock %s (%s); start no second run there", self._path, error)

    def release(self) -> None:
        with self._file, contextlib.suppress(OSError):
            os.remove(self._path)


class _Lease(Lock):
    """A remote store has no locks. The holder keeps rewriting a file; a silent one is dead."""

    def __init__(self, path: str) -> None:
        self._path, self._token = path, uuid.uuid4().hex
        if found := self._read():
            seconds = _MISSED_BEATS * BEAT_SECONDS
            logger.info("watching %s for %g s, to see whether its run is alive", path, seconds)
            for _ in range(4 * _MISSED_BEATS):
                time.sleep(BEAT_SECONDS / 4)
                if (now := self._read()) is None:
                    break
                if now != found:
                    raise _in_use(path, now)
        self._write()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def _read(self, patient: bool = True) -> bytes | None:
        try:
            return storage.ask(self._path, lambda system, name: system.cat_file(name), patient)
        except FileNotFoundError:
            return None

    def _write(self, patient: bool = True) -> None:
        content = json.dumps({**_holder(), "token": self._token, "time": time.time()}).encode()
        storage.ask(self._path, lambda system, name: system.pipe_file(name, content), patient)

    def confirm(self, patient: bool = True) -> None:
        if (found := self._read(patient)) and self._token.encode() not in found:
            raise _in_use(self._path, found)

    def _renew(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(UsageError, OSError):  # The next save reports either.
                self.confirm(patient=False)
                self._write(patient=False)

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(UsageError, OSError):
            self.confirm(patient=False)
            storage.ask(self._path, lambda system, name: system.rm_file(name), patient=False)


def lock_save_dir(save_dir: str, suffix: str) -> Lock:
    """Runs with different --checkpoint-suffix share no file, and so may share the folder."""
    storage.check_writable(save_dir)
    path = os.path.join(save_dir, f".lock{suffix}")
    local = storage.on_disk(path)
    return _DiskLock(local) if local else _Lease(path)
