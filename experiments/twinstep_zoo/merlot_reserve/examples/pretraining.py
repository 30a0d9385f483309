"""Makes a pretraining example of consecutive segments, anew on each read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twinstep import Batch, Draws
from twinstep_zoo.merlot_reserve.data.segments import Moment, Token
from twinstep_zoo.merlot_reserve.examples import streams, views
from twinstep_zoo.merlot_reserve.examples.random_text import random_text
from twinstep_zoo.merlot_reserve.examples.streams import Row
from twinstep_zoo.merlot_reserve.settings import SPAN_STREAMS, Grid, Pretraining
from twinstep_zoo.merlot_reserve.tokens import PAD


@dataclass(frozen=True)
class Material:
    """Holds what one example is made of, whether it comes from videos or from a record."""

    moments: Sequence[Moment]
    seconds: float
    """Gives the length of a segment at speed 1."""
    videos: np.ndarray
    """Numbers each segment's video."""
    metadata: Sequence[list[int]]
    """Holds the tokens of each field that describes the first video, after those of its name."""
    prose: Callable[[np.random.Generator], list[int]] | None
    """Returns the tokens of some unrelated text."""
    is_wordlike: Callable[[int], bool]


def example(s: Pretraining, material: Material, draws: Draws, rng: np.random.Generator) -> Batch:
    """Returns the frames, the clips, the streams with their pointers, and the hidden spans."""
    framing = rng if draws.stream == "train" else None, not s.whole_frames, s.whole_frames
    grid, clips, rows = grid_at(s, draws), [], []
    frames = [views.patches(m.frame, grid, s.vit_patch_size, *framing) for m in material.moments]
    for number, (moment, video) in enumerate(zip(material.moments, material.videos, strict=True)):
        starts = views.clip_starts(len(moment.spectrogram), s.audio_seq_length, rng)
        clips.append(views.clips(moment, starts, s.audio_seq_length))
        rows += _rows(s, moment.tokens, starts, number * material.seconds, video)
    first, second = np.sort(rng.permutation(s.clips)[: 2 * s.hidden_clips].reshape(2, -1))
    made = {
        "text2audio": streams.text2audio(s, rows, first.tolist(), rng),
        "audio2text": streams.audio2text(s, rows, second.tolist(), rng),
        "audio_text_matching": streams.audio_text_matching(s, rows, material.metadata, rng),
    }
    if material.prose:
        made["random_text"] = random_text(s, material.prose(rng), material.is_wordlike, rng)
    found = {
        "images": np.stack(frames),
        "audio_clips": np.concatenate(clips),
        "text_spans": padded_spans(s, [span for each in made.values() for span in each.spans]),
        "video_src_index": material.videos,
    }
    for name, stream in made.items():
        for column, suffix in enumerate(("", "/audio_ptr", "/text_ptr")):
            found[name + suffix] = stream.sequences[..., column]
    return found


def blank_example(s: Pretraining, prose: bool, grid: Grid) -> Batch:
    """Returns zeros in the shapes of an example."""
    shapes = dict.fromkeys(SPAN_STREAMS[:2], (s.num_segment_groups, s.lang_seq_len))
    shapes |= dict.fromkeys(["audio_text_matching", *["random_text"] * prose], (1, s.seq_len))
    shapes |= {f"{n}/{p}": each for n, each in shapes.items() for p in ("audio_ptr", "text_ptr")}
    shapes["text_spans"] = 2 * s.hidden_clips + prose * s.text_span_budget, s.text_span_length
    return {name: np.zeros(each, np.int32) for name, each in shapes.items()} | {
        "images": np.zeros((s.num_segments, *grid, 3 * s.vit_patch_size**2), np.uint8),
        "audio_clips": s.blank(s.num_segments)["audio_clips"][0],
        "video_src_index": np.zeros(s.num_segments, np.int32),
    }


def grid_at(s: Pretraining, draws: Draws) -> Grid:
    return s.odd_step_grid if s.odd_step_grid and draws.step % 2 else s.output_grid


def padded_spans(s: Pretraining, spans: Sequence[list[int]]) -> np.ndarray:
    length = s.text_span_length
    return np.array([(span + [PAD] * length)[:length] for span in spans], np.int32)


def _rows(
    s: Pretraining, tokens: Sequence[Token], starts: np.ndarray, offset: float, video: int
) -> list[Row]:
    times = offset + views.clip_times(starts, s.audio_seq_length)
    rows = [Row([], start, end, video) for start, end in times.tolist()]
    middles = [offset + token.middle for token in tokens]
    for token, middle, clip in zip(tokens, middles, views.clips_at(middles, times), strict=True):
        rows[clip].tokens.append(Token(token.id, middle))
    return rows
