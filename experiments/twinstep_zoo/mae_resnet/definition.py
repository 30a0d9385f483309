"""Defines MAE-ResNet's settings, masks and initial weights, which both twins share."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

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
from twinstep.settings import OPERATIONAL, DataPath, Folder, Fraction, Positive, SettingError
from twinstep.weights import Tensors, lecun_normal
from twinstep_zoo.mae_resnet.converting import HUB_FILES, convert
from twinstep_zoo.mae_resnet.exporting import export_original
from twinstep_zoo.mae_resnet.pictures import reconstructions
from twinstep_zoo.mae_resnet.prediction import predict
from twinstep_zoo.mae_resnet.released import SHARED_SETTINGS
from twinstep_zoo.vae.source import (
    STABLE_DIFFUSION_SCALE,
    STABLE_DIFFUSION_VAE,
    VaeShape,
    read_shape,
    read_weights,
)

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class MaeResNet(Definition):
    base_channels: Positive = 256
    """Sets the first stage's width, which each later stage doubles."""
    layers: tuple[Positive, Positive, Positive, Positive] = (3, 4, 6, 3)
    """Sets the number of residual blocks in each stage."""
    input_patch_size: Positive = 1
    """Sets the side of the input patches that are folded into channels before anything else."""
    patch_size: Positive = 2
    """Sets the side of a mask cell, measured on the grid that remains after that folding."""
    dropout_prob: Fraction = 0.0
    """Sets the dropout rate inside the residual blocks."""
    mask_ratio: tuple[Fraction, Fraction] = (0.5, 0.5)
    """Sets the range from which each example draws its probability of masking a cell."""
    eval_mask_ratio: tuple[Fraction, Fraction] | None = None
    """Sets the range for evaluation. The default is `mask_ratio`."""
    input: Literal["pixel", "online_latent", "cached_latent"] = "pixel"
    """Chooses pixels, or a frozen VAE's samples that are made in each step or cached beforehand."""
    vae: DataPath = STABLE_DIFFUSION_VAE
    """Names a diffusers `AutoencoderKL`, as `hf://owner/repo[/folder]` or as a folder."""
    latent_scale: float = STABLE_DIFFUSION_SCALE
    """Sets the factor that the VAE's samples are multiplied by."""
    latent_cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for cached latents. The default is `$XDG_CACHE_HOME/twinstep`."""
    write_latents: Annotated[Folder | None, OPERATIONAL] = None
    """Names a folder in which to cache the latents as the original does, in `.pt` files."""

    knobs: ClassVar[Mapping[str, float]] = {"lambda_cls": 0.0}
    variants: ClassVar[tuple[str, ...]] = ("nomask",)
    label_metrics: ClassVar[tuple[str, ...] | None] = ("accuracy", "cls_loss", "loss")
    start_only: ClassVar[tuple[str, ...]] = ("write_latents",)
    ensemble_methods: ClassVar[tuple[str, ...]] = ("probabilities",)
    export_formats: ClassVar[tuple[str, ...]] = ("original",)
    released_files: ClassVar[tuple[str, ...]] = HUB_FILES
    released_in: ClassVar[str | None] = "hf://Goodeat/drifting/models/mae/jax"

    def __post_init__(self) -> None:
        for key in ("mask_ratio", "eval_mask_ratio"):
            if (bounds := getattr(self, key)) and bounds[0] > bounds[1]:
                raise SettingError(f"{key}={list(bounds)} should have its lower bound first.")
        for key in ("vae", "latent_scale", "latent_cache"):
            if self.input == "pixel" and getattr(self, key) != getattr(MaeResNet, key):
                raise SettingError(f"{key} has no effect on pixels. Add model.input=online_latent.")
        if self.write_latents and self.input != "cached_latent":
            raise SettingError("write_latents has no effect without model.input=cached_latent.")

    @functools.cached_property
    def vae_shape(self) -> VaeShape | None:
        return None if self.input == "pixel" else read_shape(self.vae)

    def latent_shape(self, image_size: Sequence[int]) -> tuple[int, ...]:
        """Returns the (height, width, channels) of the latent of a picture of that size."""
        vae = self.vae_shape
        assert vae
        return *(side // vae.stride for side in image_size), vae.latent_channels

    @property
    def fixed(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("vae",) if self.vae_shape else ()

    def fixed_weights(self) -> Tensors:
        weights = read_weights(self.vae) if self.vae_shape else {}
        return {f"vae.{name}": each for name, each in weights.items()}

    def for_data(self, facts: Facts) -> Self:
        """Leaves the VAE out if the data comes as latents, so that its weights are not needed."""
        if self.input != "cached_latent" or "latent_shape" not in facts:
            return self
        vars(without_vae := copy.copy(self))["vae_shape"] = None
        return without_vae

    def for_prediction(self) -> Self:
        """Keeps the VAE whatever the training data was, since the inputs are pictures."""
        if self.input != "cached_latent":
            return self
        return replace(self, input="online_latent", write_latents=None)

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.mae_resnet.flax_twin import MaskedAutoencoder

        return MaskedAutoencoder(self, self.in_channels(facts), facts["num_classes"], rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.mae_resnet.torch_twin import MaskedAutoencoder

        return MaskedAutoencoder(self, self.in_channels(facts), facts["num_classes"])

    def in_channels(self, facts: Facts) -> int:
        """Returns the channels of the pictures or the latents that are folded and then encoded."""
        if self.vae_shape:
            return self.vae_shape.latent_channels
        return int(facts["channels"] if self.input == "pixel" else facts["latent_shape"][-1])

    def check(self, facts: Facts) -> None:
        if not {"image_size", "channels", "num_classes"} <= facts.keys():
            raise UsageError("MAE-ResNet needs a dataset of labelled images.")
        if self.vae_shape and facts["channels"] != self.vae_shape.in_channels:
            raise UsageError(
                f"The VAE reads {self.vae_shape.in_channels} channels, and the images have "
                f"{facts['channels']}."
            )
        if "latent_shape" in facts:
            self._check_latents(facts)
        if any(side % (cell := self._pixels_per_cell()) for side in facts["image_size"]):
            raise UsageError(
                f"The images are {facts['image_size']}, but both sides must be multiples of a mask "
                f"cell's {cell} pixels. Change dataset.image_size or model.patch_size."
            )

    def _check_latents(self, facts: Facts) -> None:
        if self.input != "cached_latent":
            raise UsageError("The data comes as latents. Add model.input=cached_latent.")
        found, size = tuple(facts["latent_shape"]), list(facts["image_size"])
        if found != (expected := self.latent_shape(size)):
            raise UsageError(
                f"The latents have the shape {found}, but model.vae={self.vae} gives {expected}, "
                f"channels last, for dataset.image_size={size}. Set those two keys to the VAE and "
                "the size that made the cache."
            )
        if (scale := facts.get("latent_scale", self.latent_scale)) != self.latent_scale:
            raise UsageError(f"The cache was made with model.latent_scale={scale}. Add that.")

    def _pixels_per_cell(self) -> int:
        stride = self.vae_shape.stride if self.vae_shape else 1
        return stride * self.input_patch_size * self.patch_size

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if len(shape) > 1:
            return lecun_normal(rng, shape)
        return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if self.input != "cached_latent":
            return data
        from twinstep_zoo.mae_resnet.latent_cache import cached_latents

        return cached_latents(self, data, backend)

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Adds `hidden`, a flag for each mask cell, and `noise` for the VAE's sample."""
        ranges = {"train": self.mask_ratio, "eval": self.eval_mask_ratio or self.mask_ratio}
        low, high = ranges.get(mode, (0.0, 0.0))
        ratio = low + (high - low) * draws.uniform("mask ratio", 1, 1)
        grid = batch["latent" if "latent" in batch else "image"].shape[1:3]
        if self.input != "pixel" and "latent" not in batch:
            *grid, channels = self.latent_shape(grid)
            batch = batch | {"noise": draws.normal("noise", *grid, channels)}
        rows, columns = (side // (self.input_patch_size * self.patch_size) for side in grid)
        return batch | {"hidden": draws.uniform("mask", rows, columns) < ratio}

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        batch = {"image": np.zeros((1, *facts["image_size"], facts["channels"]), np.uint8)}
        if self.input == "cached_latent":
            batch = {"latent": np.zeros((1, *self.latent_shape(facts["image_size"])), np.float32)}
        return facts, self.prepare(batch | {"label": np.zeros(1, np.int32)}, draws, "train")

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        meaningless = ("recon_loss", "mask_ratio") if mode == "nomask" else ()
        return {name: value for name, value in metrics.items() if name not in meaningless}

    def evaluators(self) -> list[Evaluator]:
        return [reconstructions]

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        predict(predictor, inputs, output)

    @classmethod
    def convert(cls, file: Path) -> Converted:
        return cls.convert_given(file, {})

    @classmethod
    def convert_given(cls, file: Path, settings: Mapping[str, Any]) -> Converted:
        return convert(cls, file, settings)

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        export_original(self, weights, facts, folder)

    def shapes(self, channels: int, num_classes: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each parameter outside the VAE, by its canonical name."""
        from twinstep_jax.modules import parameter_shapes

        facts = {"channels": channels, "num_classes": num_classes}
        on_pixels = MaeResNet(**{key: getattr(self, key) for key in SHARED_SETTINGS})
        return parameter_shapes(functools.partial(on_pixels.flax, facts))


def groups(channels: int) -> int:
    """Returns GroupNorm's group count, which is the largest divisor of `channels` up to 32."""
    return max(count for count in range(1, 33) if channels % count == 0)
