"""Describes a trainer's parameters: which update trains each, how, and when."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from twinstep import terminal
from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.optimizer_config import MAIN, RuleConfig, group_knob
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
    matrices: dict[str, MatrixAxes] = field(default_factory=dict)
    """Describes the weights of linear, attention and convolution layers, for Muon."""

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
    matrix: MatrixAxes | None = None
    """Says how Muon reads the parameter."""


@dataclass(frozen=True)
class Group:
    """Holds the parameters of an update that share an optimizer."""

    rule: RuleConfig
    parameters: dict[str, ParamOptions]
    """Holds only the parameters that some phase trains. The others need no optimizer state."""
    update: str = MAIN
    name: str | None = None
    """Holds its name in the config. With None, it has the parameters that no named group has."""

    @property
    def key(self) -> str:
        return optimizer_key(self.update, self.name)

    def knob(self, name: str) -> str:
        return group_knob(self.update, self.name, name)


def optimizer_key(update: str, group: str | None = None) -> str:
    """Returns the config key under which an update or one of its groups is described."""
    key = "optimizer" if update == MAIN else f"optimizer.updates.{update}"
    return f"{key}.groups.{group}" if group else key


@dataclass(frozen=True)
class Update:
    """Describes one backward pass, whose gradients are clipped together."""

    name: str
    method: str
    rule: RuleConfig
    groups: tuple[Group, ...]

    @cached_property
    def parameters(self) -> dict[str, Group]:
        """Maps each parameter that some phase trains to its group."""
        return {name: group for group in self.groups for name in group.parameters}


@dataclass(frozen=True)
class Stage:
    """Holds all that shapes a step's program. Phases with equal stages share one compilation."""

    frozen: frozenset[str]
    """Names what the config and the definition freeze. A module may unfreeze what it froze."""
    active: tuple[str, ...]


@dataclass(frozen=True)
class OptimizationPlan:
    updates: dict[str, Update]
    stages: dict[str, Stage]
    fixed: frozenset[str]
    limits: dict[str, tuple[float, float]]
    ema: float | None

    @property
    def groups(self) -> list[Group]:
        return [group for update in self.updates.values() for group in update.groups]

    def trained_in(self, stage: Stage) -> list[str]:
        """Names the parameters that any of a stage's updates trains."""
        return [name for update in stage.active for name in self.trained(update, stage)]

    def trained(self, update: str, stage: Stage) -> list[str]:
        return [name for name in self.updates[update].parameters if name not in stage.frozen]
