"""Reads an array of pictures, in any usual layout and type, as uint8 with the channels last."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from twinstep.data.columns import MappedArray
from twinstep.data.images.decoding import Damaged, from_unit_range, with_channels
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.in_memory import fingerprint
from twinstep.data.index import evenly_spaced
from twinstep.errors import UsageError

_DEPTHS = (1, 3, 4)
_DIGESTED_BYTES = 2**26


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
        pixels = self._bytes(self.array[row])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return with_channels(image, target.channels)

    def ready(self, rows: np.ndarray, target: Preprocessing) -> np.ndarray | None:
        return self._bytes(self.array[rows]) if self.shape == target.shape else None

    def digest(self) -> str:
        """Hashes all pictures, or a sample if there are many, and checks their range."""
        rows = evenly_spaced(len(self), max(2, _DIGESTED_BYTES // self.array[0].size))
        return fingerprint(np.array([len(self)]), self._bytes(self.array[rows]))

    def _bytes(self, pixels: np.ndarray) -> np.ndarray:
        kind, width = pixels.dtype.kind, pixels.dtype.itemsize
        try:
            if kind in "bf":
                pixels = from_unit_range(pixels)
            elif (kind, width) == ("u", 2):
                pixels = pixels >> 8
            elif (kind, width) != ("u", 1) and not 0 <= pixels.min() <= pixels.max() <= 255:
                raise Damaged(f"holds integers from {pixels.min()} to {pixels.max()}, not 0 to 255")
        except Damaged as error:
            raise UsageError(f"{self.where} {error}. Save it as uint8.") from None
        return np.ascontiguousarray(pixels, np.uint8)
