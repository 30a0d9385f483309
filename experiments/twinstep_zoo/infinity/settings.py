"""Declares the transformer's `model.*` keys, and derives sizes from them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

from twinstep import Batch, UsageError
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
from twinstep_zoo.infinity.text import AUTO, BUILT_IN, EncoderName, hashed, t5
from twinstep_zoo.infinity.text.t5_weights import T5Shape, shape_of
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape

EPS = 1e-6
LEVELS = 15
"""Sets the number of rows in the table of scale embeddings. The last two are never used."""
MOST_INDEX_BITS = 16
_WEIGHT_POWERS = {"uniform": 0.0, "sqrt": 0.5, "equal": 1.0}
ScaleCount = Annotated[int, Within(1, len(SIDES))]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    guidance: tuple[float, ...] = (3.0,)
    """Sets the classifier-free guidance: 1 means none, and more exaggerates the prompt.

    A list has a value for each scale, and its last value applies to all later scales.
    """
    temperature: tuple[Annotated[float, Within(1e-3)], ...] = (1.0,)
    """Divides the logits. In a list, as for `guidance`, the last value covers all later scales."""
    top_p: Fraction = 0.97
    """Sets the nucleus: the rarest outcomes, up to a total of 1 − `top_p`, are never drawn."""
    negative: str | None = None
    """Gives a prompt to steer away from, in place of the learned empty one."""
    ratio: float = 1.0
    """Sets the pictures' height over width, which must be one of the buckets' ratios."""
    size: Positive | None = None
    """Sets the side in pixels that a square picture would have. By default it is as in training."""
    count: Annotated[int, Within(1, 256)] | None = None
    """Sets the pictures per prompt. By default `predict` draws 1, and an evaluation's sheet 4."""
    prompts: tuple[str, ...] = ()
    """Lists the prompts of an evaluation's sheet, one a row. The default is held-out captions."""

    def __post_init__(self) -> None:
        for key in ("guidance", "temperature"):
            if not 0 < len(getattr(self, key)) <= len(SIDES):
                raise SettingError(f"{key} needs between 1 and {len(SIDES)} values.")
        _check_ratios("ratio", [self.ratio])

    def at(self, level: int) -> tuple[float, float]:
        """Returns the guidance and the temperature for the scale with this index."""
        return self.guidance[: level + 1][-1], self.temperature[: level + 1][-1]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the transformer's settings. The defaults are those of the released 2B model."""

    width: Positive = 2048
    """Sets the width of the residual stream."""
    depth: Positive = 32
    """Sets the number of transformer blocks."""
    heads: Positive = 16
    """Sets the number of attention heads. Each head's size must be a multiple of 4."""
    drop_path: Annotated[float, Within(0, 0.99)] = 0.1
    """Sets the last block's probability of skipping a branch. It rises from 0 in the first."""

    tokenizer: TokenizerShape = field(default_factory=TokenizerShape)
    """Describes the frozen tokenizer's architecture."""
    tokenizer_from: DataPath | None = None
    """Names the tokenizer's run, export, `hf://owner/repo` or original file, read at step 0.

    Without it, the tokenizer's weights come from `init_from`.
    """
    code_cache: Annotated[bool, OPERATIONAL] = False
    """Keeps the training pictures' codes on disk, so that no step runs the tokenizer's encoder."""
    code_cache_dir: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for cached codes. The default is `$XDG_CACHE_HOME/twinstep`."""
    patchify: bool = False
    """Folds 2×2 cells of the tokenizer's code into one token."""
    ratios: tuple[float, ...] = RATIOS
    """Lists the buckets' aspect ratios, as height over width. A picture goes to the nearest."""

    text_encoder: EncoderName = EncoderName("google/flan-t5-xl")  # noqa: RUF009
    """Names a T5 by its hub name or folder, or is `builtin`."""
    text_dim: Positive | None = None
    """Sets the text features' width. The default is the encoder's own, and 128 for `builtin`."""
    text_length: Annotated[int, Within(2, 4096)] = 512
    """Limits text length in tokens. Training cuts longer captions, and `predict` refuses them."""
    text_cache: Annotated[bool, OPERATIONAL] = True
    """Keeps a T5's features on disk."""
    text_cache_dir: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for cached text features. The default is `$XDG_CACHE_HOME/twinstep`."""
    text_device: Annotated[str, OPERATIONAL] = "cpu"
    """Names the torch device on which a T5 encodes one caption at a time, or is `auto`.

    `auto` encodes in batches. It fills the cache on a GPU if there is one, and without a cache it
    runs the T5 inside the step, on the run's own devices.
    """
    caption_dropout: Fraction = 0.1
    """Sets the probability that training replaces a caption by the learned empty one."""

    flip_rate: Annotated[float, Within(0, 0.5)] = 0.3
    """Sets the highest bit-flip rate of self-correction.

    Each scale draws its own rate from 0, 0.01, … up to this value.
    """
    flip_scales: ScaleCount = 13
    """Sets how many of the first scales have their bits flipped."""
    labels: Literal["bits", "index"] = "bits"
    """Chooses a two-class head for each bit, or one head with a class for each possible token."""
    label_smoothing: Fraction = 0.0
    """Sets the share of the target that is spread evenly over all classes."""
    bit_reduction: Literal["mean", "sum"] = "mean"
    """Chooses whether a token's loss is the mean or the sum of its bits' losses."""
    scale_weights: Literal["uniform", "sqrt", "equal"] = "sqrt"
    """Chooses how tokens are weighted in the loss.

    `uniform` weighs all tokens alike, `sqrt` weighs each by 1/√(tokens in its scale), and `equal`
    gives every scale the same total weight.
    """
    max_scales: ScaleCount | None = None
    """Limits training and sampling to this many of the first scales."""

    sampling: Annotated[Sampling, OPERATIONAL] = field(default_factory=Sampling)
    """Controls sampling, in `predict` and for an evaluation's sheet."""

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise SettingError(
                f"width={self.width} should be a multiple of {4 * self.heads}, so that each of "
                f"{self.heads} heads can be rotated by row and column."
            )
        if self.labels == "index" and self.token_bits > MOST_INDEX_BITS:
            raise SettingError(
                f"labels=index would need 2^{self.token_bits} classes. It supports tokens of at "
                f"most {MOST_INDEX_BITS} bits."
            )
        if self.labels == "index" and self.bit_reduction == "sum":
            raise SettingError("bit_reduction has no effect with model.labels=index.")
        if round(self.flip_rate, 2) != self.flip_rate:
            raise SettingError(f"flip_rate={self.flip_rate} should be a multiple of 0.01.")
        for key in ("text_cache", "text_cache_dir", "text_device"):
            is_set = getattr(self, key) not in (getattr(Settings, key), AUTO)
            if is_set and self.text_encoder == BUILT_IN:
                raise SettingError(f"{key} has no effect on the built-in text encoder.")
        if self.code_cache_dir and not self.code_cache:
            raise SettingError("code_cache_dir has no effect without model.code_cache=true.")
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

    @functools.cached_property
    def t5_in_step(self) -> T5Shape | None:
        """Returns the text encoder's sizes if the twins hold it, and otherwise None."""
        in_step = self.text_device == AUTO and not self.text_cache
        return shape_of(self.text_encoder) if in_step else None

    @property
    def pooling_heads(self) -> int:
        """Returns the text pooling's head count, which always divides the width.

        It equals the original's count wherever that divides the width, as in the released models.
        """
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
        """Returns the height and width of a bucket's pictures, given the side of a square one."""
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

    def scales_of(self, batch: Batch) -> Scales:
        """Returns the scales of a batch that has pictures, or their cached codes."""
        if "code" in batch:
            return self.trained_scales(
                [n * self.tokenizer.stride for n in batch["code"].shape[1:3]]
            )
        return self.trained_scales(batch["image"].shape[1:3])

    def token_weights(self, scales: Scales) -> np.ndarray:
        """Returns the weight by which the objective multiplies each token's mean loss over bits."""
        bits = self.token_bits if self.bit_reduction == "sum" else 1
        return bits * scales.weights(_WEIGHT_POWERS[self.scale_weights])


def _check_ratios(key: str, ratios: Sequence[float]) -> None:
    if not ratios or not set(ratios) <= set(RATIOS):
        given = listing(ratios, len(RATIOS)) or "nothing"
        raise SettingError(f"{key} has {given}. Choose from: {listing(RATIOS, len(RATIOS))}.")
