"""Turns decoded questions into the twins' batch. Each column has a leading axis of examples.

    images        (frame, row, column, value)
    audio_clips   (clip, frame, feature), for TVQA
    tokens        (sequence, position), where each choice of each group is one sequence
    segment       (sequence, position)
    answer        (group), the right choice. A question without labels lacks it.
    cut           the share of the prompts that lost tokens

VCR's groups are the answers, and then the rationales. TVQA's are the answers with subtitles, and
then with sound. `routed` replaces `segment` by what the joint encoder reads.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import ImageOps

from twinstep import Batch
from twinstep_zoo.merlot_reserve import positions
from twinstep_zoo.merlot_reserve.settings import AUDIO_FEATURES, CLIPS, Backbone
from twinstep_zoo.merlot_reserve.tasks.pictures import patches
from twinstep_zoo.merlot_reserve.tasks.questions import (
    TVQA_CLIP_FRAMES,
    TVQA_SEGMENTS,
    TvqaQuestion,
    VcrQuestion,
)
from twinstep_zoo.merlot_reserve.tasks.vocabulary import ANSWER, RATIONALE, Tokens
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN, MASK, PAD

Separators = Mapping[str, Tokens]
_LONGEST_DELAY = 4


def of_vcr(
    s: Backbone, asked: VcrQuestion, separators: Separators, rng: np.random.Generator | None
) -> Batch:
    prompts = [asked.query + separators[ANSWER] + each for each in asked.answers]
    for query in asked.rationale_queries.values():
        prompts += [query + separators[RATIONALE] + each for each in asked.rationales]
    picture = asked.picture
    if rng and rng.random() < 0.5 and asked.may_mirror:
        picture = ImageOps.mirror(picture)
    example = _sequences(s, prompts, [[]]) | {"images": patches(s, picture, rng)[None]}
    return example | ({"answer": np.array(asked.labels, np.int32)} if asked.labels else {})


def of_tvqa(
    s: Backbone, asked: TvqaQuestion, separators: Separators, rng: np.random.Generator | None
) -> Batch:
    prompts = [asked.query + separators[ANSWER] + each for each in asked.answers]
    sounds = [[AUDIOSPAN] * CLIPS * s.audio_token_length] * TVQA_SEGMENTS
    example = _sequences(s, prompts, [asked.subtitles, sounds])
    frames = np.stack([patches(s, each, rng) for each in asked.frames])
    example["images"] = np.pad(frames, [(0, TVQA_SEGMENTS - len(frames)), (0, 0), (0, 0), (0, 0)])
    bands = _delayed(asked.spectrogram, rng) if rng else asked.spectrogram
    features = np.zeros((TVQA_SEGMENTS * CLIPS * TVQA_CLIP_FRAMES, AUDIO_FEATURES), np.float32)
    features[: len(bands), :-1], features[:, -1] = bands, 1  # The last feature is the speed.
    example["audio_clips"] = features.reshape(-1, TVQA_CLIP_FRAMES, AUDIO_FEATURES)
    return example | ({} if asked.label is None else {"answer": np.full(2, asked.label, np.int32)})


def blank(s: Backbone, choices: int) -> Batch:
    """Returns a labelled example's columns, other than its frames and sound, for empty prompts."""
    return _sequences(s, [[]] * choices, [[], []]) | {"answer": np.zeros(2, np.int32)}


def _delayed(bands: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    delay = rng.integers(_LONGEST_DELAY + 1)
    noise = rng.normal(bands.mean(0), bands.std(0), (delay, bands.shape[1]))
    return np.concatenate([noise, bands])[: len(bands)]


def _sequences(
    s: Backbone, prompts: Sequence[Tokens], contexts: Sequence[Sequence[Tokens]]
) -> Batch:
    """Lays out each prompt before each context, which has the tokens of segments 1, 2 and so on."""
    length = s.lang_seq_len
    both = np.zeros((len(contexts), len(prompts), 2, length), np.int32)
    for rows, context in zip(both, contexts, strict=True):
        for row, prompt in zip(rows, prompts, strict=True):
            pieces = [[*prompt[: length - 1], MASK], *context]
            laid = [(token, number) for number, piece in enumerate(pieces) for token in piece]
            row[:, : len(laid)] = np.transpose(laid[:length])
    tokens, segment = both.reshape(-1, 2, length).swapaxes(0, 1)
    cut = np.mean([len(each) >= length for each in prompts], dtype=np.float32)
    return {"tokens": tokens, "segment": segment, "cut": cut}


def routed(s: Backbone, batch: Batch, first_frame: int) -> Batch:
    """Adds these columns, each of (example, sequence, …). Frames start at segment `first_frame`.

    mask_at      the position of the MASK
    sound_at     for each token, the pooled sound vector that replaces it, or −1
    label        for the tokens and then the pooled frames, 0, or −1 for padding
    modulation   their position encoding
    """
    tokens, (_, frames, rows, columns, _) = batch["tokens"], batch["images"].shape
    grid = positions.grid(*s.pooled_grid((rows, columns)))
    of_frames = np.zeros((frames, len(grid), 4))
    of_frames[..., :2] = grid
    of_frames[..., 2] = (first_frame + np.arange(frames)[:, None]) * positions.SEGMENT_UNIT
    of_tokens = np.zeros((*tokens.shape, 4))
    of_tokens[..., 2] = batch["segment"] * positions.SEGMENT_UNIT
    of_tokens[..., 3] = np.arange(1, tokens.shape[-1] + 1) / s.position_unit
    seen = positions.modulation(of_frames.reshape(-1, 4))
    seen = np.broadcast_to(seen, (*tokens.shape[:2], *seen.shape))
    label = np.pad(np.where(tokens == PAD, -1, 0), [(0, 0), (0, 0), (0, seen.shape[2])])
    found = {name: column for name, column in batch.items() if name != "segment"} | {
        "mask_at": (tokens == MASK).argmax(-1).astype(np.int32),
        "label": label.astype(np.int32),
        "modulation": np.concatenate([positions.modulation(of_tokens), seen], 2),
    }
    if "audio_clips" in batch:
        sound = tokens == AUDIOSPAN
        found["sound_at"] = np.where(sound, sound.cumsum(-1) - 1, -1).astype(np.int32)
    return found
