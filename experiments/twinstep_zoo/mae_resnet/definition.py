"""Settings, masks and initial values, which both twins share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twinstep import Batch, Definition, Draws, UsageError
from twinstep.config.types import Fraction, Positive, SettingError
from twinstep.data.dataset import Facts
from twinstep.model.initial import lecun_normal
from twinstep.training.evaluation import Evaluator
from twinstep_zoo.mae_resnet.pictures import reconstructions

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class MaeResNet(Definition):
    base_channels: Positive = 256
    """The first stage's width, which each later stage doubles."""
    layers: tuple[Positive, Positive, Positive, Positive] = (3, 4, 6, 3)
    """Residual blocks in each stage."""
    input_patch_size: Positive = 1
    """Squares of this side are folded into channels before anything else."""
    patch_size: Positive = 2
    """The side of a mask cell, on the folded grid."""
    dropout_prob: Fraction = 0.0
    """Dropout inside the residual blocks."""
    mask_ratio: tuple[Fraction, Fraction] = (0.5, 0.5)
    """Each example draws its chance of hiding a cell from this range."""
    eval_mask_ratio: tuple[Fraction, Fraction] | None = None
    """The range in evaluation, if it differs."""

    knobs: ClassVar[Mapping[str, float]] = {"lambda_cls": 0.0}
    variants: ClassVar[tuple[str, ...]] = ("nomask",)

    def __post_init__(self) -> None:
        for key in ("mask_ratio", "eval_mask_ratio"):
            if (bounds := getattr(self, key)) and bounds[0] > bounds[1]:
                raise SettingError(f"{key}={list(bounds)} should have its lower bound first.")

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.mae_resnet.flax_twin import MaskedAutoencoder

        return MaskedAutoencoder(self, facts["channels"], facts["num_classes"], rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.mae_resnet.torch_twin import MaskedAutoencoder

        return MaskedAutoencoder(self, facts["channels"], facts["num_classes"])

    def check(self, facts: Facts) -> None:
        if not {"image_size", "channels", "num_classes"} <= facts.keys():
            raise UsageError("MAE-ResNet needs a dataset of labelled images.")
        cell = self.input_patch_size * self.patch_size
        if any(side % cell for side in facts["image_size"]):
            raise UsageError(
                f"The images are {facts['image_size']}, but both sides must be multiples of "
                f"model.input_patch_size × model.patch_size = {cell}."
            )

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if len(shape) > 1:
            return lecun_normal(rng, shape)
        return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Adds `hidden`, a flag for each mask cell."""
        ranges = {"train": self.mask_ratio, "eval": self.eval_mask_ratio or self.mask_ratio}
        low, high = ranges.get(mode, (0.0, 0.0))
        ratio = low + (high - low) * draws.uniform("mask ratio", 1, 1)
        cell = self.input_patch_size * self.patch_size
        rows, columns = (side // cell for side in batch["image"].shape[1:3])
        return batch | {"hidden": draws.uniform("mask", rows, columns) < ratio}

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        meaningless = ("recon_loss", "mask_ratio") if mode == "nomask" else ()
        return {name: value for name, value in metrics.items() if name not in meaningless}

    def evaluators(self) -> list[Evaluator]:
        return [reconstructions]


def groups(channels: int) -> int:
    """The largest divisor that is at most 32."""
    return max(count for count in range(1, 33) if channels % count == 0)
