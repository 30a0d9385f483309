"""Computes log-mel spectrograms. At speed v, a segment v times as long gives as many frames."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE, WINDOW, HOP, BANDS = 22050, 1536, 588, 64
_LOWEST_HZ, _FLOOR = 20, 0.1
# Slaney's scale is linear up to a kilohertz, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def samples_in(seconds: float) -> int:
    return round(seconds * RATE)


def frames_in(seconds: float) -> int:
    return 1 + samples_in(seconds) // HOP


def log_mel(waveform: np.ndarray, speed: int = 1) -> np.ndarray:
    """Returns the spectrogram as (frame, band). `speed` multiplies the window and the hop."""
    size = WINDOW * speed
    windows = sliding_window_view(np.pad(waveform, size // 2, "reflect"), size)[:: HOP * speed]
    power = np.square(np.abs(np.fft.rfft(windows * np.hanning(size))))
    return np.log1p(power @ _filters(size) / _FLOOR).astype(np.float32)


@functools.cache
def _filters(size: int) -> np.ndarray:
    """Returns triangular mel filters of equal area, as (frequency, band)."""
    highest = _KNEE_MEL + np.log(RATE / 2 / _KNEE_HZ) / _LOG_STEP
    mels = np.linspace(_LOWEST_HZ * _KNEE_MEL / _KNEE_HZ, highest, BANDS + 2)
    edges = _KNEE_HZ * np.where(
        mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) * _LOG_STEP)
    )
    hertz = np.fft.rfftfreq(size, 1 / RATE)[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return triangles.clip(min=0) * 2 / (high - low)
