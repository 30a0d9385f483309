"""Reads WebDataset shards. Members are read in place, by offset, and never extracted."""

import bisect
import itertools
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from twinstep.data.columns import MappedArray, Texts, TextsWriter
from twinstep.data.images.captioned.fields import Fields, Pair, is_json, key_of
from twinstep.data.images.captioned.text import (
    EXCERPT_BYTES,
    MOST_EXCERPTS,
    Excerpt,
    excerpts,
    suspects,
)
from twinstep.data.images.decoding import Damaged, is_image, read_bytes, upright_size
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder, IndexContents, evenly_spaced
from twinstep.data.skipped import Skipped
from twinstep.data.tree import is_hidden
from twinstep.errors import UsageError

_DIGESTED_BYTES = 1024
_CAPTIONS_READ, _BYTES_AFTER_END = 256, 2**16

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
    fields: Fields
    in_json: MappedArray
    """Says, for each row, whether its caption is in a JSON member."""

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
        return self.drawn_caption(row, np.zeros(2))

    def drawn_caption(self, row: int, drawn: np.ndarray) -> str:
        content = self._member(row, 1, "caption in a .txt member")
        return drawn_from(self.fields.captions(content, self.in_json.array[row]), drawn)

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


def drawn_from(captions: Sequence[str], drawn: np.ndarray) -> str:
    return captions[int(float(drawn[0]) * len(captions))]


def has_no_samples(first: object) -> UsageError:
    return UsageError(
        f"{first} has no picture with a caption, as in 0001.jpg and 0001.txt, and neither has any "
        "other shard that was read. Other fields are named by dataset.image_column=… and "
        "dataset.caption_column=…"
    )


def index_shards(paths: Sequence[Path], fields: Fields, builder: IndexBuilder) -> IndexContents:
    names, tables, in_json = TextsWriter(), [], []
    skipped = Skipped()
    undecoded: list[Excerpt] = []
    for samples, checksum, left_out, found in builder.parts(
        paths, partial(_read_shard, fields), lambda path: [path]
    ):
        builder.digest(checksum)
        skipped.merge(left_out)
        undecoded += found[: MOST_EXCERPTS - len(undecoded)]
        for name, *_ in samples:
            names.append(name)
        tables.append(np.array([each[2:] for each in samples], np.int64).reshape(-1, 2, 2))
        in_json.append(np.array([each[1] for each in samples], bool))
    spans = np.concatenate(tables)
    if not (lengths := np.where(spans[:, 0, 1], spans[:, 1, 1], 0)).any():
        skipped.report(paths[0].parent)
        raise has_no_samples(paths[0])
    for path in (path for path, table in zip(paths, tables, strict=True) if not len(table)):
        skipped.add("shard(s) with no picture and no caption", path.name)
    ends = list(itertools.accumulate(map(len, tables)))
    notes: dict[str, Any] = {"ends": ends, "left out": skipped.notes, "excerpts": undecoded}
    columns = {"spans": spans, "in_json": np.concatenate(in_json)}
    return names.columns("names") | columns, suspects(lengths) | notes


def _read_shard(
    fields: Fields, path: Path
) -> tuple[list[tuple[str, bool, Span, Span]], int, dict[str, Any], list[Excerpt]]:
    skipped = Skipped()
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")):
                raise UsageError(
                    f"{path} is compressed, so it has no offsets. Decompress it to a .tar, or for "
                    "gzip add dataset.stream=true."
                )
            members, others, checksum = _members(file, fields, path.name, skipped)
            pairs = fields.paired(members, path, lambda name: read_bytes(path, *members[name]))
            for name in (n for pair in pairs for n in pair if n and not _is_usual(n)):
                checksum = _digested(file, name, members[name], checksum)
            texts = [text for _, text in pairs if text]
            some = (texts[at] for at in evenly_spaced(len(texts), _CAPTIONS_READ))
            found = excerpts(
                (f"{name} in {path.name}", _start(file, members[name], EXCERPT_BYTES))
                for name in some
            )
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole tar file ({error}). Fetch it again.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    _count_unused([*others, *members], pairs, fields, path.name, skipped)
    return (
        [
            (
                picture or text,
                is_json(text),
                members.get(picture, _ABSENT),
                members.get(text, _ABSENT),
            )
            for picture, text in pairs
        ],
        checksum,
        skipped.notes,
        found,
    )


def _count_unused(
    names: Sequence[str], pairs: Sequence[Pair], fields: Fields, shard: str, skipped: Skipped
) -> None:
    used = {name for pair in pairs for name in pair if name}
    keys, lost = set(map(key_of, used)), set()
    for name in (each for each in names if each not in used):
        if (key := key_of(name)) not in keys and key not in lost:
            lost.add(key)
            skipped.add("sample(s) without a picture that can be read", f"{name} in {shard}")
        elif key in keys and not fields.caption and name.lower().endswith(".txt"):
            skipped.add("further caption(s) of a sample", f"{name} in {shard}")


def _members(
    file: IO[bytes], fields: Fields, shard: str, skipped: Skipped
) -> tuple[dict[str, Span], list[str], int]:
    """Returns the members that `fields` wants, the names of the other files, and a checksum."""
    members: dict[str, Span] = {}
    others = []
    checksum = 0
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if not fields.wants(name := member.name):
                if member.isreg() and not is_hidden(name.rpartition("/")[2]):
                    others.append(name)
                continue
            if name in members:
                what = "member(s) that a later one of the same name replaces"
                skipped.add(what, f"{name} in {shard}")
            if member.isreg() and not member.issparse():
                members[name] = member.offset_data, member.size
            else:  # A link leads to an earlier member or nowhere, never out of the shard.
                members[name] = members.get(member.linkname, _ABSENT) if member.islnk() else _ABSENT
            if _is_usual(name):
                checksum = _digested(file, name, members[name], checksum)
        # `tarfile` takes a cut or garbled header for the end.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
        if file.read(_BYTES_AFTER_END).strip(b"\0"):
            skipped.add("rest(s) of a shard after its end mark, as `cat` of tars leaves", shard)
    return members, others, checksum


def _is_usual(name: str) -> bool:
    """Says whether a member is fingerprinted even if no sample uses it, as in format 1."""
    return is_image(name) or name.lower().endswith(".txt")


def _start(file: IO[bytes], span: Span, most: int) -> bytes:
    file.seek(span[0])
    return file.read(min(span[1], most))


def _digested(file: IO[bytes], name: str, span: Span, checksum: int) -> int:
    length, content = span[1], _start(file, span, _DIGESTED_BYTES)
    return zlib.crc32(f"{name!a}{length}".encode() + content, checksum)
