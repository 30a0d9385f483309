"""Brings 16-bit, 32-bit and float pixels to 8 bits, by one scale for all pictures of a dataset."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinstep import terminal

PixelRange = tuple[float, float]
"""Holds the stored values that become black and white."""

_DARK = 1 / 16
_BRIGHTEST_SHARE = 0.999
_VALUES_FOR_QUANTILE = 2**16
_FAR = 8
"""Sets how many times the span of all other values an outlier lies away from them."""


class Levels(NamedTuple):
    """Describes the values of one picture that has more than 8 bits."""

    low: float
    high: float
    bright: float
    """Holds the highest value but for a few, which may be a sensor's hot pixels."""
    is_float: bool
    dim: float
    """Holds the lowest value but for a few."""
    outliers: Sequence[float]
    """Lists a no-data value and that of a hot pixel, if any, which `low` and `high` leave out."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Levels":
        values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
        values = values if values.size else np.zeros(1)
        low, high = float(values.min()), float(values.max())
        outliers = []
        # Only one value at each end is clipped, since a quantile would clip sparse stars or cells.
        if (inner := values[(values > low) & (values < high)]).size:
            least, most = float(inner.min()), float(inner.max())
            if least < most and high - most > _FAR * (most - (least if low < 0 else low)):
                rest = values[values < high]
                if values.size - rest.size <= max(1, values.size * (1 - _BRIGHTEST_SHARE)):
                    outliers, high = [high], most
                values = rest
            if least < most and low < 0 and least - low > _FAR * (high - least):
                outliers, values, low = [low, *outliers], values[values > low], least
        some = values[:: 1 + values.size // _VALUES_FOR_QUANTILE]
        bright = float(np.quantile(some, _BRIGHTEST_SHARE, method="higher"))
        dim = float(np.quantile(some, 1 - _BRIGHTEST_SHARE, method="lower"))
        return cls(low, high, bright, pixels.dtype.kind == "f", dim, outliers)


def chosen_range(sample: Sequence[Levels]) -> PixelRange | None:
    """Returns the range for a dataset with these pictures, or None if all are floats up to 1.

    It runs from 0 to the largest number of as many bits as the values use, and of at least 8. With
    negative values, or only small floats, it is that of the values themselves.
    """
    outliers = {value for each in sample for value in each.outliers}
    # A tile at the edge of a map may have nothing but the no-data value.
    sample = [each for each in sample if each.low < each.high or each.low not in outliers]
    low, high = min(each.low for each in sample), max(each.high for each in sample)
    if low < 0:
        return low, high if high > low else low + 1
    if all(each.is_float for each in sample) and high < 2**4:
        if high == 0 or _DARK <= high <= 1:
            return None if all(0 <= value <= 1 for value in outliers) else (0, 1)
        return 0, high
    return 0, 2 ** max(8, math.ceil(high).bit_length()) - 1


def range_for(
    sample: Sequence[Levels], given: PixelRange | None, by_type: bool = False
) -> PixelRange | None:
    """Returns `given` or chooses a range, says which, and warns if the pictures come out dark.

    With `by_type` none is chosen, so that each picture is scaled by the whole range of its type.
    """
    if not sample:
        if given:
            terminal.warn("dataset.pixel_range has no effect on these pictures, which have 8 bits.")
        return given
    chosen = given or (None if by_type else chosen_range(sample))
    if chosen and not given:
        terminal.say(
            f"The pictures have more than 8 bits. {chosen[0]:g} becomes black and {chosen[1]:g} "
            "white, unless dataset.pixel_range=[BLACK,WHITE] says otherwise."
        )
    if not (given or by_type):
        black, white = chosen or (0, 1)
        if far := sorted({v for each in sample for v in each.outliers if not black <= v <= white}):
            terminal.warn(
                f"Some values lie far from all others, such as {far[0]:g}. They are taken for "
                "missing data or hot pixels, and become black or white."
            )
    if are_dark(sample, chosen):
        typical = np.median([each.bright for each in sample])
        terminal.warn(
            f"Most pictures come out nearly black, as their values hardly pass {typical:g}. Name "
            "the values of black and white with dataset.pixel_range=[BLACK,WHITE]."
        )
    elif _are_faint(sample, chosen):
        dim, bright = np.median([(each.dim, each.bright) for each in sample], axis=0)
        terminal.warn(
            f"Most pictures come out with few shades, as a typical one spans only {dim:g} to "
            f"{bright:g}. Name the values of black and white with "
            "dataset.pixel_range=[BLACK,WHITE]."
        )
    return chosen


def are_dark(sample: Sequence[Levels], pixel_range: PixelRange | None) -> bool:
    """Says whether most of these pictures lose their content on that scale."""

    def is_dark(each: Levels) -> bool:
        low, high = pixel_range or (0, 1 if each.is_float else 2**16 - 1)
        return each.low < each.high and (each.bright - low) / (high - low) < _DARK

    return 2 * sum(map(is_dark, sample)) > len(sample)


def _are_faint(sample: Sequence[Levels], pixel_range: PixelRange | None) -> bool:
    def is_faint(each: Levels) -> bool:
        low, high = pixel_range or (0, 1 if each.is_float else 2**16 - 1)
        return each.low < each.high and (each.bright - each.dim) / (high - low) < _DARK

    return 2 * sum(map(is_faint, sample)) > len(sample)


def scaled(pixels: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Returns uint8 pixels. Values beyond the range become black or white, and NaN black."""
    low, high = pixel_range
    shades = (pixels.astype(np.float64) - low) * (255 / (high - low))
    # A few values just past the range of the sampled pictures are to be expected.
    if np.count_nonzero(~(np.abs(shades - 127.5) <= 128)) > shades.size * (1 - _BRIGHTEST_SHARE):
        _report_clipping(low, high)
    return np.asarray(np.nan_to_num(shades).clip(0, 255).round(), np.uint8)


@functools.cache
def _report_clipping(low: float, high: float) -> None:
    terminal.warn(
        f"Some pictures have values outside the dataset.pixel_range of {low:g} to {high:g}, or "
        "NaN. Those become black or white."
    )
