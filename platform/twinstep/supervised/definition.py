"""Defines the model that `model=supervised` selects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep.contracts.backend import backend_module
from twinstep.contracts.capabilities import Predictor
from twinstep.contracts.data import Facts
from twinstep.errors import UsageError
from twinstep.model.examples import KnowsColumns
from twinstep.supervised.building import backend_of
from twinstep.supervised.settings import Settings

_LIBRARIES = {"torch": "lightning", "optax": "jax", "jax": "jax"}


@dataclass(frozen=True, kw_only=True)
class Supervised(Settings, KnowsColumns):
    """Trains a torch, Flax NNX or Linen network on a loss. Tensors keep the network's names."""

    ensemble_methods = ("predict",)

    def backends(self) -> list[str]:
        backend = backend_of(self.network)
        loss = str(self.loss["_target_"]) if isinstance(self.loss, Mapping) else ""
        if backend and _LIBRARIES.get(loss.partition(".")[0], backend) != backend:
            raise UsageError(
                f"model.loss is {loss}, but model.network is written for backend={backend}. Use "
                "a loss of the network's framework, or a name such as model.loss=cross_entropy."
            )
        return [backend] if backend else ["jax", "lightning"]

    def flax(self, facts: Facts, rngs: Any) -> Any:
        return backend_module("jax", "supervised").twin(self, facts, rngs)

    def torch(self, facts: Facts) -> Any:
        return backend_module("lightning", "supervised").SupervisedAdapter(self, facts)

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        others = {name: value for name, value in metrics.items() if name != "mse"}
        return others | ({"rmse": math.sqrt(metrics["mse"])} if "mse" in metrics else {})

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        from twinstep.supervised.inputs import read_inputs  # It imports Pillow.
        from twinstep.supervised.prediction import predict

        predict(self, predictor, read_inputs(inputs, self, predictor.facts), output)
