"""Reads WebDataset shards. Members are read in place, by offset, and never extracted."""

import bisect
import itertools
import posixpath
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from twinstep.data.columns import MappedArray, Texts, TextsWriter
from twinstep.data.images.captioned.text import caption_in, suspects
from twinstep.data.images.decoding import Damaged, is_image, read_bytes, upright_size
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder, IndexContents
from twinstep.data.tree import is_hidden
from twinstep.errors import UsageError

_DIGESTED_BYTES = 1024

Span = tuple[int, int]
"""Holds a tar member's offset and length."""
_ABSENT = 0, 0


@dataclass(frozen=True)
class Shards(Store):
    paths: Sequence[Path]
    ends: Sequence[int]
    """Holds, for each shard, the number of the first row after it."""
    names: Texts
    spans: MappedArray
    """Holds, for each row, the `Span` of its picture and that of its caption."""
    first_line: bool
    encoding: str | None = None

    reads_best_in_order = True

    def __len__(self) -> int:
        return self.ends[-1]

    def name(self, row: int) -> str:
        return f"{self.names[row]} in {self._shard(row)}"

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        return target.decode(self._member(row, 0, "picture"))

    def size(self, row: int, target: Preprocessing) -> tuple[int, int]:
        return upright_size(self._member(row, 0, "picture"), target.max_pixels)

    def caption(self, row: int) -> str:
        content = self._member(row, 1, "caption in a .txt member")
        return caption_in(content, self.first_line, self.encoding)

    def _shard(self, row: int) -> Path:
        return self.paths[bisect.bisect(self.ends, row)]

    def _member(self, row: int, which: int, kind: str) -> bytes:
        start, length = self.spans.array[row, which].tolist()
        if not start:
            raise Damaged(f"has no {kind}")
        try:
            return read_bytes(self._shard(row), start, length)
        except Damaged:
            if self._shard(row).exists():
                raise
            raise UsageError(f"{self._shard(row)} is gone since the run started.") from None


def index_shards(paths: Sequence[Path], builder: IndexBuilder) -> IndexContents:
    names, tables = TextsWriter(), []
    for samples, checksum in builder.parts(paths, _read_shard, lambda path: [path]):
        builder.digest(checksum)
        for name, *_ in samples:
            names.append(name)
        tables.append(np.array([spans for _, *spans in samples], np.int64).reshape(-1, 2, 2))
    spans = np.concatenate(tables)
    if not (lengths := np.where(spans[:, 0, 1], spans[:, 1, 1], 0)).any():
        raise UsageError(
            f"{paths[0]} has no picture with a caption, as in 0001.jpg and 0001.txt, and neither "
            "has any other shard."
        )
    ends = list(itertools.accumulate(map(len, tables)))
    return names.columns("names") | {"spans": spans}, suspects(lengths) | {"ends": ends}


def _read_shard(path: Path) -> tuple[list[tuple[str, Span, Span]], int]:
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")):
                raise UsageError(
                    f"{path} is compressed, so it has no offsets. Decompress it to a .tar."
                )
            members, checksum = _members(file)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole tar file ({error}). Fetch it again.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    return _paired(members), checksum


def _members(file: IO[bytes]) -> tuple[dict[str, Span], int]:
    members: dict[str, Span] = {}
    checksum = 0
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = member.name
            wanted = is_image(name) or name.lower().endswith(".txt")
            if not wanted or is_hidden(posixpath.basename(name)):
                continue
            if member.isreg() and not member.issparse():
                members[name] = member.offset_data, member.size
            else:  # A link leads to an earlier member or nowhere, never out of the shard.
                members[name] = members.get(member.linkname, _ABSENT) if member.islnk() else _ABSENT
            start, length = members[name]
            file.seek(start)
            content = file.read(min(length, _DIGESTED_BYTES))
            checksum = zlib.crc32(f"{name!a}{length}".encode() + content, checksum)
        # `tarfile` takes a cut or garbled header for the end.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
    return members, checksum


def _paired(members: dict[str, Span]) -> list[tuple[str, Span, Span]]:
    stems: dict[str, list[str]] = {}
    for name in members:
        stems.setdefault(name.rpartition(".")[0], ["", ""])[not is_image(name)] = name
    return [
        (picture or text, members.get(picture, _ABSENT), members.get(text, _ABSENT))
        for stem, (picture, text) in stems.items()
        # 0001.depth.png is a further field of 0001, not a sample without a caption.
        if (picture and text) or stem.rpartition(".")[0] not in stems
    ]
