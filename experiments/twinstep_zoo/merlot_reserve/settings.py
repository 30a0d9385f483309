"""Declares the `model.*` keys, the sizes that follow from them, and initial values.

The keys have the original's names, and the defaults are those of its base model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from twinstep import Batch, Definition, Facts, UsageError, terminal
from twinstep.settings import Amount, Count, DataPath, Fraction, Positive, SettingError, Within
from twinstep.weights import lecun_normal, truncated_normal
from twinstep_zoo.merlot_reserve.positions import CHANNELS
from twinstep_zoo.merlot_reserve.tokens import SMALLEST_TRAINED, Tokenizer

EPS = 1e-5
CLIPS = 3
"""Gives the number of audio clips in a segment."""
AUDIO_FEATURES = 65
"""Counts the features of a spectrogram frame: 64 mel bands and the segment's speed."""
LOSSES = ("imgs_to_audio", "text_to_audio", "stuff_to_span")
SPAN_STREAMS = ("text2audio", "audio2text", "random_text")
LARGEST_SCALE = math.log(100)

Grid = tuple[Positive, Positive]
Reads = Literal["sound", "subtitles", "frames"]


@dataclass(frozen=True, kw_only=True)
class Backbone(Definition):
    """Holds the settings that pretraining and finetuning share."""

    hidden_size: Positive = 768
    """Sets the width of every encoder."""
    size_per_head: Annotated[int, Within(CHANNELS)] = 64
    """Sets the width of an attention head, whose first 32 channels carry positions."""
    vocab_size: Positive = 32768
    """Sets the rows of the token embedding, and limits the size of a newly trained tokenizer."""
    tokenizer: DataPath | None = None
    """Names a `tokenizer.json`, or a run or export that holds one. By default one is trained."""
    vit_num_layers: Positive = 12
    """Sets the number of layers in the vision encoder."""
    audio_num_layers: Positive = 12
    """Sets the number of layers in the audio encoder."""
    joint_num_layers: Positive = 12
    """Sets the number of layers in the joint encoder."""
    output_grid: Grid = (12, 20)
    """Sets the rows and columns of patches in a frame."""
    vit_patch_size: Positive = 16
    """Sets the side of a patch, in pixels."""
    vit_pooling_ratio: Positive = 2
    """Sets the side of the squares of patches that are pooled for the joint encoder."""
    no_vision: bool = False
    """Gives the joint encoder zeros in place of the frames, as an ablation."""
    audio_seq_length: Positive = 60
    """Sets a clip's length in spectrogram frames, at 37.5 a second. A segment has three clips."""
    audio_patch_size: Positive = 2
    """Sets the number of spectrogram frames in an audio patch."""
    audio_token_length: Positive = 6
    """Sets the number of vectors that a clip is pooled to."""
    lang_seq_len: Positive = 160
    """Sets how many positions text and sound may take in a sequence that also holds frames."""
    position_unit: Positive = 1024
    """Sets how many tokens make one unit of the position coordinate.

    In sequences far shorter than this, positions differ too little for the model to notice order.
    """
    kernel_scale: Amount = 0.02
    """Caps the scale of the initial kernels.

    A model with a small `hidden_size` needs a larger value, or it starts out ignoring the sound.
    """

    start_only: ClassVar[tuple[str, ...]] = ("tokenizer",)

    def __post_init__(self) -> None:
        self._require_multiple("hidden_size", self.size_per_head, "model.size_per_head")
        self._require_multiple(
            "audio_seq_length",
            self.audio_patch_size * self.audio_token_length,
            "model.audio_patch_size × model.audio_token_length",
        )
        self._require_multiple("output_grid", self.vit_pooling_ratio, "model.vit_pooling_ratio")

    def _require_multiple(self, key: str, factor: int, meaning: str) -> None:
        if (value := getattr(self, key)) and np.any(np.mod(value, factor)):
            shown = np.array(value).tolist()
            raise SettingError(f"{key}={shown} must divide by {factor}, which is {meaning}.")

    @property
    def heads(self) -> int:
        return self.hidden_size // self.size_per_head

    def pooled_grid(self, grid: tuple[int, ...]) -> tuple[int, int]:
        return grid[0] // self.vit_pooling_ratio, grid[1] // self.vit_pooling_ratio

    def blank(self, segments: int) -> Batch:
        """Returns zeros in the shapes of one example's frames and clips."""
        frames = (1, segments, *self.output_grid, 3 * self.vit_patch_size**2)
        clips = (1, CLIPS * segments, self.audio_seq_length, AUDIO_FEATURES)
        return {"images": np.zeros(frames, np.uint8), "audio_clips": np.zeros(clips, np.float32)}

    def check(self, facts: Facts) -> None:
        if "spectrogram_frames" not in facts:
            raise UsageError("MERLOT Reserve needs a dataset of videos, such as dataset=videos.")
        if CLIPS * self.audio_seq_length > (frames := facts["spectrogram_frames"]):
            raise UsageError(
                f"Three clips of model.audio_seq_length={self.audio_seq_length} do not fit in the "
                f"{frames} spectrogram frames of a segment. Use at most {frames // CLIPS}, or "
                "raise dataset.segment_seconds."
            )
        if self.vocab_size < SMALLEST_TRAINED and not (self.tokenizer or "tokenizer" in facts):
            raise UsageError(
                f"model.vocab_size={self.vocab_size} has no room for every byte and the special "
                f"tokens. Use at least {SMALLEST_TRAINED}."
            )

    def check_origin(self, card: Mapping[str, Any], facts: Facts) -> None:
        """Warns if ids change their meaning. Without a tokenizer, they are the original's."""
        theirs, ours = (each.get("tokenizer") for each in (card["facts"], facts))
        known = [Tokenizer(each) for each in (theirs, ours) if each]
        if theirs == ours or all(each.is_released for each in known):
            return
        if theirs:
            terminal.warn(
                "THE WEIGHTS OF init_from MEAN SOMETHING ELSE HERE: they have another tokenizer "
                "than this run, and take its tokens for other words. For videos, keep theirs with "
                "'model.tokenizer=${init_from}'"
            )
        else:
            terminal.warn(
                "The weights of init_from hold no tokenizer, and this run's is not the original's. "
                "If they learned the original's ids, they take this run's tokens for other words. "
                "Then add model.tokenizer=lowercase_encoder.json."
            )

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if name == "token_encoder.weight" and self.hidden_size > 768:
            return rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape))
        if name == "token_encoder.weight" or name.endswith(".cls"):
            return 0.02 * rng.standard_normal(shape, np.float32)
        if len(shape) == 1:
            return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)
        if ".seq_attnpool." in name:
            return lecun_normal(rng, shape)
        return truncated_normal(rng, shape) * min(18 / shape[1], self.kernel_scale) / math.sqrt(2)


