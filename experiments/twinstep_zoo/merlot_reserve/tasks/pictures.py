"""Decodes and frames pictures as the original's finetuning does."""

import io
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image, ImageOps

from twinstep.images import Damaged, Preprocessing, read_bytes
from twinstep_zoo.merlot_reserve.settings import Backbone

_SHORTER, _LONGER = 450, 800
_ZOOM = (1.0, 1.1)
_FILTERS = [each for each in Image.Resampling if each != Image.Resampling.NEAREST]
_GREY, _GREY_COLUMNS = (128, 128, 128), 4


def decoded(content: bytes, name: object, channels: int = 3) -> Image.Image:
    """Decodes a picture, or raises `Damaged` with a message that says it is `name`."""
    try:
        return Preprocessing(height=1, width=1, channels=channels).decode(content)
    except Damaged as error:
        raise Damaged(f"needs {name}, which {error}") from None


def content_of(path: Path) -> bytes:
    if not path.is_file():
        raise Damaged(f"needs {path}, which does not exist")
    return read_bytes(path)


def opened(path: Path) -> Image.Image:
    return decoded(content_of(path), path)


def as_jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=95)
    return content.getvalue()


def shrunk(picture: Image.Image) -> Image.Image:
    """Returns a picture at the size that the original stored it in, and drew its boxes at."""
    shorter, longer = sorted(picture.size)
    if shorter <= _SHORTER:
        return picture
    side = max(1, min(_SHORTER, round(_LONGER * shorter / longer)))
    width, height = (side * each // shorter for each in picture.size)
    return picture.resize((width, height), Image.Resampling.BICUBIC)


def patches(s: Backbone, picture: Image.Image, rng: np.random.Generator | None) -> np.ndarray:
    """Returns the patches as bytes, (row, column, value). `rng` draws the filter, zoom and crop."""
    height, width = (each * s.vit_patch_size for each in s.output_grid)
    if 3 * picture.height >= 4 * picture.width:
        picture = picture.transpose(Image.Transpose.ROTATE_90)
        picture = ImageOps.expand(picture, (_GREY_COLUMNS, 0), _GREY)
    zoom, resampling = 1.0, Image.Resampling.BILINEAR
    if rng:
        zoom, resampling = rng.uniform(*_ZOOM), _FILTERS[rng.integers(len(_FILTERS))]
    # The original rounds down in float32, which decides whether the last row or column is filled.
    size = np.array(picture.size, np.float32)
    scale = (np.array([int(zoom * width), int(zoom * height)], np.float32) / size).min()
    picture = picture.resize([max(1, int(each)) for each in size * scale], resampling)
    spare = max(0, picture.width - width), max(0, picture.height - height)
    left, top = (int(rng.integers(each + 1)) if rng else 0 for each in spare)
    # Cropping past the picture's edge pads with zeros.
    pixels = np.asarray(picture.crop((left, top, left + width, top + height)))
    return rearrange(pixels, "(h i) (w j) c -> h w (i j c)", i=s.vit_patch_size, j=s.vit_patch_size)
