"""Defines UniTok's `model.*` keys. The defaults are those of the published large model."""

import math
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
"""Gives the number of pixels along one side of a token."""
USED_ABOVE = 0.01
"""A code counts as used if its frequency exceeds this fraction of the uniform frequency."""
MOST_TOKENS = 128 * 128
"""Limits the tokens of a picture in `predict`, since attention's cost grows with their square."""
RESIZE_RATIO = 1.125
"""Gives the factor by which the original's script makes a picture larger than its crop."""
ADAPTIVE_RANGE = 0.015, 1e4
DISC = "disc"
"""Names the discriminator's update under `optimizer.updates`."""
_ALSO_WITHOUT = {
    "discriminator": " The small presets also need '~optimizer.updates' '~schedule.phases.alone' "
    "'~schedule.phases.ramp'."
}
CALLS = 5
"""Counts the discriminator's calls in a step.

One is for the generator's loss. The others are on real and fake pictures, and on both again without
blur.
"""


def grid_of(height: int, width: int) -> tuple[int, int]:
    """Returns the rows and columns of tokens that a picture of this size has."""
    return math.ceil(height / STRIDE), math.ceil(width / STRIDE)


def _must_divide(settings: Any, part: str, whole: str, total: int | None = None) -> None:
    count, total = getattr(settings, part), total or getattr(settings, whole)
    if total % count:
        raise SettingError(f"{part}={count} does not divide the {whole} of {total}.")


@dataclass(frozen=True, kw_only=True)
class TextTower:
    width: Positive = 768
    """Sets the width of the text tower's tokens."""
    heads: Positive = 12
    """Sets the number of attention heads."""
    depth: Positive = 12
    """Sets the number of transformer blocks."""
    vocabulary: Annotated[int, Within(3, CLIP_VOCABULARY)] = CLIP_VOCABULARY
    """Sets the number of token ids, at least 514. Fewer than CLIP's keep its commonest merges."""
    context: Annotated[int, Within(3, 4096)] = 77
    """Sets the number of positions, with the start and end markers. Longer captions are cut."""
    drop_words: Fraction = 0.0
    """Sets the chance that training drops a word, which makes captions harder to memorise."""
    lock: Literal["none", "all", "all_but_projection"] = "none"
    """Chooses which of the weights from `model.clip` or `init_from` stay frozen."""

    def __post_init__(self) -> None:
        _must_divide(self, "heads", "width")

    @property
    def layers(self) -> list[tuple[str, ...]]:
        """Groups the tower's parts into the layers that can be locked, from input to output."""
        *blocks, last = (f"blocks.{number}" for number in range(self.depth))
        embeddings = "token_embedding", "positional_embedding"
        return [embeddings, *((each,) for each in blocks), (last, "norm"), ("projection",)]


@dataclass(frozen=True, kw_only=True)
class Discriminator:
    backbone: DataPath | None = f"{HUB}facebook/dinov2-small"
    """Names a DINOv2: its authors' `.pth`, or one in transformers' format. Null makes it random."""
    width: Positive = 384
    """Sets the backbone's width."""
    heads: Positive = 6
    """Sets the number of the backbone's attention heads."""
    patch: Positive = 14
    """Sets the side of the backbone's patches, in pixels."""
    grid: Positive = 37
    """Sets the side of the patch grid that the backbone's position embedding was made for."""
    taps: tuple[Count, ...] = (0, 2, 5, 8, 11)
    """Lists the backbone's blocks whose outputs each feed a trainable head."""
    groups: Positive = 32
    """Sets the number of groups in the trainable heads' GroupNorms."""
    kernel: Positive = 9
    """Sets the kernel size of each trainable head's second convolution, in tokens."""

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
    """Weights the absolute pixel error."""
    l2: Amount = 1.0
    """Weights the squared pixel error."""
    lpips: Amount = 1.0
    """Weights the perceptual distance."""
    vq: Amount = 1.0
    """Weights the quantiser's loss."""
    commitment: Amount = 0.25
    """Weights the term of the quantiser's loss that pulls the encoder towards the codes."""
    clip: Amount = 1.0
    """Weights the contrastive loss."""
    gan: Amount = 0.4
    """Weights the adversarial loss. The knob `gan_ramp` multiplies this weight."""
    adaptive: bool = True
    """Also multiplies the adversarial loss by a ratio of gradient norms.

    The ratio is that of the reconstruction loss's gradient to the adversarial loss's, at the
    decoder's last weight.
    """
    consistency: Amount = 4.0
    """Weights the discriminator's balanced consistency regularisation (bCR)."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    zero_shot: dict[str, DataPath] = field(default_factory=dict)
    """Maps a name for the metrics to an image folder, which every evaluation classifies."""
    templates: DataPath | None = None
    """Names a file with one prompt per line, and `{}` for the class. The default is CLIP's 80."""
    class_names: DataPath | None = None
    """Names a text file with one class name per line, in order.

    The default is the folders' names, or ImageNet's class names for ImageNet's folders.
    """
    features: DataPath | None = None
    """Names the network for the final rFID and Inception score.

    It is either Inception's weights or another image classifier in transformers' format.
    """


