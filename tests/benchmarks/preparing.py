"""The whole of `twinstep prepare` on videos, on two cores against one."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from contest import contest

VIDEOS, SECONDS, FPS, RATE, SIZE = 32, 60, 25, 44100, (640, 360)


def write_video(path):
    """H.264 and AAC, as a download has them: a photograph that pans, with noise for sound."""
    import av
    from sklearn.datasets import load_sample_images

    photograph, rng = np.tile(load_sample_images().images[0], (1, 2, 1)), np.random.default_rng(0)
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", FPS, options={"preset": "veryfast"})
        video.width, video.height = SIZE
        audio = file.add_stream("aac", RATE, layout="mono")
        for second in range(SECONDS):
            for number in range(second * FPS, (second + 1) * FPS):
                pixels = photograph[: SIZE[1], 3 * number % SIZE[0] :][:, : SIZE[0]]
                file.mux(video.encode(av.VideoFrame.from_ndarray(pixels.copy())))
            noise = rng.uniform(-0.2, 0.2, (1, RATE)).astype("f4")
            frame = av.AudioFrame.from_ndarray(noise, "flt", "mono")
            frame.sample_rate, frame.pts = RATE, second * RATE
            file.mux(audio.encode(frame))
        file.mux([*video.encode(None), *audio.encode(None)])


def videos():
    """Copies of one video, since encoding takes longer than all that is measured."""
    root = Path(tempfile.mkdtemp())
    write_video(root / "0.mp4")
    for number in range(VIDEOS):
        if number:
            shutil.copy(root / "0.mp4", root / f"{number}.mp4")
        cues = [f"00:{s:02}.100 --> 00:{s:02}.900\nword {number} {s}\n" for s in range(SECONDS)]
        (root / f"{number}.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    return root


def seconds_on(cores, root):
    """Returns the time of the whole command, with an empty cache."""
    command = [sys.executable, "-m", "twinstep", "prepare", "+experiment=merlot_reserve"]
    command += ["dataset=videos", f"dataset.root={root}"]
    command += ["++dataset.segment_seconds=5", "++dataset.frame_size=[288,512]"]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": folder},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - started


def prepare():
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        print("The benchmark prepare needs two cores.")
        return
    root = videos()
    turns = (functools.partial(seconds_on, cores[:count], root) for count in (2, 1))
    yield contest("prepare", *turns, unit="s", scale=1, fewest=6)
