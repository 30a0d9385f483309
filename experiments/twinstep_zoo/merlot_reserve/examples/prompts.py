"""Builds sequences that put a prompt among a few segments, for zero-shot use and finetuning."""

from collections.abc import Sequence

import numpy as np

from twinstep import Batch, UsageError
from twinstep_zoo.merlot_reserve.data.segments import Segment
from twinstep_zoo.merlot_reserve.examples import views
from twinstep_zoo.merlot_reserve.examples.streams import Piece, laid_out
from twinstep_zoo.merlot_reserve.settings import CLIPS, Backbone, Reads
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN, Tokenizer


def sights_and_sounds(
    s: Backbone, segments: Sequence[Segment], room: int, rng: np.random.Generator | None = None
) -> Batch:
    """Returns `images` and `audio_clips`, padded to `room` segments. `present` marks real ones."""
    starts = views.clip_starts(len(segments[0].spectrogram), s.audio_seq_length)
    padded = [*segments, *[segments[-1]] * (room - len(segments))]
    frames = [views.patches(each.frame, s.output_grid, s.vit_patch_size, rng) for each in padded]
    clips = [views.clips(each, starts, s.audio_seq_length) for each in padded]
    present = (np.arange(room) < len(segments)).astype(np.int32)
    return {"images": np.stack(frames), "audio_clips": np.concatenate(clips), "present": present}


def content(
    s: Backbone, segment: Segment, number: int, reads: Reads, tokenizer: Tokenizer
) -> list[Piece]:
    """Returns the pieces that a segment adds to a sequence: its sound clips or its words."""
    if reads == "sound":
        return [Piece([AUDIOSPAN] * s.audio_token_length, CLIPS * number + n) for n in range(CLIPS)]
    return [Piece(tokenizer.encode_word(word.text), CLIPS * number) for word in segment.words]


def fitted(s: Backbone, pieces: Sequence[Piece], prompt: Piece, subject: str) -> np.ndarray:
    """Lays out the pieces as (position, 2), with the token and the subsegment of each position.

    The words or clips furthest from `prompt` are dropped until the rest fit `lang_seq_len`.
    """
    if len(prompt.ids) > s.lang_seq_len:
        raise UsageError(
            f"{subject} takes {len(prompt.ids)} tokens, more than "
            f"model.lang_seq_len={s.lang_seq_len}."
        )
    at = next(n for n, each in enumerate(pieces) if each is prompt)
    nearest = np.argsort(np.abs(np.arange(len(pieces)) - at), kind="stable")
    fits = np.cumsum([len(pieces[n].ids) for n in nearest]) <= s.lang_seq_len
    return laid_out([pieces[n] for n in np.sort(nearest[fits])], s.lang_seq_len)[:, :2]


def as_columns(sequences: Sequence[np.ndarray]) -> Batch:
    both = np.stack(sequences)
    return {"tokens": both[..., 0], "subsegment": both[..., 1]}