@dataclass(frozen=True, kw_only=True)
class Predicting:
    size: Positive | tuple[Positive, Positive] | Literal["own"] | None = None
    """Sets the side, or the [height, width], at which pictures are encoded.

    `own` neither resizes nor crops them. The default is the size in training.
    """
    preprocessing: Literal["trained", "original"] = "trained"
    """Chooses how a picture gets that size.

    `trained` does as evaluation did. `original` does as the original's script: it resizes
    bilinearly to 1.125 times the size, and crops the middle.
    """
    beside: bool = False
    """Saves each input to the left of its reconstruction, as the original's script does."""

    def __post_init__(self) -> None:
        if self.size == "own" and self.preprocessing != "trained":
            raise SettingError("preprocessing has no effect with model.prediction.size=own.")
        if self.sides and (tokens := math.prod(grid_of(*self.sides))) > MOST_TOKENS:
            raise SettingError(
                f"size={list(self.sides)} gives {tokens:,} tokens, and the limit is "
                f"{MOST_TOKENS:,}. Use a smaller size."
            )

    @property
    def sides(self) -> tuple[int, int] | None:
        """Returns the height and the width, if `size` gives them."""
        if isinstance(self.size, int):
            return self.size, self.size
        return self.size if isinstance(self.size, tuple) else None


@dataclass(frozen=True, kw_only=True)
class Settings:
    widths: tuple[Positive, Positive, Positive] = (160, 320, 1024)
    """Sets the widths of the two convolutional stages and of the transformer."""
    depth: Positive = 31
    """Sets the number of transformer blocks in the encoder, and also in the decoder."""
    heads: Positive = 16
    """Sets the number of attention heads in those blocks."""
    drop_path: Annotated[float, Within(0, 0.99)] = 0.1
    """Sets the last block's stochastic depth rate. The rate rises from 0 at the first block."""
    code_width: Positive = 64
    """Sets the width of a token's latent, which is split evenly among the codebooks."""
    codebooks: Positive = 8
    """Sets the number of codebooks, each of which gives a token one code."""
    codes: Positive = 4096
    """Sets the number of codes in each codebook."""
    embed_dim: Positive = 768
    """Sets the width of the features by which pictures and captions are matched."""
    decoded: tuple[Positive, Positive] | None = None
    """With [R, G], training decodes only the first R of every G examples. Null decodes all."""
    text: TextTower = field(default_factory=TextTower)
    discriminator: Discriminator | None = field(default_factory=Discriminator)
    lpips: Lpips | None = field(default_factory=Lpips)
    losses: LossWeights = field(default_factory=LossWeights)
    clip: DataPath | None = None
    """Names a ViTamin CLIP checkpoint for the encoder and the text tower to start from."""
    lock_text_unlocked_layers: Count = 0
    """Exempts this many layers from `model.text.lock`, counted from the end as in OpenCLIP.

    The first is the projection, and the second is the last block with the final norm. The earlier
    blocks follow, and then the embeddings.
    """
    scoring: Annotated[Scoring, OPERATIONAL] = field(default_factory=Scoring)
    prediction: Annotated[Predicting, OPERATIONAL] = field(default_factory=Predicting)

    def __post_init__(self) -> None:
        _must_divide(self, "heads", "transformer's width", self.widths[2])
        _must_divide(self, "code_width", "transformer's width", self.widths[2])
        _must_divide(self, "codebooks", "code_width")
        if self.decoded and self.decoded[0] > self.decoded[1]:
            raise SettingError(
                f"decoded={list(self.decoded)} asks for more examples than a group has. "
                "The first number must not exceed the second."
            )
        if (unlocked := self.lock_text_unlocked_layers) and self.text.lock == "none":
            raise SettingError(
                "lock_text_unlocked_layers has no effect without model.text.lock=all."
            )
        if unlocked > len(layers := self.text.layers):
            raise SettingError(
                f"lock_text_unlocked_layers={unlocked} exceeds the text tower's {len(layers)} "
                f"layers: the embeddings, {self.text.depth} block(s) and the projection."
            )
        idle = [] if self.lpips else ["lpips"]
        for name in idle + ([] if self.discriminator else ["gan", "adaptive", "consistency"]):
            if getattr(self.losses, name) != getattr(LossWeights, name):
                part = "lpips" if name == "lpips" else "discriminator"
                raise SettingError(
                    f"losses.{name} has no effect with model.{part}=null. Leave it out, or remove "
                    f"a preset's with '~model.losses.{name}'.{_ALSO_WITHOUT.get(part, '')}"
                )

    def decoded_among(self, rows: int, training: bool) -> tuple[int, int]:
        """Returns the R and G of `decoded`, checking that G divides the `rows` that a twin sees.

        Outside training, or without `decoded`, both are 1.
        """
        first, group = self.decoded if self.decoded and training else (1, 1)
        if rows % group:
            raise UsageError(
                f"model.decoded=[{first},{group}] works on groups of {group} examples, but a "
                f"device's micro-batch has {rows}. Use smaller groups."
            )
        return first, group
