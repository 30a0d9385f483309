"""Resizes pictures with Pillow's filters, several times as fast, by using vector instructions."""

import importlib.util

from PIL import Image

IS_AVAILABLE = importlib.util.find_spec("cykooz_resizer") is not None
"""Is false on Arm under Linux, for which the library has no wheel."""


def resized(image: Image.Image, width: int, height: int, lanczos: bool) -> Image.Image:
    """Resizes a grey or RGB picture, with Lanczos's filter or else the bicubic one."""
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    kind = {"L": PixelType.U8, "RGB": PixelType.U8x3}[image.mode]
    kernel = FilterType.lanczos3 if lanczos else FilterType.catmull_rom
    options = ResizeOptions(resize_alg=ResizeAlg.convolution(kernel))
    pixels = ImageData(image.width, image.height, kind, image.tobytes())
    # Each pass clips its result, so the order matters. Pillow usually takes the rows first.
    for size in ((width, image.height), (width, height)):
        Resizer().resize(pixels, pixels := ImageData(*size, kind), options)
    return Image.frombytes(image.mode, (width, height), pixels.get_buffer())
