"""Defines the framework-free half of a model."""

from typing import Any

import numpy as np

from twinstep.contracts.capabilities import (
    Conversion,
    CustomMetrics,
    DataRequirements,
    Prediction,
    PretrainedWeights,
    TrainingRules,
)
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.draws import Draws

_BUILT_BY = {"jax": "flax", "lightning": "torch"}
"""Names the method that builds each backend's twin."""


class Definition(
    TrainingRules, PretrainedWeights, DataRequirements, CustomMetrics, Prediction, Conversion
):
    """Holds a model's settings, and builds its twins. Subclass it as a frozen dataclass.

    The fields are the `model.*` keys. The core is `flax`, `torch`, `initial` and `prepare`, and
    only one of the first two is required. The base classes are optional capabilities. Tensors
    have their canonical names and shapes, which are torch's.
    """

    def flax(self, facts: Facts, rngs: Any) -> Any:
        """Builds the Flax NNX twin. Import it in here, so that other runs never load JAX."""
        raise NotImplementedError

    def torch(self, facts: Facts) -> Any:
        """Builds the torch twin. Import it in here, so that other runs never load torch."""
        raise NotImplementedError

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Draws a parameter's initial value. Without this method, the twin's initialisers run."""
        raise NotImplementedError

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Returns the batch with masks and other random draws added. It runs on the host.

        `mode` is `train`, `eval` or a variant.
        """
        return batch

    def backends(self) -> list[str]:
        """Lists the backends for which the subclass builds a twin."""
        return [backend for backend, method in _BUILT_BY.items() if is_overridden(self, method)]

    @property
    def draws_initial_values(self) -> bool:
        """Says whether the subclass has its own `initial`."""
        return is_overridden(self, "initial")


def is_overridden(definition: Definition, method: str) -> bool:
    return getattr(type(definition), method) is not getattr(Definition, method)
