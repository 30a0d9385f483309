"""Defines what UniTok's twins share: pretrained parts, random draws, checks and commands."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from twinstep.errors import listing
from twinstep.settings import from_dict
from twinstep.weights import Shape, Tensors, require_fit
from twinstep_zoo.unitok import captions, dino, evaluation, exporting, prediction, released
from twinstep_zoo.unitok.initial import initial
from twinstep_zoo.unitok.settings import CALLS, STRIDE, LossWeights, Settings

_SMALLEST_FOR_LPIPS = 48


@dataclass(frozen=True, kw_only=True)
class UniTok(Settings, Definition):
    knobs: ClassVar[Mapping[str, float]] = {"gan_ramp": 0.0, "blur": 1.0}
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {"logit_scale": (0.0, math.log(100))}
    start_only: ClassVar[tuple[str, ...]] = ("clip",)
    spans_batch: ClassVar[str] = "shrinks the set of negatives in the contrastive loss"
    label_metrics: ClassVar[tuple[str, ...]] = ("clip_loss", "loss")
    export_formats: ClassVar[tuple[str, ...]] = ("original",)
    released_files: ClassVar[tuple[str, ...]] = (released.FILE,)

    @property
    def fixed(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("dino",) * bool(self.discriminator) + ("lpips",) * bool(self.lpips)

    @property
    def frozen(self) -> tuple[str, ...]:  # type: ignore[override]
        layers = self.text.layers
        spared = {"none": len(layers), "all": 0, "all_but_projection": 1}[self.text.lock]
        locked = layers[: len(layers) - max(spared, self.lock_text_unlocked_layers)]
        return "encoder.pos_embed", *(f"text_encoder.{part}" for each in locked for part in each)

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.unitok.flax_twin.model import Tokenizer

        return Tokenizer(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.unitok.torch_twin.model import Tokenizer

        return Tokenizer(self)

    def check(self, facts: Facts) -> None:
        if facts.get("channels") != 3 or "image_size" not in facts:
            raise UsageError("UniTok needs a dataset of RGB pictures, such as dataset=captioned.")
        if facts.get("protocol") == "rfid" and not self.scoring.features:
            raise UsageError(
                "rFID needs Inception's weights, as torch-fidelity publishes them. Add "
                "model.scoring.features=weights-inception-2015-12-05-6726825d.pth."
            )
        if problem := evaluation.problem_with_names(facts, self.scoring):
            raise UsageError(problem)
        sides = facts["image_size"]
        if any(side % STRIDE for side in sides):
            raise UsageError(
                f"The images are {sides}, but both sides must be multiples of {STRIDE}. "
                "Change dataset.image_size."
            )
        if self.lpips and min(sides) < _SMALLEST_FOR_LPIPS:
            raise UsageError(
                f"LPIPS needs {_SMALLEST_FOR_LPIPS} pixels a side, and the images are {sides}. "
                "Add model.lpips=null."
            )
        if (critic := self.discriminator) and (
            math.prod(side // critic.patch for side in sides) < max(1, critic.kernel // 2)
        ):
            raise UsageError(
                f"Images of {sides} have too few patches of {critic.patch} pixels for "
                f"model.discriminator.kernel={critic.kernel}. Use larger images."
            )

    def initial(self, name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        return initial(self, name, shape, rng)

    def initial_weights(self) -> Tensors:
        if not self.clip:
            return {}
        towers = released.read_clip(self.clip)
        wanted = [name for name in self.shapes() if name.startswith(("encoder.", "text_encoder."))]
        # A CLIP that pools its tokens has its last norm in the head, which is omitted.
        optional = "encoder.norm.", "encoder.pos_embed"
        if missing := [n for n in wanted if n not in towers and not n.startswith(optional)]:
            raise UsageError(f"model.clip={self.clip} lacks {listing(missing)}.")
        return towers

    def adopt(self, offered: Tensors, fresh: Tensors) -> Tensors:
        """Returns the offered weights, with fresh discriminator heads if they include none."""
        has_heads = any(name.startswith("disc.") for name in offered)
        return offered | {n: t for n, t in fresh.items() if n.startswith("disc.") and not has_heads}

    def fixed_weights(self) -> Tensors:
        parts = {
            "dino": dino.backbone_weights(self.discriminator) if self.discriminator else {},
            "lpips": self.lpips.weights("model.lpips") if self.lpips else {},
        }
        return {f"{part}.{name}": t for part, each in parts.items() for name, t in each.items()}

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if "protocol" in data.facts and not data.only_held_out:
            raise UsageError(
                "This dataset holds all its pictures out, so it is only for `twinstep eval`. To "
                "train on a folder, use dataset=image_folder."
            )
        return captions.tokenised(data, self.text, evaluation.class_names(data.facts, self.scoring))

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Adds the random inputs of a training step to the batch.

        `paths` holds the factors for stochastic depth. For each call of the discriminator,
        `augment` holds the augmentation's uniform draws, and `views` holds a crop's corner, or −1
        to resize.
        """
        if mode != "train":
            return batch
        batch = dict(batch)
        if self.drop_path:
            chance = np.linspace(0, self.drop_path, self.depth)[:, None]
            batch["paths"] = (draws.uniform("paths", 2, self.depth, 2) >= chance) / (1 - chance)
        if self.discriminator:
            spare = np.array(batch["image"].shape[1:3]) % self.discriminator.patch
            once = draws.shared()
            corner = (once.uniform("crop", CALLS, 2) * (spare + 1)).astype(np.int32)
            batch["views"] = np.where(once.uniform("view", CALLS, 1) < 0.5, corner, np.int32(-1))
            batch["augment"] = draws.uniform("augment", CALLS, 7)
        return batch

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        batch = {
            "image": np.zeros((1, *facts["image_size"], 3), np.uint8),
            "text": np.zeros((1, self.text.context), np.int32),
        }
        return facts, self.prepare(batch, draws, "train")

    def evaluators(self) -> list[Evaluator]:
        return [evaluation.Scores(self)]

    def for_prediction(self) -> "UniTok":
        return replace(self, discriminator=None, lpips=None, losses=LossWeights())

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        prediction.predict(self, predictor, inputs, output)

    @classmethod
    def convert(cls, file: Path) -> Converted:
        settings, facts, weights = released.read_original(file)
        definition = from_dict(cls, settings | {"discriminator": None, "lpips": None}, "model")
        require_fit(weights, definition.shapes(), f"The weights in {file}")
        return Converted(definition, facts, weights)

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        shapes = self.shapes()
        tokenizer = {name: each for name, each in weights.items() if name in shapes}
        require_fit(tokenizer, shapes, "The weights")
        exporting.write_release(self, tokenizer, facts, folder / released.FILE)

    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of each tensor outside the discriminator and LPIPS, by name."""
        from twinstep_lightning.modules import tensor_shapes

        return tensor_shapes(functools.partial(self.for_prediction().torch, {}))
