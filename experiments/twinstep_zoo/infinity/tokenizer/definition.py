"""Defines the tokenizer as a trainable model: its settings, skipped scales and initial values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from twinstep import (
    Batch,
    Converted,
    Data,
    Definition,
    Draws,
    Evaluator,
    Facts,
    Predictor,
    UsageError,
)
from twinstep.settings import Fraction, Positive, SettingError
from twinstep.weights import Tensors
from twinstep_zoo.infinity.scales import SIDES, Grid
from twinstep_zoo.infinity.tokenizer.mixed_sizes import MixedSizes
from twinstep_zoo.infinity.tokenizer.original import write_tokenizer
from twinstep_zoo.infinity.tokenizer.pictures import predict, reconstructions
from twinstep_zoo.infinity.tokenizer.released import (
    TOKENIZERS,
    card_beside,
    read_tokenizer,
    tokenizer_at,
)
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.lpips import Lpips

CRITIC = "critic"
"""Names the update that trains the discriminator."""
_TRAINING_SIDES = (*range(1, 17), 20, 24, 28, 32, 40, 48, 56, 64)
_SMALLEST_FOR_CRITIC, _SMALLEST_FOR_LPIPS, _RELEASED_SIDE = 24, 16, 256


def training_grids(side: int) -> list[Grid]:
    return [(each, each) for each in _TRAINING_SIDES if each < side] + [(side, side)]


@dataclass(frozen=True, kw_only=True)
class BitTokenizer(Definition):
    tokenizer: TokenizerShape = field(default_factory=TokenizerShape)
    """Describes the autoencoder's architecture."""
    skip_scales: Fraction = 0.5
    """Sets the probability that a training batch skips a given scale. The last is never skipped."""
    critic_width: Positive | None = 128
    """Sets the discriminator's first width, or null for none. The update `critic` trains it."""
    lpips: Lpips | None = field(default_factory=Lpips)
    """Configures the perceptual loss. Null turns it off."""
    sizes: tuple[tuple[Positive, Positive], ...] = ()
    """Lists [side, pictures] pairs for training at mixed resolutions.

    Each step draws one pair, and every row of its batch holds that many pictures of that side.
    """

    knobs: ClassVar[Mapping[str, float]] = {
        "lambda_l1": 1.0,
        "lambda_aux": 4.0,
        "lambda_perceptual": 1.0,
        "lambda_adversarial": 0.3,
    }
    variants: ClassVar[tuple[str, ...]] = ("transformer",)
    label_metrics: ClassVar[tuple[str, ...] | None] = ()
    spans_batch: ClassVar[str | None] = "shrinks the batch for bit entropy and critic statistics"
    export_formats: ClassVar[tuple[str, ...]] = ("original",)
    released_files: ClassVar[tuple[str, ...]] = (TOKENIZERS,)

    def __post_init__(self) -> None:
        for side, _ in self.sizes:
            if fault := self._unfit(side):
                raise SettingError(f"sizes has the side {side}, but {fault}.")

    @property
    def fixed(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("lpips",) if self.lpips else ()

    def fixed_weights(self) -> Tensors:
        weights = self.lpips.weights("model.lpips") if self.lpips else {}
        return {f"lpips.{name}": each for name, each in weights.items()}

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.infinity.tokenizer.flax_twin import TokenizerTwin

        return TokenizerTwin(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.infinity.tokenizer.torch_twin import TokenizerTwin

        return TokenizerTwin(self)

    def check(self, facts: Facts) -> None:
        if "image_size" not in facts or facts.get("channels") != 3:
            raise UsageError("Infinity's tokenizer needs a dataset of pictures with 3 channels.")
        height, width = facts["image_size"]
        if fault := self._unfit(height) if height == width else "it trains on squares":
            raise UsageError(f"dataset.image_size is {height}×{width}, but {fault}.")

    def _unfit(self, side: int) -> str | None:
        if side % self.tokenizer.stride:
            return f"the tokenizer needs a multiple of its stride, {self.tokenizer.stride}"
        if self.critic_width and side < _SMALLEST_FOR_CRITIC:
            return f"the critic needs {_SMALLEST_FOR_CRITIC} pixels, unless model.critic_width=null"
        if self.lpips and side < _SMALLEST_FOR_LPIPS:
            return f"LPIPS needs {_SMALLEST_FOR_LPIPS} pixels, unless model.lpips=null"
        return None

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if len(shape) == 1:
            return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)
        if name.startswith("critic."):
            return rng.normal(0, 0.02, shape)
        return rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:]))

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        return replace(data, train=MixedSizes.of(data.train, self.sizes)) if self.sizes else data

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Adds `keep`, which flags the scales that the quantiser uses.

        Training skips scales at random. The variant `transformer` keeps those that the transformer
        predicts.
        """
        image = batch["image"] if batch["image"].ndim == 5 else batch["image"][:, None]
        sides = [side for side, _ in training_grids(image.shape[2] // self.tokenizer.stride)]
        keep = np.ones((len(image), len(sides)), bool)
        if mode == "train":
            keep[:, :-1] = draws.shared().uniform("scales", len(sides) - 1) >= self.skip_scales
        elif mode == "transformer":
            keep[:, :-1] = np.isin(sides[:-1], SIDES)
        return batch | {"image": image, "keep": keep}

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        sizes = self.sizes or ((facts["image_size"][0], 1),)
        side, count = max(sizes, key=lambda size: size[0] ** 2 * size[1])
        image = np.zeros((1, count, side, side, 3), np.uint8)
        return facts, self.prepare({"image": image}, draws, "train")

    def for_prediction(self) -> "BitTokenizer":
        return replace(self, lpips=None)

    def evaluators(self) -> list[Evaluator]:
        return [reconstructions]

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        predict(self, predictor, inputs, output)

    @classmethod
    def convert(cls, file: Path) -> Converted:
        shape, weights = read_tokenizer(file := tokenizer_at(file))
        facts = card_beside(file).facts or {"image_size": [_RELEASED_SIDE] * 2, "channels": 3}
        return Converted(cls(tokenizer=shape, critic_width=None, lpips=None), facts, weights)

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        write_tokenizer(self.tokenizer, weights, facts, folder)
