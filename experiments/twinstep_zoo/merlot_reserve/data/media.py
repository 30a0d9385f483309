"""Decodes sound and frames with PyAV, holding little more than one segment in memory."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from twinstep.errors import import_extra
from twinstep_zoo.merlot_reserve.data.spectrogram import RATE
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable

FORMAT_1_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
SUFFIXES = (
    *FORMAT_1_SUFFIXES,
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".flv", ".f4v", ".wmv", ".asf", ".ogv"),
    *(".3gp", ".3g2", ".qt", ".mxf"),
)
MOST_HOURS = 100
# Playlist formats are left out, so that a file cannot name other files or addresses to be read.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,image2,png_pipe,jpeg_pipe,webp_pipe"
_DRIFT = RATE // 20
"""Sets how many samples the sound may drift from its time stamps before it is realigned."""
_MISSING_SECONDS = 1.5
_DARK, _WIDEST_BORDER = 32, 0.2


@dataclass(frozen=True)
class Survey:
    seconds: float
    peak: float
    """Holds the sound's largest absolute sample, or 0 if there is no sound."""


def _major(av: Any) -> int:
    return int(av.__version__.split(".")[0])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    av = import_extra("av", "video")
    try:
        options = {"format_whitelist": _FORMATS, "pattern_type": "none"}
        # Before PyAV 19, a title that is not UTF-8 is an error by default.
        lenient = {"metadata_errors": "ignore"} if _major(av) < 19 else {}
        with av.open(f"file:{path}", container_options=options, **lenient) as file:
            yield file
    except (av.FFmpegError, OSError) as error:
        raise Unusable(f"has a broken stream: {error.strerror}") from None


def _pictures(file: Any) -> Any:
    covers = import_extra("av", "video").stream.Disposition.attached_pic
    if not (streams := [each for each in file.streams.video if not each.disposition & covers]):
        raise Unusable("has no picture")
    return streams[0]


def _origin(file: Any) -> float:
    """Returns the file's start time in seconds. Subtitles count from it, and it need not be 0."""
    return max(0, file.start_time or 0) / 1e6


def has_sound_track(path: Path) -> bool:
    """Returns whether the file has an audio stream, reading only its header."""
    with _opened(path) as file:
        _pictures(file)
        return bool(file.streams.audio)


def survey(path: Path) -> Survey:
    with _opened(path) as file:
        _pictures(file)
        end, origin, declared = 0.0, _origin(file), (file.duration or 0) / 1e6
        for packet in file.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    if end < declared - _MISSING_SECONDS:
        raise Unusable(f"has a broken stream: it ends after {end:.1f} of {declared:.1f} seconds")
    if end - origin > 3600 * MOST_HOURS:
        raise Unusable(f"is longer than {MOST_HOURS} hours")
    peak = 0.0
    for chunk in _sound(path):
        peak = np.abs(chunk).max(initial=peak)
    if not np.isfinite(peak):
        raise Unusable("has a broken stream: its sound is not finite")
    return Survey(end - origin, float(peak))


def sounds(path: Path, spans: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
    """Yields the samples of each (start, end) span, padded with silence after the track ends.

    The spans must be sorted by their starts.
    """
    chunks, held, first = _sound(path), np.zeros(0, np.float32), 0
    for start, end in spans:
        pieces, reached = [held], first + len(held)
        while reached < end:
            chunk = next(chunks, None)
            chunk = np.zeros(RATE, np.float32) if chunk is None else chunk
            if reached <= start:
                pieces, first = [], reached
            pieces.append(chunk)
            reached += len(chunk)
        held, first = np.concatenate(pieces)[start - first :], start
        yield held[: end - start]


def _sound(path: Path) -> Iterator[np.ndarray]:
    """Yields mono chunks at `RATE` from time zero, with silence for a late start or for gaps."""
    with _opened(path) as file:
        if not file.streams.audio:
            return
        origin, written = _origin(file), 0
        for frame in _resampled(_decoded(file, file.streams.best("audio"))):
            samples = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
            late = 0 if frame.time is None else round((frame.time - origin) * RATE) - written
            if late > 3600 * MOST_HOURS * RATE:
                raise Unusable("has a broken stream: its sound's time stamps jump")
            if abs(late) > _DRIFT or not written:
                for done in range(0, late, RATE):
                    yield np.zeros(min(RATE, late - done), np.float32)
                samples, written = samples[max(0, -late) :], written + max(0, late)
            written += len(samples)
            yield samples


def _resampled(frames: Iterator[Any]) -> Iterator[Any]:
    av, resampler, kind, expected = import_extra("av", "video"), None, None, 0.0
    for frame in frames:
        new = frame.format.name, frame.layout.name, frame.sample_rate
        jumps = frame.time is not None and abs(frame.time - expected) > _DRIFT / RATE
        if resampler is None or new != kind or jumps:
            yield from resampler.resample(None) if resampler else ()
            resampler, kind = av.AudioResampler("flt", rate=RATE), new
        expected = (frame.time or 0.0) + frame.samples / frame.sample_rate
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


def _decoded(file: Any, stream: Any) -> Iterator[Any]:
    if stream.codec_context is None:
        raise Unusable(f"has {stream.type} in a format that PyAV cannot decode")
    stream.codec_context.thread_count = 1  # Each core has its own video.
    for frame in file.decode(stream):
        if frame.is_corrupt:
            raise Unusable(f"has a broken stream: its {stream.type} at {frame.time or 0:.1f} s")
        yield frame


def frames(path: Path, times: Iterable[float], size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yields the frame on screen at each of `times`, which must be ascending.

    Each frame is turned upright, trimmed of dark borders, and shrunk to fit `size`.
    """
    with _opened(path) as file:
        stream, origin = _pictures(file), _origin(file)
        decoded = _decoded(file, stream)
        if (shown := next(decoded, None)) is None:
            raise Unusable("has no picture")
        coming = next(decoded, None)
        # All frames share one converter: setting it up takes longer than converting a small frame.
        converter = (av := import_extra("av", "video")).video.reformatter.VideoReformatter()
        options = {"format": "rgb24"} | ({"threads": 1} if _major(av) >= 18 else {})
        for time in times:
            while coming is not None and (coming.time or 0) - origin <= time:
                shown, coming = coming, next(decoded, None)
            width = max(1, round(shown.width * (stream.sample_aspect_ratio or 1)))
            image = Image.fromarray(converter.reformat(shown, width, **options).to_ndarray())
            yield _shrunk(_trimmed(image.rotate(shown.rotation, expand=True)), size)


def _trimmed(image: Image.Image) -> Image.Image:
    width, height = image.size
    bright = image.point(3 * ([0] * _DARK + [255] * (256 - _DARK))).getbbox()
    left, top, right, bottom = bright or (0, 0, width, height)
    x, y = int(width * _WIDEST_BORDER), int(height * _WIDEST_BORDER)
    return image.crop((min(left, x), min(top, y), max(right, width - x), max(bottom, height - y)))


def _shrunk(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    image.thumbnail(sorted(size, reverse=image.width > image.height))  # type: ignore[arg-type]
    return image
