"""The framework-free half of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from twinstep.data.dataset import Batch, Data, Facts
from twinstep.data.draws import Draws
from twinstep.errors import UsageError

if TYPE_CHECKING:
    from twinstep.model.tensors import Tensors
    from twinstep.training.evaluation import Evaluator


class Definition:
    """Subclasses are frozen dataclasses, whose fields are the `model.*` keys.

    Only `flax` or `torch` is required. Tensor names and shapes are canonical, which is torch's.
    """

    knobs: ClassVar[Mapping[str, float]] = {}
    """The model's own knobs, with the values they have until a phase sets them."""
    variants: ClassVar[tuple[str, ...]] = ()
    """Further evaluation passes. `prepare` gets the name as its mode."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Pretrained networks that never change, and so are in no optimizer, EMA or checkpoint."""
    frozen: ClassVar[tuple[str, ...]] = ()
    """Tensors that no phase trains. Unlike `fixed` ones, they are in checkpoints and exports."""
    start_only: ClassVar[tuple[str, ...]] = ()
    """Settings that only step 0 reads, such as the path of another run. Exports leave them out."""
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """Ranges that parameters are clamped to after every update, by pattern."""
    spans_batch: ClassVar[str | None] = None
    """What accumulation would change, as the rest of a warning: "shrinks the set of negatives"."""

    def flax(self, facts: Facts, rngs: Any) -> Any:
        """Builds the Flax NNX twin. Import it here, so that other runs never load JAX."""
        raise NotImplementedError

    def torch(self, facts: Facts) -> Any:
        """Builds the torch twin."""
        raise NotImplementedError

    def backends(self) -> list[str]:
        twins = {"jax": "flax", "lightning": "torch"}
        return [
            backend
            for backend, method in twins.items()
            if getattr(type(self), method) is not getattr(Definition, method)
        ]

    def check(self, facts: Facts) -> None:
        """Raises `UsageError` if the model does not fit the data."""

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """A parameter's first value. Without this method, the twin's own initialisers run."""
        raise NotImplementedError

    @property
    def draws_initial_values(self) -> bool:
        return type(self).initial is not Definition.initial

    def initial_weights(self) -> "Tensors":
        """Pretrained values that replace drawn ones at step 0. They are saved like any other."""
        return {}

    def adopt(self, offered: "Tensors", fresh: "Tensors") -> "Tensors":
        """Adapts the tensors of `init_from`, given those that the model would start with."""
        return offered

    def fixed_weights(self) -> "Tensors":
        """The values of the `fixed` tensors."""
        return {}

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        """Replaces the examples by something cached, such as a frozen network's features.

        Facts that it adds are exported, and under `eval` it finds them in `data.facts` again.
        """
        return data

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Adds masks and other draws, on the host. `mode` is `train`, `eval` or a variant."""
        return batch

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch] | None:
        """Serves `twinstep plan`, which never calls `prepare_data` and may have no data.

        The facts as `prepare_data` would leave them, and a batch as `prepare` would, of the
        largest shapes. Values do not matter, and nothing may be downloaded.
        """
        return None

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        """The last word on a pass's mean metrics, to derive some or to drop some."""
        return metrics

    def evaluators(self) -> "list[Evaluator]":
        """What is measured or drawn beyond the twin's own metrics."""
        return []

    def for_prediction(self) -> "Definition":
        """Without the parts that only losses need, so that prediction never has to find them."""
        return self

    def predict(self, predictor: "Predictor", inputs: Sequence[str], output: Path) -> None:
        """Serves `twinstep predict`. Every rank calls it; only `predictor.writes` may write."""
        raise UsageError(
            "This model has no prediction, which a twinstep.Definition's `predict` supplies."
        )

    @classmethod
    def convert(cls, file: Path) -> "Converted":
        """Serves `twinstep convert`: reads a release's weights, running none of its code."""
        raise UsageError(f"{cls.__name__} has no released format to convert.")


@dataclass(frozen=True)
class Converted:
    definition: Definition
    facts: Facts
    weights: "Tensors"


class Predictor(Protocol):
    """Trained weights on devices."""

    @property
    def facts(self) -> Facts:
        """Those of the data that the model was trained on."""

    @property
    def writes(self) -> bool: ...

    def call(self, method: str, batch: Batch) -> Batch:
        """A method of the twin, in evaluation mode, on any number of examples."""
