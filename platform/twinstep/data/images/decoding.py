"""Decodes the bytes of any ordinary picture into upright, opaque 8-bit pixels."""

import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from twinstep import terminal
from twinstep.data.images.levels import Levels, PixelRange, scaled
from twinstep.errors import UsageError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2"),
)
MAX_PIXELS = 80_000_000
PILLOW_MAX_PIXELS = 178_000_000
MAX_FILE_BYTES = 2**30
# Pillow goes by content, and would hand a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_JPEGS = ("JPEG", "MPO")
_QUARTER_TURNS = (5, 6, 7, 8)
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Damaged(Exception):
    """Reports that one example is unusable, which stops the run unless `skip_damaged` is set.

    The message completes a sentence that begins with the example's name, as in
    `Damaged("has no caption")`.
    """


def is_image(name: str) -> bool:
    """Says whether a file name ends in the suffix of a supported picture format, in any case."""
    return name.lower().endswith(SUFFIXES)


def read_bytes(path: Path, start: int = 0, length: int | None = None) -> bytes:
    """Returns `length` bytes of a file from offset `start`, or by default all the rest.

    A missing file or a read of more than 1 GiB raises `Damaged`. Any other failure raises
    `UsageError`, so that it is never skipped.
    """
    try:
        with path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size if length is None else length
            if length > MAX_FILE_BYTES:
                raise Damaged(f"has {length:,} bytes, above the limit of {MAX_FILE_BYTES:,}")
            file.seek(start)
            return file.read(length)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged("is missing") from None
    except UnicodeEncodeError:
        raise UsageError(f"{str(path)!a} needs a UTF-8 locale. Set PYTHONUTF8=1.") from None
    except OSError as error:
        # This is never skipped: a disk that fails now and then would make two attempts differ.
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def decode(
    content: bytes,
    channels: int,
    max_pixels: int = MAX_PIXELS,
    surplus: Callable[[tuple[int, int]], int] | None = None,
    pixel_range: PixelRange | None = None,
) -> Image.Image:
    """Decodes a picture, turns it upright and gives it `channels` channels, or raises `Damaged`.

    `surplus` takes the picture's size and returns the factor by which it may be shrunk. A JPEG is
    then decoded at a reduced size. `pixel_range` is as in `with_channels`.
    """
    with _opened(content, max_pixels) as image:
        if surplus and image.format in _JPEGS and (times := surplus(_upright(image))) > 1:
            image.draft(None, (max(1, image.width // times), max(1, image.height // times)))
        if _has_deep_planes(image):
            _report_planes()
        if pixel_range and (colours := _deep_colours(image, content)) is not None:
            shades = scaled(colours[..., :3], pixel_range)
            opacity = (colours[..., 3:] >> 8).astype(np.uint8)
            return with_channels(Image.fromarray(np.dstack([shades, opacity])), channels)
        return with_channels(_loaded(image), channels, pixel_range)


def _loaded(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # Garbled EXIF data does not harm the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def stored_levels(content: bytes, max_pixels: int = MAX_PIXELS) -> Levels | None:
    """Describes a picture's values if it has more than 8 bits. Any other is not decoded."""
    with _opened(content, max_pixels) as image:
        if (colours := _deep_colours(image, content)) is not None:
            return Levels.of(colours[..., :3])
        return Levels.of(np.asarray(image)) if _is_deep(image) else None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _has_deep_planes(image: Any) -> bool:
    if image.format != "TIFF" or image.tag_v2.get(ExifTags.Base.PlanarConfiguration) != 2:
        return False
    return len(bits := image.tag_v2.get(ExifTags.Base.BitsPerSample, ())) > 1 and bits[0] > 8


@functools.cache
def _report_planes() -> None:
    terminal.warn(
        "Some TIFFs hold each 16-bit colour in a plane of its own, which comes out garbled or "
        "without its low bits. Save them with interleaved colours, or as PNG."
    )


def _deep_colours(image: Any, content: bytes) -> np.ndarray | None:
    """Returns the uint16 pixels of a colour PNG or TIFF of 16 bits, or None for any other picture.

    Pillow keeps only the high bytes of those. Told the opposite byte order, it gives the low ones.
    """
    if _has_deep_planes(image):
        return None
    arguments = [(t.args,) if isinstance(t.args, str) else t.args or ("",) for t in image.tile]
    if not arguments or not all(_DEEP_COLOUR.fullmatch(str(each[0])) for each in arguments):
        return None
    again: Any = Image.open(io.BytesIO(content), formats=[image.format])
    again.tile = [
        tile._replace(args=(raw[:-1] + _OTHER_BYTE[raw[-1]], *rest))
        for tile, (raw, *rest) in zip(again.tile, arguments, strict=True)
    ]
    high, low = (np.asarray(_loaded(each)).astype(np.uint16) for each in (image, again))
    return high << 8 | low


def upright_size(content: bytes, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """Returns the width and height that `decode` would give, from the header where possible."""
    with _opened(content, max_pixels) as image:
        return _upright(image)


def _upright(image: Image.Image) -> tuple[int, int]:
    # Pillow rotates a TIFF itself, and has swapped its sides already.
    with contextlib.suppress(Exception):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _QUARTER_TURNS and image.format != "TIFF":
            return image.height, image.width
    return image.size


@contextlib.contextmanager
def _opened(content: bytes, max_pixels: int) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > max_pixels:
            raise Damaged(
                f"has {image.width}×{image.height} pixels, above dataset.max_pixels={max_pixels}"
            )
        yield image
    except (Damaged, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Damaged(f"has far more pixels than dataset.max_pixels={max_pixels}") from None
    except UnidentifiedImageError:
        raise Damaged("is not a picture in a known format" if content else "is empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds of exception.
        raise Damaged(f"is damaged ({error})") from None


def with_channels(
    image: Image.Image, channels: int, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Converts a picture to 8-bit grey or RGB, with a white background behind any transparency.

    One with more than 8 bits is scaled by `pixel_range`, or else by the range of its type.
    """
    if pixel_range and _is_deep(image):
        image = Image.fromarray(scaled(np.asarray(image), pixel_range))
    elif image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(from_unit_range(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def from_unit_range(pixels: np.ndarray) -> np.ndarray:
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 1:
        raise Damaged(
            f"holds floats from {low:g} to {high:g}, which without dataset.pixel_range must lie "
            "between 0 and 1"
        )
    return np.round(pixels * np.float32(255)).astype(np.uint8)
