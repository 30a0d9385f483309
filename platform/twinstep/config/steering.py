"""Defines the keys by which a run's results steer it: `early_stop.*`, `plateau.*` and `until`."""

from dataclasses import dataclass, fields

from twinstep.config.goals import BestIs, Goal, direction_of
from twinstep.config.lengths import REST, Length
from twinstep.contracts.settings import Amount, Positive, SettingError


@dataclass(frozen=True, kw_only=True)
class PatienceConfig:
    metric: str | None = None
    """Names the evaluation metric to watch, such as `eval/loss`. With null, none is watched."""
    patience: Positive = 3
    """Sets how many evaluations in a row must bring no improvement."""
    min_delta: Amount = 0.0
    """Sets by how much a value must beat the best one to be an improvement."""
    best_is: BestIs | None = None
    """Says whether the lowest or the highest value is best. By default the name decides."""
    after: Length | None = None
    """Passes over the evaluations up to this point of the run."""
    phases: tuple[str, ...] = ()
    """Counts only the evaluations in these phases. By default all count."""

    def __post_init__(self) -> None:
        if self.after == REST:
            raise SettingError("after=rest would pass over every evaluation.")
        if not self.metric:
            for each in fields(self):
                if (value := getattr(self, each.name)) != each.default:
                    raise SettingError(f"metric is needed, or {each.name}={value} has no effect.")
        elif not self.metric.startswith(("eval", "test")):
            raise SettingError(
                f"metric={self.metric} should be an evaluation's metric as it is logged, such as "
                f"eval/{self.metric.removeprefix('train/')}."
            )
        elif not (self.best_is or direction_of(self.metric)):
            raise SettingError(
                f"best_is is needed, as the name {self.metric} does not say which values are "
                "better. Set it to min or max."
            )

    @property
    def goal(self) -> Goal | None:
        best_is = self.metric and (self.best_is or direction_of(self.metric))
        return Goal(self.metric, best_is) if self.metric and best_is else None


@dataclass(frozen=True, kw_only=True)
class EarlyStopConfig(PatienceConfig):
    """Stops the run when a metric no longer improves."""


@dataclass(frozen=True, kw_only=True)
class PlateauConfig(PatienceConfig):
    """Lowers a knob each time that a metric no longer improves."""

    knob: str = "lr"
    """Names the knob to lower."""
    factor: float = 0.5
    """Multiplies the knob, on top of its schedule."""
    floor: Amount = 0.0
    """Sets the value below which the knob is not lowered. For `lr` it is the rate itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.factor < 1:
            raise SettingError(f"factor={self.factor} should lie between 0 and 1.")


@dataclass(frozen=True, kw_only=True)
class UntilConfig:
    metric: str
    """Names an evaluation's metric, or a `train/` metric, which is looked at after each step."""
    above: float | None = None
    """Ends the phase when the metric is at least this."""
    below: float | None = None
    """Ends the phase when the metric is at most this."""

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise SettingError("above or `below` is needed, but not both.")

    @property
    def is_of_steps(self) -> bool:
        return self.metric.startswith("train/")

    def is_reached(self, value: float) -> bool:
        if self.above is not None:
            return value >= self.above
        return self.below is not None and value <= self.below

    def __str__(self) -> str:
        bound = f"≤ {self.below:g}" if self.above is None else f"≥ {self.above:g}"
        return f"{self.metric} {bound}"
