"""Reads tar shards from start to end, in windows of whole samples."""

import contextlib
import gzip
import hashlib
import tarfile
import threading
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from twinstep.config.validation import is_url
from twinstep.data import remote
from twinstep.data.images.captioned.fields import Fields, is_json, key_of, stem_of
from twinstep.data.images.decoding import MAX_FILE_BYTES
from twinstep.data.lanes import Window
from twinstep.errors import UsageError

_LEAST_BYTES = 4096
"""Sets what a smaller member counts as in a window, since its header takes time to read."""
_BROKEN = tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    picture: bytes | None
    caption: bytes | None
    in_json: bool

    @property
    def picture_hash(self) -> int:
        return int.from_bytes(hashlib.sha256(self.picture or b"").digest()[:8], "little")


@dataclass(frozen=True)
class TarShards:
    """Is the `ShardReader` of WebDataset shards."""

    locations: Sequence[str]
    sizes: Sequence[int]
    fields: Fields
    window_bytes: int
    retries: int
    held_out: frozenset[int] = frozenset()
    """Holds the hashes of the held-out pictures. A sample with one of them is left out."""

    def __len__(self) -> int:
        return len(self.locations)

    def windows(
        self, shard: int, start: int, closing: threading.Event
    ) -> Generator[Window, None, None]:
        location, is_first = self.locations[shard], not start
        members: dict[str, bytes | None] = {}
        filled, damage = 0, None
        try:
            with self._opened(shard, closing) as file:
                for member, content in self._members(file, start):
                    if filled >= self.window_bytes and _begins_sample(member.name, members):
                        yield self._window(location, start, members)
                        start, members, filled, is_first = member.offset, {}, 0, False
                    # A link leads to an earlier member or nowhere, never out of the shard.
                    members[member.name] = (
                        members.get(member.linkname) if member.islnk() else content
                    )
                    filled += max(member.size, _LEAST_BYTES)
        except _BROKEN as error:
            damage = f"{location} is not a whole tar file ({error})."
        except FileNotFoundError:
            raise UsageError(f"{location} is gone since the run started.") from None
        except OSError as error:  # It is never skipped, or two attempts might differ.
            raise UsageError(f"{location} cannot be read: {error.strerror}.") from None
        last = self._window(location, start, members)
        if is_first and not (damage or last.samples or last.left_out):
            damage = f"{location} holds no picture and no caption."
        yield last._replace(damage=damage)

    @contextlib.contextmanager
    def _opened(self, shard: int, closing: threading.Event) -> Iterator[Any]:
        location, size = self.locations[shard], self.sizes[shard]
        is_remote = is_url(location)
        with (
            remote.opened(location, size, self.retries, closing)
            if is_remote
            else Path(location).open("rb")
        ) as file:
            if not location.lower().endswith("gz"):
                yield file
                return
            with gzip.open(file) as unpacked:
                yield unpacked
                while unpacked.read(2**20):  # The checksum comes at the end.
                    pass

    def _members(
        self, file: IO[bytes], start: int
    ) -> Iterator[tuple[tarfile.TarInfo, bytes | None]]:
        file.seek(start)
        with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictHeader) as archive:
            for member in archive:
                if not self.fields.wants(member.name):
                    continue
                content = None
                if member.isreg() and not member.issparse() and member.size <= MAX_FILE_BYTES:
                    file.seek(member.offset_data)
                    if len(content := file.read(member.size)) < member.size:
                        raise tarfile.ReadError(f"it breaks off in {member.name}")
                yield member, content

    def _window(self, location: str, start: int, members: dict[str, bytes | None]) -> Window:
        samples = [
            Sample(f"{a or b} in {location}", members.get(a), members.get(b), is_json(b))
            for a, b in self.fields.paired(members, location)
        ]
        kept = [e for e in samples if not (self.held_out and e.picture_hash in self.held_out)]
        return Window(start, kept, left_out=len(samples) - len(kept))


def _begins_sample(name: str, members: dict[str, bytes | None]) -> bool:
    earlier = map(stem_of, reversed(members))
    last, before = next(earlier), next(earlier, "")
    if key_of(name) != key_of(next(reversed(members))):
        return True
    # Names with dots of their own, such as `2024.01.a.jpg`, may give a whole shard one key.
    return last == before != key_of(name) and not name.startswith(f"{last}.")


class _StrictHeader(tarfile.TarInfo):
    """Reports a header that is cut or garbled, which `tarfile` would take for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}") from None
