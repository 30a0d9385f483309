"""Turns a segment's frame into patches, and its spectrogram into three clips."""

from collections.abc import Sequence

import numpy as np
from einops import rearrange
from PIL import Image, ImageOps

from twinstep_zoo.merlot_reserve.data.segments import Moment, Segment
from twinstep_zoo.merlot_reserve.data.spectrogram import HOP, RATE, WINDOW
from twinstep_zoo.merlot_reserve.settings import CLIPS

_ZOOM = (1.05, 1.1)
_FILTERS = [each for each in Image.Resampling if each != Image.Resampling.NEAREST]
_GREY, _GREY_COLUMNS = (128, 128, 128), 4


def patches(
    frame: Image.Image,
    grid: tuple[int, int],
    side: int,
    rng: np.random.Generator | None = None,
    rotate: bool = False,
    fill: bool = False,
) -> np.ndarray:
    """Returns the frame's patches as bytes, (row, column, value).

    `rng` randomises the filter, the zoom and the crop. With `fill`, the zoom stops where the frame
    fills the grid.
    """
    height, width = grid[0] * side, grid[1] * side
    if rotate and 3 * frame.height >= 4 * frame.width:
        frame = frame.transpose(Image.Transpose.ROTATE_90)
        frame = ImageOps.expand(frame, (_GREY_COLUMNS, 0), _GREY)
    scales = width / frame.width, height / frame.height
    scale, resampling = min(scales), Image.Resampling.BILINEAR
    if rng:
        resampling = _FILTERS[rng.integers(len(_FILTERS))]
        widest = 0.1 + max(1, 16 * min(grid) / (9 * max(grid)))
        scale *= rng.uniform(1, widest) if fill else rng.uniform(*_ZOOM)
        scale = min(scale, max(scales)) if fill else scale
    frame = frame.resize([max(1, round(each * scale)) for each in frame.size], resampling)
    spare = max(0, frame.width - width), max(0, frame.height - height)
    left, top = (int(rng.integers(each + 1)) if rng else 0 for each in spare)
    # Cropping past the frame's edge pads with zeros.
    pixels = np.asarray(frame.crop((left, top, left + width, top + height)))
    return rearrange(pixels, "(h i) (w j) c -> h w (i j c)", i=side, j=side)


def clip_starts(frames: int, length: int, rng: np.random.Generator | None = None) -> np.ndarray:
    """Returns the first spectrogram frame of each clip.

    The unused frames lie before, between and after the clips, in equal gaps unless `rng` is given.
    """
    gaps = rng.random(CLIPS + 1) if rng else np.ones(CLIPS + 1)
    before = (frames - CLIPS * length) * gaps.cumsum()[:CLIPS] / gaps.sum()
    return before.astype(int) + length * np.arange(CLIPS)


def clips(segment: Segment | Moment, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns a segment's clips as (clip, frame, feature). The last feature is the speed."""
    bands = segment.spectrogram[starts[:, None] + np.arange(length)]
    return np.concatenate(
        [bands, np.full_like(bands[..., :1], segment.speed)], -1, dtype=np.float32
    )


def clip_times(starts: np.ndarray, length: int) -> np.ndarray:
    """Returns each clip's start and end, in seconds from the segment's start."""
    return (HOP * (starts[:, None] + [0, length]) + [-WINDOW / 2, WINDOW / 2]) / RATE


def clips_at(middles: Sequence[float], times: np.ndarray) -> list[int]:
    """Returns the nearest clip to each of some words' middles, but never an earlier one again."""
    distances = np.abs(times.sum(1) / 2 - np.reshape(middles, (-1, 1)))
    return list(np.maximum.accumulate(distances.argmin(1)).tolist())
