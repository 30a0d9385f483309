"""Defines a multilayer perceptron for the features of `dataset=table`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Batch, Definition, Draws, Facts, Predictor, UsageError, terminal
from twinstep.settings import Fraction, Positive, SettingError
from twinstep.weights import lecun_normal
from twinstep_zoo.table.prediction import predict


@dataclass(frozen=True, kw_only=True)
class TableMlp(Definition):
    hidden: tuple[Positive, ...] = (128, 128)
    """Sets the widths of the hidden layers. With none, the model is linear."""
    dropout: Fraction = 0.0
    """Sets the dropout rate after each hidden layer."""

    ensemble_methods = ("predict",)

    def __post_init__(self) -> None:
        if self.dropout and not self.hidden:
            raise SettingError("dropout has no effect without model.hidden layers.")

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.table.torch_twin import Perceptron

        widths = facts["num_features"], *self.hidden, facts["num_outputs"]
        return Perceptron(widths, self.dropout, facts.get("target_std"))

    def check(self, facts: Facts) -> None:
        try:
            facts["num_features"], facts["num_outputs"]  # `plan` explains an absent one itself.
        except KeyError:
            raise UsageError("model=table_mlp needs dataset=table.") from None

    def check_origin(self, card: Mapping[str, Any], facts: Facts) -> None:
        parts = {
            "columns": "scales or categories",
            "class_names": "classes",
            "target_std": "target",
        }
        if changed := [
            what for key, what in parts.items() if card["facts"].get(key) != facts.get(key)
        ]:
            terminal.warn(
                f"THE WEIGHTS OF init_from MEAN SOMETHING ELSE HERE: this table's "
                f"{' and '.join(changed)} differ from those that they were trained on, and are "
                "fitted anew. To apply them as they are, use eval or predict."
            )

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return lecun_normal(rng, shape) if len(shape) > 1 else np.zeros(shape)

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        label = np.zeros(1, np.float32 if "target_std" in facts else np.int32)
        return facts, {"features": np.zeros((1, facts["num_features"]), np.float32), "label": label}

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        others = {name: value for name, value in metrics.items() if name != "mse"}
        return others | ({"rmse": math.sqrt(metrics["mse"])} if "mse" in metrics else {})

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        predict(predictor, inputs, output)
