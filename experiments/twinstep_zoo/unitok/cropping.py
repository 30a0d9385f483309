"""Crops pictures as the original does, which rounds sizes and offsets as torchvision does."""

from dataclasses import dataclass

from PIL import Image

from twinstep.images import Damaged, Preprocessing

_LONGEST = 32


@dataclass(frozen=True, kw_only=True)
class CentreCrop(Preprocessing):
    """Resizes a picture until it covers `ratio` times the size, and crops the middle."""

    resampling: Image.Resampling | None
    """Selects the filter. With None, a picture is only cropped."""
    ratio: float = 1.0

    def decode(self, content: bytes) -> Image.Image:
        image = super().decode(content)
        if self.resampling is None and (image.width < self.width or image.height < self.height):
            raise Damaged(
                f"has {image.width}×{image.height} pixels, too few to crop {self.width}×"
                f"{self.height} without dataset.resize"
            )
        return image

    def centre_crop(self, image: Image.Image) -> Image.Image:
        if self.resampling is not None:
            width, height = int(self.width * self.ratio), int(self.height * self.ratio)
            # A very long, thin picture is cut down first, since enlarging it takes gigabytes.
            longest = _LONGEST * min(image.size) * max(width, height) // min(width, height)
            image = _middle(image, *(min(side, longest) for side in image.size))
            across, down = height * image.width // image.height, width * image.height // image.width
            image = image.resize((max(width, across), max(height, down)), self.resampling)
        return _middle(image, self.width, self.height)


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
