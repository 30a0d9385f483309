"""Turns token streams and their pointers into indices, so that the twins only look things up.

Beside `images` (example, segment, row, column, value) and `audio_clips` (example, clip, frame,
feature), the joint encoder reads these, each of shape (example, sequence, position):

    tokens       the token
    source       the pooled vector that replaces it, or −1. The clips' come first, then the frames'.
    label        positions attend to those of equal label, and padding has −1
    modulation   the position encoding's factors, with a further axis of 32

A name that ends in `_at` holds places in an example's sequences laid end to end, or −1 for none.
"""

import math
import zlib

import numpy as np

from twinstep import Batch
from twinstep_zoo.merlot_reserve import positions
from twinstep_zoo.merlot_reserve.settings import CLIPS, SPAN_STREAMS, Backbone, Pretraining
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN, LTOVPOOL, MASK, MASKAUDIO, PAD

INVALID_BELOW = -32.0
"""Separates invalid spans from valid ones, whose scores are never this low.

The original's penalty of 10⁶ left float32 no precision for the random part of the score.
"""
_VIDEO_BONUS = math.log(4)
_PADDING = {"tokens": PAD, "source": -1, "label": -1, "coordinates": 0}


def route(s: Pretraining, batch: Batch) -> Batch:
    """Builds the pretraining twins' batch from the streams and their draws.

    The draws are the columns `draw/split_STREAM` and `draw/span_uniform`.
    """
    names = [name for name in (*SPAN_STREAMS, "audio_text_matching") if name in batch]
    parts = [_video_stream(s, batch, name) for name in names[:2]]
    for name in names[2:]:
        segment = np.cumsum(batch[name] == LTOVPOOL, -1)
        parts.append(_text(s, batch[name], batch[f"{name}/audio_ptr"], segment, 0))
    joint = _finished(_joined([_padded(each, s.seq_len) for each in parts], 1))

    def pointers(kind: str) -> np.ndarray:
        columns = [_grown(batch[f"{name}/{kind}"], s.seq_len, -1) for name in names]
        return np.concatenate(columns, 1).reshape(len(columns[0]), -1)

    tokens = joint["tokens"].reshape(len(joint["tokens"]), -1)
    spans = batch["text_spans"]
    frame_at = _places(tokens == LTOVPOOL, np.cumsum(tokens == LTOVPOOL, 1) - 1, s.num_segments)
    clip_at = _places(tokens == MASKAUDIO, pointers("audio_ptr"), s.clips)
    clip_order = np.argsort(clip_at < 0, 1, kind="stable").astype(np.int32)
    span_at = _places(tokens == MASK, pointers("text_ptr"), spans.shape[1])
    stream = np.minimum(span_at // (s.num_segment_groups * s.seq_len), len(SPAN_STREAMS) - 1)
    valid = (span_at >= 0) & (spans != PAD).any(-1)
    gumbel = -np.log(-np.log(batch["draw/span_uniform"].astype(float).clip(2**-25, 1 - 2**-25)))
    score = gumbel + _VIDEO_BONUS * np.isin(stream, (0, 1)) + 2 * INVALID_BELOW * ~valid
    ids = [[zlib.crc32(span.tobytes()) >> 1 for span in example] for example in spans]
    return {
        **{name: batch[name] for name in ("images", "audio_clips", "text_spans")},
        **joint,
        "frame_at": frame_at,
        "clip_at": np.take_along_axis(clip_at, clip_order[:, : s.hidden_clips], 1),
        "clip_order": clip_order,
        "span_at": span_at,
        "span_stream": stream,
        "span_score": score.astype(np.float32),
        "span_id": np.array(ids, np.int32),
    }


def route_prompts(s: Backbone, batch: Batch, masks: int = 1) -> Batch:
    """Builds the batch for prompts, whose sequences all see their example's `present` frames.

    `tokens` and `subsegment` are (example, sequence, position). `mask_at` gets the places of each
    sequence's first `masks` MASKs.
    """
    tokens, clip = batch["tokens"], batch["subsegment"]
    examples, sequences, _ = tokens.shape
    labels = np.repeat(batch["present"][:, None] - 1, sequences, 1)
    frames = _frames(s, batch["images"].shape, np.indices(labels.shape)[2], labels)
    joint = _finished(_joined([_text(s, tokens, clip, clip // CLIPS, 0), frames], 2))
    is_mask = joint["tokens"] == MASK
    within = np.cumsum(is_mask, -1) - 1
    number = within + masks * np.arange(sequences)[:, None]
    wanted = (is_mask & (within < masks)).reshape(examples, -1)
    mask_at = _places(wanted, number.reshape(examples, -1), sequences * masks)
    return {name: batch[name] for name in ("images", "audio_clips")} | joint | {"mask_at": mask_at}


def _video_stream(s: Pretraining, batch: Batch, name: str) -> Batch:
    tokens, clip, n = batch[name], batch[f"{name}/audio_ptr"], s.group_segments
    videos = batch["video_src_index"].reshape(len(tokens), -1, n)
    labels = 2 * videos + (np.arange(n) >= batch[f"draw/split_{name}"][..., None])
    segment = clip // CLIPS % n
    text = _text(s, tokens, clip, segment, np.take_along_axis(labels, segment, -1))
    numbers = np.broadcast_to(np.arange(s.num_segments).reshape(-1, n), labels.shape)
    return _joined([text, _frames(s, batch["images"].shape, numbers, labels)], 2)


def _text(
    s: Backbone, tokens: np.ndarray, clip: np.ndarray, segment: np.ndarray, label: np.ndarray | int
) -> Batch:
    sound, pooled = tokens == AUDIOSPAN, s.audio_token_length
    coordinates = np.zeros((*tokens.shape, 4))
    coordinates[..., 2] = segment * positions.SEGMENT_UNIT
    coordinates[..., 3] = np.arange(1, tokens.shape[-1] + 1) / s.position_unit
    return {
        "tokens": tokens,
        "source": np.where(sound, clip * pooled + (np.cumsum(sound, -1) - 1) % pooled, -1),
        "label": np.where(tokens == PAD, -1, label),
        "coordinates": coordinates,
    }


def _frames(s: Backbone, shape: tuple[int, ...], numbers: np.ndarray, labels: np.ndarray) -> Batch:
    """Returns the columns of the positions that hold pooled frame vectors.

    `numbers` and `labels` are (example, sequence, frame), and `shape` is that of `images`.
    """
    grid = positions.grid(*s.pooled_grid(shape[2:4]))
    after_clips = shape[1] * CLIPS * s.audio_token_length
    source = after_clips + numbers[..., None] * len(grid) + np.arange(len(grid))
    coordinates = np.zeros((*source.shape, 4))
    coordinates[..., :2] = grid
    coordinates[..., 2] = np.arange(numbers.shape[2])[:, None] * positions.SEGMENT_UNIT
    flat = (*numbers.shape[:2], -1)
    return {
        "tokens": np.full_like(source, PAD).reshape(flat),
        "source": source.reshape(flat),
        "label": np.repeat(labels, len(grid), -1),
        "coordinates": coordinates.reshape(*flat, 4),
    }


def _grown(column: np.ndarray, length: int, filler: int) -> np.ndarray:
    grown = np.full((*column.shape[:2], length, *column.shape[3:]), filler, column.dtype)
    grown[:, :, : column.shape[2]] = column
    return grown


def _padded(part: Batch, length: int) -> Batch:
    return {name: _grown(column, length, _PADDING[name]) for name, column in part.items()}


def _joined(parts: list[Batch], axis: int) -> Batch:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


def _finished(joint: Batch) -> Batch:
    modulation = positions.modulation(joint.pop("coordinates"))
    return {name: each.astype(np.int32) for name, each in joint.items()} | {
        "modulation": modulation
    }


def _places(marked: np.ndarray, number: np.ndarray, count: int) -> np.ndarray:
    """Returns, for each example and each number below `count`, the marked place with that number.

    The place is −1 where there is none.
    """
    places = np.full((len(marked), count), -1, np.int32)
    examples, at = np.nonzero(marked)
    places[examples, number[examples, at]] = at
    return places
