"""Writes small sets in the layouts of VCR's and TVQA's downloads.

All questions have the same words. A VCR picture's colour gives its answers. A TVQA clip's subtitles
and the pitch of its sound each give its answer, and its frames give only their own number.
"""

import json

import av
import numpy as np
from PIL import Image

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200), "grey": (99,) * 3}
THINGS = "tea", "keys", "books", "hats", "cake"
TINY = (
    "model=merlot_reserve_choice",
    "model.output_grid=[2,4]",
    "model.audio_seq_length=60",
    "model.joint_num_layers=1",
    "backend.precision=fp32",
    "dataset.workers=0",
)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_vcr(root, count=8):
    """The same pictures are asked about in every split."""
    (movie := root / "vcr1images" / "movieclips_Heat").mkdir(parents=True)
    objects, rows = ["person", "person", "cup", "person"], []
    boxes = [[4, 4, 20, 40, 0.9], [30, 8, 44, 40, 0.9], [60, 20, 80, 44, 0.8], [50, 2, 58, 9, 0.7]]
    for number in range(count):
        Image.new("RGB", (96, 54), list(COLOURS.values())[number % 4]).save(movie / f"{number}.jpg")
        metadata = {"boxes": boxes, "segms": [], "names": objects, "width": 96, "height": 54}
        (movie / f"{number}.json").write_text(json.dumps(metadata))
        rows.append(
            {
                "objects": objects,
                "img_fn": f"{movie.name}/{number}.jpg",
                "metadata_fn": f"{movie.name}/{number}.json",
                "question": ["What", "does", [1], "see", "?"],
                "answer_choices": [["It", "'", "s", name, "."] for name in COLOURS],
                "rationale_choices": [[[2], "holds", thing, "."] for thing in THINGS[:4]],
            }
        )
    for split in ("train", "val", "test"):
        named = [row | {"annot_id": f"{split}-{3 * n}"} for n, row in enumerate(rows)]
        for number, row in enumerate(named if split != "test" else ()):
            row |= {"answer_label": number % 4, "rationale_label": 3 - number % 4}
        write_lines(root / f"{split}.jsonl", named[::-1])
    return root


def write_tone(path, hertz, seconds, start=0.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    times = np.arange(round(16000 * seconds)) / 16000
    samples = (0.3 * np.sin(2 * np.pi * hertz * times) * (times >= start)).astype(np.float32)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mp3", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = 16000
        file.mux([*stream.encode(frame), *stream.encode(None)])


def write_tvqa(root, count=5, seconds=6):
    rows = []
    for number in range(count):
        show, sounds = ("bbt", "bbt_new") if number % 2 else ("castle", "castle")
        name, thing = f"{show}_s01e01_seg02_clip_{number:02d}", THINGS[number % 5]
        (frames := root / "tvqa_frames/frames_hq" / f"{show}_frames" / name).mkdir(parents=True)
        for frame in range(1, 3 * seconds + 2):
            Image.new("RGB", (32, 18), (frame,) * 3).save(frames / f"{frame:05d}.jpg", quality=95)
        sound = root / "tvqa_frames/audios" / sounds / f"{show}_audios" / f"{name}.mp3"
        write_tone(sound, 250 * 2 ** (number % 5), seconds + 0.3)
        (root / "tvqa_subtitles").mkdir(exist_ok=True)
        cue = f"1\n00:00:02,000 --> 00:00:03,500\n(Ann:)I brought\n{thing}.\n\n"
        (root / "tvqa_subtitles" / f"{name}.srt").write_text(cue)
        row = {"q": "What did Ann bring?", "ts": "1.5-4.0", "vid_name": name, "show_name": show}
        rows.append(row | {f"a{n}": each for n, each in enumerate(THINGS)})
    for first, split in {0: "train", 100: "val", 150000: "test_public"}.items():
        named = [row | {"qid": first + n} for n, row in enumerate(rows)]
        for number, row in enumerate(named if split != "test_public" else ()):
            row["answer_idx"] = number % 5
        write_lines(root / "tvqa_qa_release" / f"tvqa_{split}.jsonl", named)
    return root
