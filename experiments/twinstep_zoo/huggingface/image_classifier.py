"""Defines `model=image_classifier`, which learns the classes of pictures."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from twinstep import Batch, Data, Draws, Facts, Predictor, UsageError
from twinstep.images import find_images, read_for_prediction
from twinstep_zoo.huggingface.configuration import Settings
from twinstep_zoo.huggingface.definition import Transformer
from twinstep_zoo.huggingface.labels import with_labels
from twinstep_zoo.huggingface.processor import normalisation_of, save_processor
from twinstep_zoo.table.prediction import check_output, write_predictions

_AT_ONCE = 64
_NORMALISATION = "normalisation"


@dataclass(frozen=True, kw_only=True)
class ImageClassifier(Transformer):
    """Trains an image classifier on a dataset of labelled pictures."""

    task = "ImageClassification"
    ensemble_methods = ("predict",)
    small: ClassVar[Mapping[str, Any]] = {
        "model_type": "resnet",
        "layer_type": "basic",
        "embedding_size": 32,
        "hidden_sizes": [32, 64],
        "depths": [1, 1],
    }

    def methods(self, facts: Facts) -> Mapping[str, Any]:
        from twinstep_zoo.huggingface.torch_methods import ImageLogits, classifier

        return classifier(ImageLogits(**facts[_NORMALISATION]), facts)

    def check(self, facts: Facts) -> None:
        if facts and "image_size" not in facts:
            raise UsageError("model=image_classifier needs pictures. Use dataset=image_folder.")

    def fitted(self, config: Settings, facts: Facts) -> Settings:
        (height, width), channels = facts["image_size"], facts["channels"]
        if not self.pretrained:
            size = {"image_size": height if height == width else [height, width]}
            given = {key: each for key, each in size.items() if key in config}
            config = config | given | {"num_channels": channels}
        if channels not in (1, own := config.get("num_channels", 3)):
            raise UsageError(f"The model takes {own} channel(s), and the data has {channels}.")
        return with_labels(config, facts)

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if _NORMALISATION in data.facts:
            return data
        channels = self.configured(data.facts).get("num_channels", 3)
        normalisation = normalisation_of(self.pretrained, channels)
        data = replace(data, facts={**data.facts, _NORMALISATION: normalisation})
        data = self.with_network(data, functools.partial(save_processor, data.facts, normalisation))
        self._check_size(data.facts)
        return data

    def _check_size(self, facts: Facts) -> None:
        """Runs the network without values, since only some architectures are tied to one size."""
        import torch

        skeleton = self.for_data(facts).skeleton.eval()
        shape = 1, len(facts[_NORMALISATION]["mean"]), *facts["image_size"]
        own = getattr(skeleton.config, "image_size", None)
        if own is None or np.all(np.equal(own, facts["image_size"])):
            return
        try:
            skeleton(pixel_values=torch.empty(shape, device="meta"))
        except (ValueError, RuntimeError):
            raise UsageError(
                f"This {skeleton.config.model_type} takes pictures of size {own}, and the data's "
                f"are {shape[2]} × {shape[3]}. Use dataset.image_size={str(own).replace(' ', '')}."
            ) from None

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        channels = self.configured(facts).get("num_channels", 3)
        image = np.zeros((1, *facts["image_size"], facts["channels"]), np.uint8)
        outlined = {**self.outlined(facts), _NORMALISATION: normalisation_of(None, channels)}
        return outlined, {"image": image, "label": np.zeros(1, np.int32)}

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        check_output(output)
        paths, outputs = find_images(inputs), []
        for first in range(0, len(paths), _AT_ONCE):
            images = read_for_prediction(paths[first : first + _AT_ONCE], predictor.facts)
            outputs.append(predictor.call("predict", {"image": images})["outputs"])
        if predictor.writes:
            names = {"input": [str(each) for each in paths]}
            write_predictions(output, names, np.concatenate(outputs), predictor.facts)
