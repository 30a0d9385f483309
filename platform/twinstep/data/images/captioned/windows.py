"""Reads tar shards from start to end, in windows of whole samples."""

import contextlib
import gzip
import hashlib
import posixpath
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
from twinstep.data.tree import is_hidden
from twinstep.errors import UsageError

NO_PICTURE = "key(s) without a picture of a known type"
_MOST_FIELDS = 32
"""Sets from how many members one key is taken to hold many samples, and may span windows."""
_LEAST_BYTES = 4096
"""Sets what a smaller member counts as in a window, since its header takes time to read."""
_BROKEN = tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError

_Group = dict[str, bytes | None]
"""Holds the contents of neighbouring members with one key, by their names."""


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
        location, size, is_first = self.locations[shard], self.sizes[shard], not start
        groups: list[_Group] = []
        contents: _Group = {}
        filled, damage = 0, None
        try:
            with self._opened(shard, closing) as file:
                for member, content in self._members(file, start):
                    name, is_full = member.name, filled >= self.window_bytes
                    if not groups or _begins_sample(name, groups[-1], is_full):
                        if is_full:
                            yield self._window(shard, start, member.offset, groups)
                            start, filled, is_first = member.offset, 0, False
                            groups, contents = [], {}
                        groups.append({})
                    # A link leads to an earlier member or nowhere, never out of the shard.
                    content = contents.get(member.linkname) if member.islnk() else content
                    groups[-1][name] = contents[name] = content
                    filled += max(member.size, _LEAST_BYTES) if self.fields.wants(name) else 0
        except _BROKEN as error:
            damage = f"{location} is not a whole tar file ({error})."
        except FileNotFoundError:
            raise UsageError(f"{location} is gone since the run started.") from None
        except OSError as error:  # It is never skipped, or two attempts might differ.
            raise UsageError(f"{location} cannot be read: {error.strerror}.") from None
        last = self._window(shard, start, size, groups)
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
                if member.isdir() or is_hidden(posixpath.basename(member.name)):
                    continue
                content, is_plain = None, member.isreg() and not member.issparse()
                if is_plain and member.size <= MAX_FILE_BYTES and self.fields.wants(member.name):
                    file.seek(member.offset_data)
                    if len(content := file.read(member.size)) < member.size:
                        raise tarfile.ReadError(f"it breaks off in {member.name}")
                yield member, content
            while rest := file.read(2**16):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError(
                        f"data follows its end marker at byte {archive.offset:,}, as when a "
                        "stretch is zeroed or files are joined with cat"
                    )

    def _window(self, shard: int, start: int, end: int, groups: list[_Group]) -> Window:
        location, size = self.locations[shard], self.sizes[shard]
        samples, no_picture = [], []
        for members in _without_repeats(groups):
            pairs = self.fields.paired(filter(self.fields.wants, members), location, members.get)
            samples += [
                Sample(f"{a or b} in {location}", members.get(a), members.get(b), is_json(b))
                for a, b in pairs
            ]
            used = {key_of(a or b) for a, b in pairs}
            keys = dict.fromkeys(map(key_of, members))
            no_picture += [f"{key} in {location}" for key in keys if key not in used]
        kept = [e for e in samples if not (self.held_out and e.picture_hash in self.held_out)]
        # Offsets in a gzipped shard count unpacked bytes, so they may pass its size.
        length = min(end, size) - min(start, size)
        return Window(start, kept, length, no_picture, left_out=len(samples) - len(kept))


def _begins_sample(name: str, group: _Group, is_full: bool) -> bool:
    if name in group or key_of(name) != key_of(next(iter(group))):
        return True
    if not is_full or len(group) < _MOST_FIELDS:
        return False
    # Names with dots of their own, such as `2024.01.a.jpg`, may give a whole shard one key.
    earlier = reversed(group)
    last, before = stem_of(next(earlier)), next(earlier)
    stem = stem_of(before)
    is_related = name.startswith(f"{stem}.") or stem.startswith(f"{stem_of(name)}.")
    return last in (stem, before) and not is_related


def _without_repeats(groups: list[_Group]) -> Iterator[_Group]:
    """Joins the groups, so that members which lie apart are paired, until a name comes again."""
    members: _Group = {}
    for group in groups:
        if not members.keys().isdisjoint(group):
            yield members
            members = {}
        members |= group
    yield members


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
