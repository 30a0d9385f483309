"""Defines what a model may do beyond its core. Each capability's defaults do nothing.

`Definition` inherits them all, so a model takes one up by overriding its members.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from twinstep.contracts.callbacks import Evaluator
from twinstep.contracts.data import Batch, Data, Facts
from twinstep.contracts.draws import Draws
from twinstep.contracts.tensors import Tensors
from twinstep.errors import UsageError

CANNOT_PREDICT = (
    "cannot predict, because it does not say how to read inputs and write outputs. Use its weights "
    "in Python with twinstep.load_torch or twinstep.load_flax, train a network that returns its "
    "outputs with model=supervised, or write a twinstep.Definition with a `predict` method."
)


class TrainingRules:
    """Lets a model declare its knobs, its frozen tensors and limits on its parameters."""

    knobs: ClassVar[Mapping[str, float]] = {}
    """Declares the model's own knobs, with the values that they have until a phase sets them."""
    frozen: ClassVar[tuple[str, ...]] = ()
    """Lists patterns of tensors that no phase trains. They are still in checkpoints and exports."""
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """Maps patterns to the ranges that those parameters are clamped to after every update."""
    label_metrics: ClassVar[tuple[str, ...] | None] = None
    """Names the metrics that rest on `label`, which are left out for pictures without labels.

    With None, a model that has classes is not evaluated on such pictures.
    """
    spans_batch: ClassVar[str | None] = None
    """Says what gradient accumulation would change, if the model's loss spans the batch.

    The text follows `backend.microbatches=N` in a warning, as in "shrinks the set of negatives".
    """


class PretrainedWeights:
    """Lets a model start from weights trained elsewhere, or hold some that never change."""

    fixed: ClassVar[tuple[str, ...]] = ()
    """Lists patterns of networks that never change, so are in no optimizer, EMA or checkpoint."""
    start_only: ClassVar[tuple[str, ...]] = ()
    """Names settings that only step 0 reads, such as another run's path. Exports leave them out."""

    def check_pretrained(self) -> None:
        """Raises `UsageError` if the weights are clearly absent.

        It must be quick, because it is called before a job is queued and the data is opened.
        """

    def fixed_weights(self) -> Tensors:
        """Returns the values of the `fixed` tensors."""
        return {}

    def initial_weights(self) -> Tensors:
        """Returns values that replace the drawn ones at step 0. They are saved like any other."""
        return {}

    def check_origin(self, card: Mapping[str, Any], facts: Facts) -> None:
        """Refuses or warns of `init_from` if its tensors fit but would mean something else here.

        `card` is its `model.json`, with the settings as `model` and the data's `facts`.
        """

    def adopt(self, offered: Tensors, fresh: Tensors) -> Tensors:
        """Adapts the tensors that `init_from` offers, given the `fresh` ones of this model."""
        return offered


class DataRequirements:
    """Lets a model check its data, or transform it once before training."""

    def check(self, facts: Facts) -> None:
        """Raises `UsageError` if the model does not fit the data."""

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        """Replaces the examples, for instance by cached features, or sorts them into buckets.

        Facts that it adds are exported, and `twinstep eval` passes them in `data.facts` again.
        """
        return data

    def for_data(self, facts: Facts) -> Any:
        """Returns the `Definition` that builds the twin and gives its weights, given the facts.

        Override it if `initial`, `frozen`, `fixed` or the pretrained weights depend on the data.
        """
        return self

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch] | None:
        """Describes a batch to `twinstep plan`, which may have no data.

        Returns the facts as `prepare_data` would leave them, and a batch as `prepare` would, with
        the largest shapes. Its values do not matter, and nothing may be downloaded.
        """
        return None


class CustomMetrics:
    """Lets a model be measured by more than the means of what its twin returns."""

    variants: ClassVar[tuple[str, ...]] = ()
    """Names further evaluation passes. `prepare` gets each name as its `mode`."""

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        """Returns the metrics to log, given the means of a pass.

        `mode` is `train`, `eval` or a variant.
        """
        return metrics

    def evaluators(self) -> list[Evaluator]:
        """Returns functions that compute metrics over the whole held-out set, or draw pictures."""
        return []


class Predictor(Protocol):
    """Runs trained weights on the devices. `Prediction.predict` is given one."""

    @property
    def facts(self) -> Facts:
        """Returns the facts of the data that the model was trained on."""

    @property
    def seed(self) -> int:
        """Returns the command's seed, for a prediction that draws random numbers."""

    @property
    def writes(self) -> bool:
        """Says whether this rank is the one that should write the output."""

    @property
    def ensemble_size(self) -> int:
        """Returns the number of runs whose outputs `call` averages."""

    @property
    def devices(self) -> int:
        """Returns the number of devices. A call with fewer examples leaves some idle."""

    @property
    def on_cpu(self) -> bool:
        """Says whether the devices are CPUs, whose caches favour small batches."""

    def call(self, method: str, batch: Batch) -> Batch:
        """Calls a method of the twin, in evaluation mode, on any number of examples."""


class Prediction:
    """Lets a model work with `twinstep predict`."""

    ensemble_methods: ClassVar[tuple[str, ...]] = ()
    """Names the twin's methods whose outputs may be averaged over runs, as probabilities may.

    Given several runs, `Predictor.call` returns their mean, and refuses any other method.
    """
    streams: ClassVar[bool] = False
    """Says that `predict` takes the input `-` and the output `Path("-")` for stdin and stdout."""

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        """Applies the model to the command's `inputs`, and writes the result to `output`.

        Every rank calls it, but should write only if `predictor.writes` is true.
        """
        raise UsageError(f"This model {CANNOT_PREDICT}")

    def for_prediction(self) -> Self:
        """Returns the definition without the parts that only its losses need."""
        return self


@dataclass(frozen=True)
class Converted:
    """Holds what `Conversion.convert` has read from a file."""

    definition: Any
    """Holds the `Definition` whose settings fit the file."""
    facts: Facts
    """Holds the facts of the data that the weights were trained on.

    The fact `original` may record more of their past, in which an ensemble's members may differ.
    """
    weights: Tensors
    """Holds the weights, by canonical name."""


class Conversion:
    """Lets a model work with `twinstep convert` and `twinstep export --format`."""

    export_formats: ClassVar[tuple[str, ...]] = ()
    """Names the formats that `export_as` writes."""
    released_files: ClassVar[tuple[str, ...]] = ("*",)
    """Lists patterns of the files that `convert` needs from a folder on the hub."""
    released_in: ClassVar[str | None] = None
    """Names the folder, as `hf://owner/repo[/folder]`, in which `convert` finds `hf://NAME`."""

    @classmethod
    def convert(cls, file: Path) -> Converted:
        """Reads the original's weights from a local file or folder, running none of its code."""
        raise UsageError(f"{cls.__name__} has no released format to convert.")

    @classmethod
    def convert_given(cls, file: Path, settings: Mapping[str, Any]) -> Converted:
        """Converts weights that cannot be read without some of the command's `model.*` overrides.

        The overrides are applied to the definition afterwards, whether or not this looks at them.
        """
        return cls.convert(file)

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        """Writes trained weights into an empty folder, in one of `export_formats`.

        For a run's weights, the fact `original` has their `step`, `precision` and `ema_decay`.
        """
        raise NotImplementedError
