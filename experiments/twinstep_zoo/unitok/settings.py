"""The `model.*` keys. The defaults are those of the published large model."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from twinstep import UsageError
from twinstep.settings import (
    OPERATIONAL,
    Amount,
    Count,
    DataPath,
    Fraction,
    Positive,
    SettingError,
    Within,
)
from twinstep.weights import HUB
from twinstep_zoo.bpe import CLIP_VOCABULARY
from twinstep_zoo.lpips import Lpips

STRIDE = 16
"""Pixels along one side of a token."""
USED_ABOVE = 0.01
"""A code is in use if its share exceeds this much of an even one."""
ADAPTIVE_RANGE = 0.015, 1e4
DISC = "disc"
"""The name of the discriminator's update, under `optimizer.updates`."""
CALLS = 5
"""Of the discriminator in a step: for the generator, real, fake, and both again without blur."""


def _must_divide(settings: Any, part: str, whole: str, total: int | None = None) -> None:
    count, total = getattr(settings, part), total or getattr(settings, whole)
    if total % count:
        raise SettingError(f"{part}={count} does not divide the {whole} of {total}.")


@dataclass(frozen=True, kw_only=True)
class TextTower:
    width: Positive = 768
    """The width of its tokens."""
    heads: Positive = 12
    """Attention heads."""
    depth: Positive = 12
    """Blocks."""
    vocabulary: Annotated[int, Within(3, CLIP_VOCABULARY)] = CLIP_VOCABULARY
    """Ids. A smaller vocabulary, of 514 or more, has only the commonest of CLIP's merges."""
    context: Annotated[int, Within(3, 4096)] = 77
    """Positions, with the start and end markers. Longer captions are cut."""
    drop_words: Fraction = 0.0
    """The chance that training leaves a word out, against learning few captions by heart."""
    lock: Literal["none", "all", "all_but_projection"] = "none"
    """What stays as `model.clip` or `init_from` gave it."""

    def __post_init__(self) -> None:
        _must_divide(self, "heads", "width")


@dataclass(frozen=True, kw_only=True)
class Discriminator:
    backbone: DataPath | None = f"{HUB}facebook/dinov2-small"
    """A DINOv2 in transformers' format, on the hub or in a folder; null for random features."""
    width: Positive = 384
    """The backbone's width."""
    heads: Positive = 6
    """Its attention heads."""
    patch: Positive = 14
    """The side of its patches."""
    grid: Positive = 37
    """The side of the grid that its position embedding was made for."""
    taps: tuple[Count, ...] = (0, 2, 5, 8, 11)
    """The blocks that each feed a trainable head."""
    groups: Positive = 32
    """Groups in the heads' norms."""
    kernel: Positive = 9
    """The reach of the heads' second convolution, in tokens."""

    def __post_init__(self) -> None:
        _must_divide(self, "heads", "width")
        _must_divide(self, "groups", "width")
        if not self.taps or list(self.taps) != sorted(set(self.taps)):
            raise SettingError(f"taps={list(self.taps)} should name blocks in rising order.")
        if self.kernel % 2 == 0:
            raise SettingError(f"kernel={self.kernel} should be odd.")

    @property
    def depth(self) -> int:
        return self.taps[-1] + 1


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    l1: Amount = 0.2
    """Of the absolute pixel error."""
    l2: Amount = 1.0
    """Of the squared pixel error."""
    lpips: Amount = 1.0
    """Of the perceptual distance."""
    vq: Amount = 1.0
    """Of the quantiser's loss."""
    commitment: Amount = 0.25
    """Within that, of the pull on the encoder."""
    clip: Amount = 1.0
    """Of the contrastive loss."""
    gan: Amount = 0.4
    """Of the adversarial loss. The knob `gan_ramp` multiplies it."""
    adaptive: bool = True
    """Also multiply it by the ratio of the two gradients at the decoder's last weight."""
    consistency: Amount = 4.0
    """Of the discriminator's balanced consistency."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    zero_shot: dict[str, DataPath] = field(default_factory=dict)
    """Image folders to classify at every evaluation, by the name that their metrics get."""
    templates: DataPath | None = None
    """A text file of prompts, one a line, with `{}` for the class. By default CLIP's 80."""
    class_names: DataPath | None = None
    """A text file with a name for each class, in order. By default the folders' or ImageNet's."""
    features: DataPath | None = None
    """For rFID and IS at the end: Inception's weights, or another classifier of transformers'."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    widths: tuple[Positive, Positive, Positive] = (160, 320, 1024)
    """Of the two convolutional stages, and of the transformer."""
    depth: Positive = 31
    """Transformer blocks in the encoder, and again in the decoder."""
    heads: Positive = 16
    """Their attention heads."""
    drop_path: Annotated[float, Within(0, 0.99)] = 0.1
    """The chance of dropping a branch of the last block. It rises from 0 at the first."""
    code_width: Positive = 64
    """The width of a token's latent, which is cut among the codebooks."""
    codebooks: Positive = 8
    """Codes for each token."""
    codes: Positive = 4096
    """Rows in each codebook."""
    embed_dim: Positive = 768
    """The width of the features that pictures and captions are matched by."""
    decoded: tuple[Positive, Positive] | None = None
    """[R, G]: training decodes only the first R of every G examples. By default all."""
    text: TextTower = field(default_factory=TextTower)
    discriminator: Discriminator | None = field(default_factory=Discriminator)
    lpips: Lpips | None = field(default_factory=Lpips)
    losses: LossWeights = field(default_factory=LossWeights)
    clip: DataPath | None = None
    """A ViTamin CLIP checkpoint for the encoder and the text tower to start from."""
    scoring: Annotated[Scoring, OPERATIONAL] = field(default_factory=Scoring)

    def __post_init__(self) -> None:
        _must_divide(self, "heads", "transformer's width", self.widths[2])
        _must_divide(self, "code_width", "transformer's width", self.widths[2])
        _must_divide(self, "codebooks", "code_width")
        if self.decoded and self.decoded[0] > self.decoded[1]:
            raise SettingError(f"decoded={list(self.decoded)} asks for more than a group has.")
        idle = [] if self.lpips else ["lpips"]
        for name in idle + ([] if self.discriminator else ["gan", "adaptive", "consistency"]):
            if getattr(self.losses, name) != getattr(LossWeights, name):
                part = "lpips" if name == "lpips" else "discriminator"
                raise SettingError(f"losses.{name} has no effect with model.{part}=null.")

    def decoded_among(self, rows: int, training: bool) -> tuple[int, int]:
        """R and G for a batch of which a twin sees so many rows."""
        first, group = self.decoded if self.decoded and training else (1, 1)
        if rows % group:
            raise UsageError(
                f"model.decoded=[{first},{group}] works on groups of {group} examples, but a "
                f"device's micro-batch has {rows}. Use smaller groups."
            )
        return first, group
