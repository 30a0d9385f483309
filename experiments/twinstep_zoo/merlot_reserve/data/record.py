"""Reads single records of a TFRecord file, and gives their features by name and type.

A record is a length, its checksum, a payload and its checksum. No library's reader fits: those of
Grain and `tfrecord` verify no checksum, and TensorBoard's cannot seek and verifies 8 MB a second.
"""

import functools
import io
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from twinstep import UsageError
from twinstep.errors import import_extra
from twinstep_zoo.merlot_reserve.data.example_proto import (
    EXTRA,
    Feature,
    example_class,
    features_in,
)

MAX_RECORD_BYTES = 2**30
MAX_PIXELS = 80_000_000
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
CHECKSUM_BYTES = _CHECKSUM.size
_GZIP = b"\x1f\x8b"
_SKIP_ADVICE = (
    "Fetch the file again or remove it, or add dataset.skip_damaged=true to skip and count such "
    "records."
)


class DamagedRecord(UsageError):
    """Says in a sentence, with its place, why one record is unusable. The next may be whole."""

    def refusal(self) -> UsageError:
        """Returns the error with the ways out, for a run that does not skip damaged examples."""
        return UsageError(f"{self} {_SKIP_ADVICE}")


class BrokenFile(UsageError):
    """Says in a sentence, with its place, why no further record of a file can be found."""


class Place(NamedTuple):
    file: str
    number: int
    """Counts the file's earlier records."""
    offset: int

    def __str__(self) -> str:
        return f"{self.file}, record {self.number + 1} at byte {self.offset},"


@dataclass(frozen=True, eq=False)
class Record(Mapping[str, list[Any]]):
    """Maps each feature's name to its values. It is verified and parsed when it is first read.

    Any reading may raise `DamagedRecord`.
    """

    place: Place
    content: bytes
    """Holds the payload and its checksum."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.place, self.content)

    def __getitem__(self, name: str) -> list[Any]:
        return list(self._features[name].values)

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def integers(self, name: str) -> np.ndarray:
        return np.array(self._values(name, "int64"), np.int64)

    def integer(self, name: str) -> int:
        return int(self._only(name, "int64"))

    def floats(self, name: str) -> np.ndarray:
        values = np.array(self._values(name, "float"), np.float32)
        if not np.isfinite(values).all():
            raise self.damaged(f"has a value in {name} that is not finite")
        return values

    def number(self, name: str) -> float:
        self._only(name, "float")
        return float(self.floats(name)[0])

    def tokens(self, name: str, vocab_size: int) -> np.ndarray:
        """Returns a feature's token ids, as int32."""
        ids = self.integers(name)
        if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
            raise self.damaged(
                f"has the token {wrong[0]} in {name}, outside model.vocab_size={vocab_size}"
            )
        return ids.astype(np.int32)

    def binary(self, name: str) -> bytes:
        return bytes(self._only(name, "bytes"))

    def text(self, name: str) -> str:
        try:
            return self.binary(name).decode()
        except UnicodeDecodeError:
            raise self.damaged(f"has bytes in {name} that are not UTF-8") from None

    def picture(self, name: str, mode: str = "RGB") -> Image.Image:
        """Returns a feature's JPEG or PNG, decoded in one of Pillow's modes, such as L for grey."""
        content = io.BytesIO(self.binary(name))
        try:
            picture = Image.open(content, formats=("JPEG", "PNG"))
            if picture.width * picture.height <= MAX_PIXELS:
                return picture.convert(mode)
        except Image.DecompressionBombError:
            pass
        except (OSError, ValueError, SyntaxError):
            raise self.damaged(f"has no whole JPEG picture in {name}") from None
        raise self.damaged(f"has a picture of more than {MAX_PIXELS:,} pixels in {name}")

    def damaged(self, why: str) -> DamagedRecord:
        """Returns the error for a fault that completes a sentence, such as "has no answer"."""
        return DamagedRecord(f"{self.place} {why}.")

    @functools.cached_property
    def _features(self) -> dict[str, Feature]:
        payload, stored = self.content[: -_CHECKSUM.size], self.content[-_CHECKSUM.size :]
        if stored != _CHECKSUM.pack(checksum(payload)):
            raise self.damaged("is damaged: its content does not match its checksum")
        try:
            return features_in(payload)
        except ValueError:
            raise self.damaged("does not hold a protobuf Example") from None

    def _values(self, name: str, kind: str) -> list[Any]:
        if (feature := self._features.get(name)) is None:
            raise self.damaged(f"lacks the feature {name}")
        if feature.kind != kind and feature.values:
            raise self.damaged(f"has {feature.kind} values in {name}, in the place of {kind}")
        return list(feature.values)

    def _only(self, name: str, kind: str) -> Any:
        if len(values := self._values(name, kind)) != 1:
            raise self.damaged(f"has {len(values)} values in {name}, in the place of one")
        return values[0]


def check_libraries() -> None:
    """Raises `UsageError`, with the command to install them, if the libraries are missing."""
    checksum(b"")
    example_class()


def checksum(content: bytes) -> int:
    """Returns the format's masked CRC-32C."""
    crc = import_extra("google_crc32c", EXTRA).value(content)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def places_in(file: IO[bytes], size: int, first: Place) -> Iterator[tuple[Place, int]]:
    """Yields the place of each record from `first` on, and the length of its `content`.

    The file then stands at that content. Raises `BrokenFile` where it is cut short or garbled.
    """
    place = first
    while place.offset < size:
        file.seek(place.offset)
        length = _content_length(file.read(_HEADER.size), place)
        if (end := place.offset + _HEADER.size + length) > size:
            raise BrokenFile(f"{place} is cut short: it lacks its last {end - size:,} byte(s).")
        yield place, length
        place = Place(place.file, place.number + 1, end)


def _content_length(header: bytes, place: Place) -> int:
    if len(header) < _HEADER.size:
        raise BrokenFile(f"{place} is cut short: the file ends within its header.")
    length, stored = _HEADER.unpack(header)
    if stored != checksum(header[: -_CHECKSUM.size]):
        if place.offset == 0 and header.startswith(_GZIP):
            raise BrokenFile(f"{place.file} is compressed, and must be unpacked with gunzip.")
        other = "" if place.offset else ", or the file is no TFRecord file"
        raise BrokenFile(f"{place} is damaged: its length does not match its checksum{other}.")
    if length > MAX_RECORD_BYTES:
        raise BrokenFile(f"{place} has {length:,} bytes, and at most 1 GiB is read.")
    return int(length) + _CHECKSUM.size
