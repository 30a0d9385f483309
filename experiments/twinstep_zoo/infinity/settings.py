"""The transformer's `model.*` keys, and the sizes that follow from them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

from twinstep import UsageError
from twinstep.errors import listing
from twinstep.settings import (
    OPERATIONAL,
    DataPath,
    Folder,
    Fraction,
    Positive,
    SettingError,
    Within,
)
from twinstep_zoo.infinity.scales import RATIOS, SIDES, Grid, Scales, ending_in
from twinstep_zoo.infinity.text import BUILT_IN, EncoderName, hashed, t5
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape

EPS = 1e-6
LEVELS = 15
"""Rows in the table of scale embeddings, of which the last two are never used."""
MOST_INDEX_BITS = 16
_WEIGHT_POWERS = {"uniform": 0.0, "sqrt": 0.5, "equal": 1.0}
ScaleCount = Annotated[int, Within(1, len(SIDES))]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    guidance: tuple[float, ...] = (3.0,)
    """1 follows the prompt plainly, and more exaggerates it. A list has a value for each scale."""
    temperature: tuple[Annotated[float, Within(1e-3)], ...] = (1.0,)
    """Divides the logits. In a list, as for `guidance`, the last value serves all later scales."""
    top_p: Fraction = 0.97
    """An outcome with a chance of at most 1 − `top_p` is never drawn."""
    negative: str | None = None
    """A prompt to steer away from, in the place of the learned empty one."""
    ratio: float = 1.0
    """The pictures' height over their width, which is one of the buckets'."""
    size: Positive | None = None
    """The side that a square picture would have. By default that of training."""
    count: Annotated[int, Within(1, 256)] | None = None
    """Pictures for each prompt. By default `predict` draws 1, and an evaluation's sheet 4."""
    prompts: tuple[str, ...] = ()
    """The rows of an evaluation's sheet. By default some held-out captions."""

    def __post_init__(self) -> None:
        for key in ("guidance", "temperature"):
            if not 0 < len(getattr(self, key)) <= len(SIDES):
                raise SettingError(f"{key} needs between 1 and {len(SIDES)} values.")
        _check_ratios("ratio", [self.ratio])

    def at(self, level: int) -> tuple[float, float]:
        """A scale's guidance and temperature."""
        return self.guidance[: level + 1][-1], self.temperature[: level + 1][-1]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are the released 2B model's."""

    width: Positive = 2048
    """The width of the residual stream."""
    depth: Positive = 32
    """Blocks."""
    heads: Positive = 16
    """Attention heads. Each one's size must be a multiple of 4."""
    drop_path: Annotated[float, Within(0, 0.99)] = 0.1
    """The last block's chance of skipping a branch. It rises from 0 in the first."""

    tokenizer: TokenizerShape = field(default_factory=TokenizerShape)
    """The frozen tokenizer's architecture."""
    tokenizer_from: DataPath | None = None
    """Its run, export or `hf://owner/repo`, read at step 0. Without it, `init_from` supplies it."""
    patchify: bool = False
    """Fold 2×2 cells of the tokenizer's code into one token."""
    ratios: tuple[float, ...] = RATIOS
    """The buckets, by height over width. A picture goes to the nearest."""

    text_encoder: EncoderName = EncoderName("google/flan-t5-xl")  # noqa: RUF009
    """A T5 by its hub name or folder, or `builtin`."""
    text_dim: Positive | None = None
    """The width of its features. By default its own, and 128 for the built-in one."""
    text_length: Annotated[int, Within(2, 4096)] = 512
    """Tokens of text. Training cuts a longer caption, and `predict` refuses a longer prompt."""
    text_cache: Annotated[bool, OPERATIONAL] = True
    """Keep a T5's features on disk."""
    text_cache_dir: Annotated[Folder | None, OPERATIONAL] = None
    """Where they go. By default `$XDG_CACHE_HOME/twinstep`."""
    text_device: Annotated[str, OPERATIONAL] = "cpu"
    """The torch device that a T5 runs on."""
    caption_dropout: Fraction = 0.1
    """The chance that training replaces a caption by the learned empty one."""

    flip_rate: Annotated[float, Within(0, 0.5)] = 0.3
    """Self-correction: each scale flips bits at a rate that is drawn from 0, 0.01, … up to this."""
    flip_scales: ScaleCount = 13
    """How many of the first scales are flipped."""
    labels: Literal["bits", "index"] = "bits"
    """A two-class head for each bit, or one head with a class for each token."""
    label_smoothing: Fraction = 0.0
    """The share of the target that is spread over all classes."""
    bit_reduction: Literal["mean", "sum"] = "mean"
    """How a token's loss follows from those of its bits."""
    scale_weights: Literal["uniform", "sqrt", "equal"] = "sqrt"
    """A token weighs as any other, by 1/√(tokens in its scale), or so that scales are equal."""
    max_scales: ScaleCount | None = None
    """Train on, and sample, only so many of the first scales."""

    sampling: Annotated[Sampling, OPERATIONAL] = field(default_factory=Sampling)
    """For `predict` and for sample sheets."""

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise SettingError(
                f"width={self.width} should be a multiple of {4 * self.heads}, so that each of "
                f"{self.heads} heads can be rotated by row and column."
            )
        if self.labels == "index" and self.token_bits > MOST_INDEX_BITS:
            raise SettingError(
                f"labels=index would need 2^{self.token_bits} classes. It serves tokens of at most "
                f"{MOST_INDEX_BITS} bits."
            )
        if self.labels == "index" and self.bit_reduction == "sum":
            raise SettingError("bit_reduction has no effect with model.labels=index.")
        if round(self.flip_rate, 2) != self.flip_rate:
            raise SettingError(f"flip_rate={self.flip_rate} should be a multiple of 0.01.")
        for key in ("text_cache", "text_cache_dir", "text_device"):
            if self.text_encoder == BUILT_IN and getattr(self, key) != getattr(Settings, key):
                raise SettingError(f"{key} has no effect on the built-in text encoder.")
        _check_ratios("ratios", self.ratios)

    @property
    def hidden(self) -> int:
        return 256 * max(1, round(self.width / 64))

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @functools.cached_property
    def text_width(self) -> int:
        built_in = self.text_encoder == BUILT_IN
        return self.text_dim or (hashed.WIDTH if built_in else t5.width_of(self.text_encoder))

    @property
    def pooling_heads(self) -> int:
        """The original's number wherever that divides the width, as it does in its models."""
        return math.gcd(self.width, max(1, self.text_width // (64 if self.width > 4096 else 128)))

    @property
    def patch(self) -> int:
        return 2 if self.patchify else 1

    @property
    def token_bits(self) -> int:
        return self.tokenizer.bits * self.patch**2

    @property
    def token_pixels(self) -> int:
        return self.tokenizer.stride * self.patch

    @property
    def label_heads(self) -> int:
        return self.token_bits if self.labels == "bits" else 1

    @property
    def label_classes(self) -> int:
        return int(2 ** (self.token_bits // self.label_heads))

    def pixels(self, ratio: float, side: int, key: str) -> Grid:
        """The size of a bucket's pictures, where a square one has this side."""
        if side not in (sides := [self.token_pixels * each for each in SIDES]):
            raise UsageError(
                f"{key}={side} is not the end of a series of scales. With a token for every "
                f"{self.token_pixels} pixels, use one of: {listing(sides, len(sides))}."
            )
        return Scales(ratio, sides.index(side) + 1).pixels(self.token_pixels)

    def trained_scales(self, pixels: Sequence[int]) -> Scales:
        scales = ending_in((pixels[0] // self.token_pixels, pixels[1] // self.token_pixels))
        if not scales or scales.pixels(self.token_pixels) != tuple(pixels):
            raise UsageError(f"No bucket has pictures of {pixels[0]}×{pixels[1]} pixels.")
        return scales.first(self.max_scales)

    def token_weights(self, scales: Scales) -> np.ndarray:
        """What the objective multiplies each token's mean over bits by."""
        bits = self.token_bits if self.bit_reduction == "sum" else 1
        return bits * scales.weights(_WEIGHT_POWERS[self.scale_weights])


def _check_ratios(key: str, ratios: Sequence[float]) -> None:
    if not ratios or not set(ratios) <= set(RATIOS):
        given = listing(ratios, len(RATIOS)) or "nothing"
        raise SettingError(f"{key} has {given}. Choose from: {listing(RATIOS, len(RATIOS))}.")
