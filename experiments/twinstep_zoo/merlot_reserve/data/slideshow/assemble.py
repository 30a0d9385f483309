"""Makes the files in this folder, with Debian's espeak-ng and the extra `video`:

python -m twinstep_zoo.merlot_reserve.data.slideshow.assemble FOLDER
"""

import io
import json
import subprocess
import sys
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image

from twinstep.images import twemoji_pictures

NAMES = """anchor avocado balloon banana bell bicycle broccoli butterfly cactus camel candle carrot
crab crown dolphin elephant fire guitar hamburger key lemon lion mushroom octopus penguin pizza
rainbow rocket snowman strawberry turtle umbrella""".split()  # noqa: SIM905
VOICES = {
    "train": ["en-us", "en-gb", "en-us+f2", "en-gb+f3", "en-us+m3", "en-gb+m1"] * 2,
    "val": ["en-us+m2", "en-gb+f1", "en-us+f4", "en-gb+m4"],
}
SLIDES, SLIDE_SECONDS, SAYINGS = 16, 4, 4
RATE, SIDE, FRAME_RATE, ANSWERS = 22050, 64, 2, 4


def spoken(name: str, voice: str, speed: int) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), name]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        assert file.getframerate() == RATE
        return np.trim_zeros(np.frombuffer(file.readframes(10 * RATE), np.int16))


def slide(name: str) -> Image.Image:
    png = next(png for _, each, png in twemoji_pictures() if each == name)
    picture = Image.open(io.BytesIO(png)).convert("RGBA").resize((SIDE, SIDE))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def stamp(sample: int | np.integer) -> str:
    minutes, seconds = divmod(sample / RATE, 60)
    return f"{minutes:02.0f}:{seconds:06.3f}"


def write_video(path: Path, names: Sequence[str], voice: str, rng: np.random.Generator) -> None:
    sound, cues = np.zeros(len(names) * SLIDE_SECONDS * RATE, np.int16), ["WEBVTT"]
    turn = SLIDE_SECONDS * RATE // SAYINGS
    for number, name in enumerate(np.repeat(names, SAYINGS)):
        said = spoken(name, voice, int(rng.integers(160, 200)))[: turn - RATE // 5]
        # The pause keeps the next cue from looking like a rolling caption's repeat.
        start = number * turn + rng.integers(turn - len(said) - RATE // 6)
        sound[start : start + len(said)] = said
        cues.append(f"{stamp(start)} --> {stamp(start + len(said))}\n{name}")
    path.with_suffix(".vtt").write_text("\n\n".join(cues) + "\n")
    with av.open(path, "w") as file:
        video = file.add_stream("libvpx-vp9", FRAME_RATE, {"crf": "30", "b": "0"})
        video.width = video.height = SIDE
        audio = file.add_stream("libopus", 24000, layout="mono", bit_rate=12000)
        for name in np.repeat(names, SLIDE_SECONDS * FRAME_RATE):
            file.mux(video.encode(av.VideoFrame.from_image(slide(name))))
        track = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
        track.sample_rate, track.pts = RATE, 0
        file.mux([*video.encode(None), *audio.encode(track), *audio.encode(None)])


def questions(video: str, names: Sequence[str], rng: np.random.Generator) -> Iterator[str]:
    for number, name in enumerate(names):
        for start in (0.0, 0.5, 1.0):
            answers = rng.choice([each for each in NAMES if each != name], ANSWERS, False).tolist()
            answers[label := int(rng.integers(ANSWERS))] = name
            asked = {"video": video, "start": number * SLIDE_SECONDS + start, "question": "it is"}
            yield json.dumps(asked | {"answers": answers, "label": label})


def assemble(folder: Path) -> None:
    rng = np.random.default_rng(0)
    lines: list[str] = []
    for split, voices in VOICES.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        rounds = [rng.permutation(NAMES) for _ in range(len(voices) * SLIDES // len(NAMES))]
        for number, names in enumerate(np.reshape(rounds, (-1, SLIDES)).tolist()):
            write_video(folder / (video := f"{split}/{number:02}.webm"), names, voices[number], rng)
            lines += questions(video, names, rng)
    (folder / "questions.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    assemble(Path(sys.argv[1]))
