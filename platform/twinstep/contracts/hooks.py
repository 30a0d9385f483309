"""Defines what the core needs of a model that has hooks of its own, such as a `LightningModule`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Place
from twinstep.contracts.model import Definition

Once = Callable[[Callable[[], object], bool], object]
"""Calls a function on one rank, or with `True` on one of each node, while the others wait."""


@dataclass(frozen=True)
class Situation:
    """Holds what a model may ask about its run. The defaults are those of a model on its own."""

    stage: str = "fit"
    """Holds Lightning's name for the command: `fit`, `validate`, `test` or `predict`."""
    steps: int | None = None
    steps_per_epoch: int | None = None
    ends_epochs: bool = True
    """Is false for streamed shards and a mixture, where the whole run is one epoch."""
    loader_batches: int = 1
    """Counts the batches of the loader's own size that a step holds."""
    datamodule: Any = None
    once: Once = lambda work, per_node: work()
    backend: BackendConfig = field(default_factory=BackendConfig)
    seed: int = 0
    log_every: int = 50
    clip: float | None = None
    own_optimizer: bool = True
    folder: Path | None = None
    rank: int = 0
    local_rank: int = 0
    card: Mapping[str, Any] | None = None
    """Holds what `Hooks.card` returned, if the model is built around trained weights."""


class HookedModel(Definition):
    """Takes batches as they are collated, logs its own metrics, and is told of the run's course."""

    def situated(self, situation: Situation) -> Self:
        raise NotImplementedError

    def collate(self, examples: Sequence[Any]) -> Any:
        """Makes a batch of examples whose data has no `collate_fn`."""
        raise NotImplementedError

    def has(self, hook: str) -> bool:
        """Says whether the model has a hook, such as `validation_step`."""
        raise NotImplementedError


class Hooks(Protocol):
    """Tells a `HookedModel`'s twin of the run's course. All ranks call these methods together."""

    def begin_step(self, step: int, place: Place) -> None:
        """Comes after a batch is read and before it is trained on."""

    def end_step(self, last: bool, log: bool) -> dict[str, float]:
        """Comes after the step's evaluation. Returns metrics, and with `log` those of the steps."""

    def evaluating(
        self, lasting: bool, batches: Sequence[int | None]
    ) -> AbstractContextManager[list[dict[str, float]]]:
        """Surrounds a pass over held-out loaders that have so many `batches`.

        It yields each loader's metrics, which come at its end.
        Unless the pass is `lasting`, the model forgets that it happened.
        """

    def begin_loader(self, number: int) -> None:
        """Comes before the batches of each loader in a pass."""

    def write_predictions(self, output: Path) -> None:
        """Writes what the model returned in the passes of the stage `predict`."""

    def tear_down(self) -> None:
        """Ends a command. A run's last step does so itself."""

    def card(self) -> dict[str, Any]:
        """Returns the JSON that an export needs beside the weights."""
