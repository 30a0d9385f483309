"""Chooses the segments that a TVQA question sees, and analyses their sound.

Times are counted in ticks, of which there are three a second, as the clips have frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep.errors import import_extra
from twinstep.images import Damaged
from twinstep_zoo.merlot_reserve.data.cues import Cue
from twinstep_zoo.merlot_reserve.data.spectrogram import BANDS, log_mel
from twinstep_zoo.merlot_reserve.settings import AUDIO_FEATURES, CLIPS
from twinstep_zoo.merlot_reserve.tasks import pictures
from twinstep_zoo.merlot_reserve.tasks.questions import TVQA_CLIP_FRAMES, TVQA_SEGMENTS

TICKS = 3
RATE = 22620
"""Sets the sample rate at which a segment gives 180 frames, when it is analysed as 22,050 Hz."""
LONGEST_SECONDS = 3600
_HALF = 7
"""Gives half of a segment's length, in ticks."""
# Playlist formats are left out, so that a file cannot name other files or addresses to be read.
_FORMATS = "mp3,wav,flac,ogg,mov"


@dataclass(frozen=True)
class Segments:
    middles: list[int]
    """Holds the middle tick of each of the consecutive segments."""
    central: int
    """Holds the place among them of the one that the others grew from."""
    interval: tuple[float, float]
    """Holds the annotated interval within the clip, in seconds."""

    @property
    def bounds(self) -> list[float]:
        """Returns the start of each segment and the end of the last, in seconds."""
        return [(each - _HALF) / TICKS for each in [*self.middles, self.middles[-1] + 2 * _HALF]]

    @property
    def located(self) -> str:
        """Says where the interval lies, as percentages of the segments' span."""
        first, *_, last = self.bounds
        return " to ".join(
            str(int((each - first) / (last - first) * 100)) for each in self.interval
        )

    def frames(self, count: int) -> list[int]:
        """Returns the number of each segment's frame, in a clip with frames 1 to `count`."""
        return [min(max(each + 1, 1), count) for each in self.middles]

    def subtitles(self, cues: Sequence[Cue]) -> list[str]:
        """Returns each segment's text. A cue belongs where its midpoint falls."""
        bounds = self.bounds
        # As in the original, a segment owns its end, and only the central one also its start.
        bounds[self.central] -= 1e-8
        places = np.searchsorted(bounds, [(cue.start + cue.end) / 2 for cue in cues]) - 1
        placed = list(zip(cues, places, strict=True))
        return [
            " ".join(word for cue, at in placed if at == segment for word in cue.words)
            for segment in range(len(self.middles))
        ]

    def spectrograms(self, waveform: np.ndarray) -> tuple[list[bytes], float]:
        """Returns a JPEG for each segment, and the factor from features to grey levels.

        The released weights were trained on sound that was stored like this.
        """
        found = []
        for middle in self.middles:
            at = np.arange((middle - _HALF) * RATE // TICKS, (middle + _HALF) * RATE // TICKS)
            samples = waveform.take(at, mode="clip") * ((at >= 0) & (at < len(waveform)))
            found.append(np.pad(log_mel(samples), [(0, 0), (0, 1)], constant_values=1))
        magic = 255 / max(float(np.percentile(found, 99)), 1)
        levels = np.minimum(np.multiply(found, magic), 255).astype(np.uint8)
        return [pictures.as_jpeg(each) for each in levels], magic


def around(interval: Sequence[float] | None, frames: int) -> Segments:
    """Grows segments outwards from the interval's middle. Without one, it is the whole clip."""
    last = frames - 1
    start, end = interval or (0, last / TICKS)
    start, end = max(start, 0), min(end, last / TICKS)
    middle = round((start + end) / 2 * TICKS)
    others = (middle + 2 * _HALF * side * n for n in range(1, TVQA_SEGMENTS) for side in (-1, 1))
    within = [each for each in others if -_HALF <= each <= last + _HALF]
    middles = sorted([middle, *within][:TVQA_SEGMENTS])
    return Segments(middles, middles.index(middle), (start, end))


def stored_bands(content: bytes, magic: float, name: object) -> np.ndarray:
    """Decodes one of `Segments.spectrograms`, as (frame, band)."""
    levels = np.asarray(pictures.decoded(content, name, channels=1), np.float32)
    if levels.shape != (expected := (CLIPS * TVQA_CLIP_FRAMES, AUDIO_FEATURES)):
        raise Damaged(f"needs {name} in the shape {expected}, not {levels.shape}")
    return levels[:, :BANDS] / np.float32(magic)


def waveform_of(path: Path) -> tuple[np.ndarray, int]:
    """Returns the peak-normalised mono samples, and how many packets could not be decoded."""
    av, chunks, lost, samples = import_extra("av", "video"), [], 0, 0
    try:
        with av.open(f"file:{path}", container_options={"format_whitelist": _FORMATS}) as file:
            resampler = av.AudioResampler("s16", "mono", RATE)
            for packet in file.demux(file.streams.audio[0]):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # FFmpeg, which the original ran, skips these too.
                    frames, lost = [], lost + 1
                for chunk in (each for frame in frames for each in resampler.resample(frame)):
                    chunks.append(chunk.to_ndarray()[0])
                    samples += chunk.samples
                if samples > LONGEST_SECONDS * RATE:
                    raise Damaged(f"needs {path}, which is longer than {LONGEST_SECONDS} seconds")
            chunks += [each.to_ndarray()[0] for each in resampler.resample(None)]
    except (av.FFmpegError, OSError, ValueError, IndexError) as error:
        reason = getattr(error, "strerror", None) or "no stream of one format"
        raise Damaged(f"needs {path}, which cannot be read as sound: {reason}") from None
    if not chunks:
        raise Damaged(f"needs {path}, which holds no sound")
    waveform = np.concatenate(chunks).astype(np.float32)
    return waveform / max(np.abs(waveform).max(), 1), lost
