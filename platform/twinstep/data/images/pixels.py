"""Reads an array of pictures, in any usual layout and type, as uint8 with the channels last."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from twinstep.data.columns import MappedArray
from twinstep.data.images.decoding import Damaged, from_unit_range, with_channels
from twinstep.data.images.levels import Levels, PixelRange, scaled
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.in_memory import fingerprint
from twinstep.data.index import evenly_spaced
from twinstep.errors import UsageError

_DEPTHS = (1, 3, 4)
_DIGESTED_BYTES = 2**26
_SAMPLED = 1000


@dataclass(frozen=True)
class Pixels(Store):
    where: str
    stored: np.ndarray | MappedArray

    @property
    def array(self) -> np.ndarray:
        array = self.stored.array if isinstance(self.stored, MappedArray) else self.stored
        if array.size and array.dtype.kind in "biuf":
            if array.ndim == 3:
                return array[..., None]
            if array.ndim == 4 and array.shape[3] in _DEPTHS:
                return array
            if array.ndim == 4 and array.shape[1] in _DEPTHS:
                return array.transpose(0, 2, 3, 1)
        raise UsageError(
            f"{self.where} is {array.dtype} of shape {array.shape}, but should be numbers of shape "
            "(n, height, width), or have 1, 3 or 4 channels before or after height and width."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    def __len__(self) -> int:
        return len(self.array)

    def name(self, row: int) -> str:
        return f"Row {row} of {self.where}"

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        pixels = self._bytes(self.array[row], target.pixel_range)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return with_channels(image, target.channels)

    def ready(self, rows: np.ndarray, target: Preprocessing) -> np.ndarray | None:
        fits = self.shape == target.shape
        return self._bytes(self.array[rows], target.pixel_range) if fits else None

    def levels(self, of_bytes: bool = False) -> list[Levels]:
        """Describes a sample of the pictures, if they have more than 8 bits.

        Other integers than uint16 that stay within 0 to 255 count as 8 bits, unless `of_bytes`.
        """
        if not self._is_deep:
            return []
        most = min(_SAMPLED, max(2, _DIGESTED_BYTES // self.array[0].size))
        found = [Levels.of(self.array[row, ..., :3]) for row in evenly_spaced(len(self), most)]
        kind = self.array.dtype
        may_be_bytes = not of_bytes and kind.kind != "f" and (kind.kind, kind.itemsize) != ("u", 2)
        ends = (value for each in found for value in (each.low, each.high, *each.outliers))
        return [] if may_be_bytes and all(0 <= value <= 255 for value in ends) else found

    @property
    def _is_deep(self) -> bool:
        return self.array.dtype not in (np.dtype(np.uint8), np.dtype(bool))

    def digest(self, pixel_range: PixelRange | None = None) -> str:
        """Hashes all pictures, or a sample if there are many, and checks their range."""
        rows = evenly_spaced(len(self), max(2, _DIGESTED_BYTES // self.array[0].size))
        return fingerprint(np.array([len(self)]), self._bytes(self.array[rows], pixel_range))

    def _bytes(self, pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
        if pixel_range and self._is_deep:
            shades = np.stack([scaled(each, pixel_range) for each in pixels[..., :3]])
            if pixels.shape[-1] < 4:
                return shades
            # Opacity fills its type's range, however few bits the colours use.
            full = 1 if (most := pixels[..., 3].max()) <= 1 else 255 if most <= 255 else most
            return np.concatenate([shades, scaled(pixels[..., 3:], (0, float(full)))], -1)
        kind, width = pixels.dtype.kind, pixels.dtype.itemsize
        try:
            if kind in "bf":
                pixels = from_unit_range(pixels)
            elif (kind, width) == ("u", 2):
                pixels = pixels >> 8
            elif (kind, width) != ("u", 1) and not 0 <= pixels.min() <= pixels.max() <= 255:
                raise Damaged(f"holds integers from {pixels.min()} to {pixels.max()}, not 0 to 255")
        except Damaged as error:
            raise UsageError(
                f"{self.where} {error}. Save it as uint8, or add dataset.pixel_range=…"
            ) from None
        return np.ascontiguousarray(pixels, np.uint8)
