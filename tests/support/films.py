"""Small videos whose picture and sound both tell the time."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

CODECS = {".mp4": ("libx264", "aac"), ".webm": ("libvpx", "libopus"), ".mkv": ("mpeg4", "flac")}
CODECS |= dict.fromkeys([".mpeg", ".ts"], ("mpeg2video", "mp2"))
CODECS |= {".flv": ("flv", "aac"), ".wmv": ("wmv2", "mp2"), ".ogv": ("libvpx", "libopus")}
TONE_FROM, TONE_TO = 2.0, 3.0
"""The only loud second."""


def brightness(time):
    return 60 + 20 * (time % 8)


def write_film(
    path, seconds=6, fps=5, rate=16000, layout="mono", volume=0.3, size=(32, 24), **oddities
):
    """`rate=None` leaves the sound out. Oddities: `border`, `rotation`, `sound_from`, `origin`."""
    path, origin = Path(path), oddities.get("origin", 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture_codec, sound_codec = CODECS[path.suffix.lower()]
    with av.open(str(path), "w") as file:
        video = file.add_stream(picture_codec, Fraction(fps))
        video.width, video.height = size
        if "rotation" in oddities:
            video.set_display_rotation(oddities["rotation"])
        audio = file.add_stream(sound_codec, rate, layout=layout) if rate else None
        for second in range(seconds):
            for number in range(int(np.ceil(second * fps)), int(np.ceil((second + 1) * fps))):
                pixels = np.full((size[1], size[0], 3), brightness(float(number / fps)), np.uint8)
                pixels[:, : oddities.get("border", 0)] = 0
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = number + int(origin * fps), 1 / Fraction(fps)
                file.mux(video.encode(frame))
            if audio and second >= oddities.get("sound_from", 0):
                loud = volume * (TONE_FROM <= second < TONE_TO)
                wave = (loud * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate)).astype("f4")
                packed = np.repeat(wave, audio.layout.nb_channels)[None]
                frame = av.AudioFrame.from_ndarray(packed, "flt", layout)
                frame.sample_rate, frame.pts = rate, (origin + second) * rate
                frame.time_base = Fraction(1, rate)
                file.mux(audio.encode(frame))
        file.mux([*video.encode(None), *(audio.encode(None) if audio else ())])
    return path


def write_subtitles(path, seconds=6):
    """The word `wN` is said in the middle of second N."""
    stamps = [f"00:{second // 60:02}:{second % 60:02}" for second in range(seconds)]
    cues = [f"{n + 1}\n{stamp},300 --> {stamp},700\nw{n}\n" for n, stamp in enumerate(stamps)]
    Path(path).write_text("\n".join(cues))


def write_subtitled(path, seconds=6, **options):
    write_subtitles(write_film(path, seconds, **options).with_suffix(".srt"), seconds)
    return Path(path)
