"""Provides 1,914 Twemoji pictures with their names. The README beside this file has the credits."""

import functools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep.contracts.data import Data
from twinstep.contracts.settings import Fraction
from twinstep.data.images.decoding import decode
from twinstep.data.images.settings import ImageDataset, Size, sides
from twinstep.data.images.source import Split, Store
from twinstep.data.images.transforms import Preprocessing

ARCHIVE, NAMES = Path(__file__).with_name("pictures.zip"), "names.tsv"
_CAPTION_BYTES = 96


@dataclass(frozen=True, kw_only=True)
class Twemoji(ImageDataset):
    """Opens the built-in pictures, and holds out those whose name's CRC-32 is a multiple of 5."""

    image_size: Size = 32
    """Sets the side of the model's input, or its [height, width]. The pictures are 72×72."""
    crop_area: tuple[Fraction, Fraction] | None = (0.9, 1.0)
    """Bounds the share of the picture that a random crop covers. Null keeps the whole picture."""
    flip: bool = False
    """Mirrors half of the training pictures, although their names may mention left and right."""

    def open(self) -> Data:
        held_out = np.array(
            [zlib.crc32(name.encode()) % 5 == 0 for _, name, _ in twemoji_pictures()]
        )
        train, val = (
            Split(_Pictures(), "twemoji", rows=np.flatnonzero(rows))
            for rows in (~held_out, held_out)
        )
        height, width = sides(self.image_size)
        target = Preprocessing(height=height, width=width, channels=3, resize=self.resize)
        return self.assemble(train, val, (), target, caption_bytes=_CAPTION_BYTES)


@functools.cache
def twemoji_pictures() -> list[tuple[str, str, bytes]]:
    """Returns the file name, the English name and the PNG bytes of each built-in 72×72 picture."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        rows = (line.split("\t") for line in archive.read(NAMES).decode().splitlines())
        return [(file, name, archive.read(file)) for file, name in rows]


@functools.cache
def _decoded(row: int) -> Image.Image:
    return decode(twemoji_pictures()[row][2], 3)


class _Pictures(Store):
    def __len__(self) -> int:
        return len(twemoji_pictures())

    def name(self, row: int) -> str:
        return f"Twemoji's {twemoji_pictures()[row][0]}"

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        return _decoded(row)

    def caption(self, row: int) -> str:
        return twemoji_pictures()[row][1]

    def known_aspects(self) -> np.ndarray:
        return np.ones(len(self))
