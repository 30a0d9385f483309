"""Makes sure that a folder has at most one live owner.

The kernel's file lock ends with its holder, however that dies. But some shared file systems have
no locks, or only within a machine, so the owner also writes a heartbeat that others can watch.
"""

import errno
import fcntl
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from twinstep.errors import UsageError
from twinstep.terminal import pasteable

BEAT_SECONDS = 2.0
_MISSED_BEATS = 5
_STALE_SECONDS = 60.0
_RECORD_BYTES = 400
LOCK_NAME = ".lock"


class Busy(UsageError):
    def __init__(self, folder: Path, owner: dict[str, Any]) -> None:
        self.owner = owner
        super().__init__(
            f"{pasteable(folder)} is in use by process {owner.get('pid', '?')} on "
            f"{owner.get('host', '?')}. Wait for it, or end it: twinstep cancel {pasteable(folder)}"
        )


class Lock:
    def __init__(self, folder: Path, patience: float = 2.0) -> None:
        """Takes the seconds to wait for the lock, in which a killed owner can finish dying."""
        self._folder, self._patience = folder, patience
        self._record = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "id": secrets.token_hex(8),
        }
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self.descriptor = os.open(self._folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            locked, owner = self._take_file_lock(), self._read()
            elsewhere = owner.get("host") != self._record["host"]
            if owner and (elsewhere or not locked) and self._changes(owner):
                raise Busy(self._folder, owner)
            self._write()
        except BaseException:
            os.close(self.descriptor)
            raise
        self._heart.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._released.set()
        self._heart.join()
        os.ftruncate(self.descriptor, 0)
        os.close(self.descriptor)

    def _take_file_lock(self) -> bool:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return False
                if time.monotonic() >= deadline:
                    raise Busy(self._folder, self._read()) from None
                time.sleep(0.05)

    def _changes(self, seen: dict[str, Any]) -> bool:
        """Watches for a heartbeat, since the clocks of two machines cannot be compared."""
        deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
            if (now := self._read()) != seen:
                return bool(now)
        return False

    def _read(self) -> dict[str, Any]:
        try:
            # Opened anew each time, which is what makes NFS fetch it again.
            return dict(json.loads((self._folder / LOCK_NAME).read_bytes()))
        except (OSError, ValueError):
            return {}

    def _write(self) -> None:
        record = json.dumps(self._record | {"beat": time.time()})
        os.pwrite(self.descriptor, record.encode().ljust(_RECORD_BYTES), 0)
        os.fsync(self.descriptor)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            if self._read().get("id") not in (None, self._record["id"]):
                print(f"Another process took over {self._folder}.", file=sys.stderr, flush=True)
                os._exit(1)
            try:
                self._write()
            except OSError:
                continue  # a full or absent disk is for the run's own writes to report


def live_owner(folder: Path) -> dict[str, Any] | None:
    """Returns the `host` and `pid` of the process that holds a folder, if one does."""
    if not (folder / LOCK_NAME).exists():
        return None
    try:
        with Lock(folder, patience=0.3):
            return None
    except Busy as busy:
        return busy.owner


def seems_held(folder: Path) -> bool:
    """Guesses whether a folder is held, without writing or waiting.

    It trusts another machine's clock to within a minute.
    """
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            owner = json.loads(file.read())
            if owner["host"] == socket.gethostname():
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False
                except OSError as error:
                    if error.errno in (errno.EAGAIN, errno.EACCES):
                        return True
            latest = max(owner["beat"], os.fstat(file.fileno()).st_mtime)
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(time.time() - latest < _STALE_SECONDS)