@dataclass(frozen=True, kw_only=True)
class Pretraining(Backbone):
    span_num_layers: Positive = 4
    """Sets the number of layers in the span encoder."""
    num_segments: Positive = 16
    """Sets the number of consecutive segments in an example."""
    num_segment_groups: Positive = 2
    """Sets how many sequences an example's segments are split into, in streams that see frames."""
    seq_len: Positive = 640
    """Sets the length that all sequences are padded to."""
    max_text_seq_len: Positive | None = None
    """Limits how much of `seq_len` prose and metadata may fill. By default they may fill it all."""
    mask_rate: Fraction = 0.25
    """Sets the share of clips that each of the two video streams hides."""
    neighbour_text_prob: Fraction = 0.8
    """Sets the probability that `audio2text` gives a hidden clip's neighbour as text, not sound."""
    split_prob: Fraction = 0.1
    """Sets the probability that attention is cut between two segments of a sequence."""
    text_span_length: Positive = 15
    """Limits the number of tokens in a hidden span, or in a zero-shot label."""
    text_span_budget: Count = 38
    """Sets how many spans are hidden in the prose, if the dataset has any."""
    num_text_spans_to_include: Positive = 48
    """Sets how many spans enter the loss for each example."""
    span_group_size: Positive = 2
    """Sets how many examples pool their spans for that selection.

    The original's group was one device's batch.
    """
    clean_negatives: bool = True
    """Leaves invalid spans and a span's duplicates out of the loss. The original kept both."""
    odd_step_grid: Grid | None = None
    """Sets the patch grid of every second training step. By default it is `output_grid`."""
    whole_frames: bool = False
    """Uses the second stage's framing: no rotation, and no more zoom than fills the grid."""
    retrieval_candidates: Annotated[int, Within(2)] = 50
    """Sets the number of candidates among which validation must pick the right one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("odd_step_grid", self.vit_pooling_ratio, "model.vit_pooling_ratio")
        self._require_multiple("num_segments", self.num_segment_groups, "model.num_segment_groups")
        if not 0 < 2 * self.hidden_clips <= self.clips:
            raise SettingError(
                f"mask_rate={self.mask_rate} hides {self.hidden_clips} of {self.clips} clips. "
                "It must hide at least one, and at most half."
            )
        grids = (self.output_grid, self.odd_step_grid or self.output_grid)
        frames = self.group_segments * max(math.prod(self.pooled_grid(each)) for each in grids)
        sound = self.num_segments * (1 + CLIPS * self.audio_token_length)
        needs = [
            ("lang_seq_len", 2 * min(self.hidden_clips, CLIPS * self.group_segments), "the masks"),
            ("seq_len", self.lang_seq_len + frames, "model.lang_seq_len and the frames"),
            ("seq_len", sound, "all segments' sound"),
            ("seq_len", self.max_text_seq_len or 0, "model.max_text_seq_len"),
            ("max_text_seq_len", sound, "all segments' sound"),
        ]
        for key, needed, what in needs:
            if (room := getattr(self, key)) and room < needed:
                raise SettingError(f"{key}={room} has no room for {what}. Use at least {needed}.")

    @property
    def group_segments(self) -> int:
        return self.num_segments // self.num_segment_groups

    @property
    def clips(self) -> int:
        return CLIPS * self.num_segments

    @property
    def hidden_clips(self) -> int:
        return int(self.clips * self.mask_rate)

    @property
    def text_room(self) -> int:
        return self.max_text_seq_len or self.seq_len

    def span_streams(self, spans: int) -> tuple[str, ...]:
        """Returns the streams of an example with this many spans. `random_text` needs prose."""
        return SPAN_STREAMS if spans > 2 * self.hidden_clips else SPAN_STREAMS[:2]

    def span_groups(self, examples: int) -> int:
        if examples % self.span_group_size:
            raise UsageError(
                f"model.span_group_size={self.span_group_size} does not divide a batch of "
                f"{examples}. Change it, or schedule.batch_size, backend.microbatches or "
                "eval.batch_size."
            )
        return examples // self.span_group_size
