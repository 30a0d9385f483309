"""Describes a trainer's parameters: which update trains each, how, and when."""

from collections.abc import Collection
from dataclasses import dataclass

from twinstep import terminal
from twinstep.contracts.optimizer_config import RuleConfig
from twinstep.contracts.tensors import Shape, Tensors, require_fit
from twinstep.errors import listing


@dataclass(frozen=True)
class ModuleSpec:
    """Describes a twin's tensors, by canonical name and shape, and its methods."""

    parameters: dict[str, Shape]
    statistics: dict[str, Shape]
    methods: frozenset[str]
    frozen: frozenset[str] = frozenset()
    """Names the parameters that the module itself has marked as not to be trained."""
    optional: frozenset[str] = frozenset()
    """Names tensors that weights may have or lack, because not every writer stores them.

    They are Flax's plain variables, which format 1 lacks, and torch's non-persistent buffers.
    """

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.parameters | self.statistics

    def stored_shapes(self, fixed: Collection[str]) -> dict[str, Shape]:
        """Returns the shapes of what checkpoints and exports hold, which is all but `fixed`."""
        return {name: shape for name, shape in self.shapes.items() if name not in fixed}

    def check_fit(self, weights: Tensors, subject: str, fixed: Collection[str] = ()) -> None:
        """Raises `UsageError` unless `weights` are the stored tensors, optional ones aside."""
        shapes = self.stored_shapes(fixed)
        if absent := sorted(self.optional.intersection(shapes).difference(weights)):
            terminal.warn(f"{subject} lack {listing(absent)}, which keep their initial values.")
        excused = self.optional.difference(shapes).union(absent)
        require_fit(
            {name: each for name, each in weights.items() if name not in excused},
            {name: each for name, each in shapes.items() if name not in excused},
            subject,
        )


@dataclass(frozen=True)
class ParamOptions:
    rate: float
    decays: bool


@dataclass(frozen=True)
class Update:
    name: str
    method: str
    rule: RuleConfig
    parameters: dict[str, ParamOptions]
    """Holds only the parameters that some phase trains. The others need no optimizer state."""


@dataclass(frozen=True)
class Stage:
    """Holds all that shapes a step's program. Phases with equal stages share one compilation."""

    frozen: frozenset[str]
    active: tuple[str, ...]


@dataclass(frozen=True)
class OptimizationPlan:
    updates: dict[str, Update]
    stages: dict[str, Stage]
    fixed: frozenset[str]
    limits: dict[str, tuple[float, float]]
    ema: float | None

    def trained(self, update: str, stage: Stage) -> list[str]:
        return [name for name in self.updates[update].parameters if name not in stage.frozen]
