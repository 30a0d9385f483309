"""Resizes, crops and flips pictures."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from twinstep.contracts.draws import Draws
from twinstep.data.images import simd
from twinstep.data.images.decoding import MAX_PIXELS, decode
from twinstep.data.images.levels import PixelRange

Resize = Literal["box_bicubic", "bicubic", "lanczos"]
"""Names a resampling filter.

`box_bicubic` first halves a large picture with a box filter for a centre crop, and is otherwise
bicubic.
"""
Range = tuple[float, float]
Box = tuple[int, int, int, int]

_ATTEMPTS = 10
_LONGEST = 32


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Describes the evaluation transform: decoding, resizing and a centre crop.

    A run stores it as the fact `preprocessing`, which is all that prediction needs to repeat it.
    """

    height: int
    """Sets the height of the result, in pixels."""
    width: int
    """Sets the width of the result, in pixels."""
    channels: int
    """Selects grey (1) or RGB (3)."""
    resize: Resize = "box_bicubic"
    """Selects the resampling filter."""
    max_pixels: int = MAX_PIXELS
    """Limits a picture's pixels. A larger picture counts as damaged, and is never decoded."""
    pixel_range: PixelRange | None = None
    """Holds the values of black and white in pictures of more than 8 bits.

    With None, whole numbers run up to 65,535 and floats up to 1.
    """

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        """Reads the transform from the fact `preprocessing`, or `image_size` and `channels`."""
        if "preprocessing" in facts:
            stored = facts["preprocessing"].items()
            given: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored}
            return cls(**given)
        height, width = facts["image_size"]
        return cls(height=height, width=width, channels=facts["channels"])

    def as_fact(self) -> dict[str, Any]:
        """Returns the fact `preprocessing`, from which `from_facts` reads."""
        given = ((key, value) for key, value in asdict(self).items() if value is not None)
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given}

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the (height, width, channels) of the result."""
        return self.height, self.width, self.channels

    def decode(self, content: bytes) -> Image.Image:
        """Decodes a file's bytes into an upright picture with `channels`, or raises `Damaged`."""
        return decode(content, self.channels, self.max_pixels, pixel_range=self.pixel_range)

    def centre_crop(self, image: Image.Image) -> Image.Image:
        """Resizes a picture until it just covers `height` × `width`, and crops the middle."""
        # A very long, thin picture is cut down first, since enlarging all of it takes gigabytes.
        most = _LONGEST * math.ceil(max(self.width / self.height, self.height / self.width))
        longest = most * min(image.size)
        if max(image.size) > longest:
            image = image.crop(_middle(image.size, *(min(side, longest) for side in image.size)))
        halves = self.resize == "box_bicubic"
        while halves and image.width >= 2 * self.width and image.height >= 2 * self.height:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        whole = round if halves else math.floor
        width = max(self.width, whole(image.width * self.height / image.height))
        height = max(self.height, whole(image.height * self.width / image.width))
        image = image.resize((width, height), self._filter)
        return image.crop(_middle(image.size, self.width, self.height))

    def resized_crop(self, image: Image.Image, box: Box) -> Image.Image:
        """Crops `box`, given as (left, top, right, bottom), and resizes it to the final size."""
        return image.crop(box).resize((self.width, self.height), self._filter)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Returns a picture that already has the final size as a uint8 array of `shape`."""
        return np.asarray(image).reshape(self.shape)

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling.LANCZOS if self.resize == "lanczos" else Image.Resampling.BICUBIC


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Describes the training transform: a random, sliding or centre crop, and then a flip."""

    area: Range | None
    aspect: Range
    flip: bool
    slide: bool = False
    reduced_jpeg: bool = False
    vectorised: bool = False
    """Resizes random crops more quickly, with the same filter and slightly other rounding."""

    @staticmethod
    def draw(draws: Draws) -> np.ndarray:
        """Draws each example's numbers for the flip, the crop's place, and tries at its shape."""
        return draws.uniform("augmentation", 3 + 2 * _ATTEMPTS).astype(np.float64)

    def ahead_of(self, target: Preprocessing, drawn: np.ndarray) -> Preprocessing:
        """Returns `target`, or a copy that uses the coming crop to decode JPEGs faster."""
        if not (self.reduced_jpeg and self.area):
            return target
        return _BeforeCrop(**vars(target), augmentation=self, drawn=drawn)

    def apply(self, image: Image.Image, target: Preprocessing, drawn: np.ndarray) -> Image.Image:
        if self.area:
            box = self.box(image.size, target.width / target.height, drawn)
            if self.vectorised and simd.IS_AVAILABLE:
                lanczos = target.resize == "lanczos"
                image = simd.resized(image.crop(box), target.width, target.height, lanczos)
            else:
                image = target.resized_crop(image, box)
        elif self.slide:
            image = target.resized_crop(image, _slid(image.size, target, drawn))
        else:
            image = target.centre_crop(image)
        mirrored = self.flip and drawn[0] < 0.5
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image

    def box(self, size: tuple[int, int], target_aspect: float, drawn: np.ndarray) -> Box:
        """Returns the first random box that fits, or the largest central one of a valid aspect."""
        assert self.area
        (least, most), (narrowest, widest) = self.area, (a * target_aspect for a in self.aspect)
        _, across, down, *tries = drawn.tolist()
        for for_area, for_aspect in zip(tries[::2], tries[1::2], strict=True):
            area = size[0] * size[1] * (least + (most - least) * for_area)
            aspect = narrowest * (widest / narrowest) ** for_aspect
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < width <= size[0] and 0 < height <= size[1]:
                left, top = int(across * (size[0] - width + 1)), int(down * (size[1] - height + 1))
                return left, top, left + width, top + height
        width = min(size[0], max(1, round(size[1] * widest)))
        return _middle(size, width, min(size[1], max(1, round(size[0] / narrowest))))


@dataclass(frozen=True, kw_only=True)
class _BeforeCrop(Preprocessing):
    augmentation: Augmentation
    drawn: np.ndarray

    def decode(self, content: bytes) -> Image.Image:
        return decode(content, self.channels, self.max_pixels, self._surplus, self.pixel_range)

    def _surplus(self, size: tuple[int, int]) -> int:
        left, top, right, bottom = self.augmentation.box(size, self.width / self.height, self.drawn)
        return min((right - left) // self.width, (bottom - top) // self.height)


def _slid(size: tuple[int, int], target: Preprocessing, drawn: np.ndarray) -> Box:
    """Returns the largest box of the target's aspect ratio, at a random place in the picture."""
    zoom = min(size[0] / target.width, size[1] / target.height)
    width, height = max(1, round(zoom * target.width)), max(1, round(zoom * target.height))
    left, top = int(drawn[1] * (size[0] - width + 1)), int(drawn[2] * (size[1] - height + 1))
    return left, top, left + width, top + height


def _middle(size: tuple[int, int], width: int, height: int) -> Box:
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height
