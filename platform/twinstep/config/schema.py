"""Every config key outside models and datasets, with its default and its meaning."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from twinstep.config.components import Component
from twinstep.config.curves import Curve
from twinstep.config.lengths import REST, Length
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.optimizer_config import MAIN, RuleConfig
from twinstep.contracts.settings import (
    OPERATIONAL,
    Amount,
    Count,
    DataPath,
    Folder,
    Fraction,
    Patterns,
    Positive,
    SettingError,
    Within,
)


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Component):
    workers: Annotated[Count, OPERATIONAL] = 0
    """Loader processes for each rank. With none, a thread prefetches."""


@dataclass(frozen=True, kw_only=True)
class PhaseConfig:
    length: Length = REST
    """Steps (`100`), epochs (`2epochs`), a share of the run (`10%`), or `rest`."""
    knobs: dict[str, float | Curve] = field(default_factory=dict)
    """A value or a curve for each knob that changes here. The others carry on."""
    freeze: Patterns = ()
    """Parameters and statistics that stay as they are during this phase."""
    start: tuple[str, ...] = ()
    """Updates that are off until this phase."""


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    steps: Length = field(default_factory=lambda: Length(1000, "steps"))
    """The length of the run, in steps or epochs."""
    batch_size: Positive = 32
    """Examples in a step, over all devices and micro-batches."""
    phases: dict[str, PhaseConfig] = field(default_factory=dict)
    """Named phases, in order."""
    rounding: Literal["nearest", "none"] = "nearest"
    """With `none`, curves start and end between steps, and a phase has the steps past its start."""

    def __post_init__(self) -> None:
        if self.steps.unit not in ("steps", "epochs") or not self.steps.amount:
            raise SettingError(
                f"steps={self.steps} should be steps or epochs, as in 100 or 2epochs."
            )


@dataclass(frozen=True, kw_only=True)
class UpdateConfig(RuleConfig):
    parameters: Patterns
    """The parameters that this update trains. The main update has all the others."""
    method: str
    """The model's method that computes this update's loss."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(RuleConfig):
    ema: Fraction | None = None
    """The decay of the weights' moving average; null for none."""
    updates: dict[str, UpdateConfig] = field(default_factory=dict)
    """Further updates, made in order after the main one. Each has the keys above but `ema`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if MAIN in self.updates:
            raise SettingError(f"updates.{MAIN} takes the first update's name. Choose another.")

    @property
    def rules(self) -> dict[str, RuleConfig]:
        return {MAIN: self, **self.updates}


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    weights: Literal["auto", "raw", "ema"] = "auto"
    """Which of `init_from`'s weights to take. `auto` prefers the EMA."""
    rename: dict[str, str] = field(default_factory=dict)
    """Prefixes of names in `init_from`, and what they are in this model."""
    skip: Patterns = ()
    """This model's tensors that keep their fresh values."""
    moments: bool = False
    """Also take the optimizer's state, with the raw weights. `init_from` needs a checkpoint."""

    def __post_init__(self) -> None:
        if self.moments and self.weights == "ema":
            raise SettingError(
                "moments=true excludes init.weights=ema: they belong to raw weights."
            )


@dataclass(frozen=True, kw_only=True)
class NeedConfig:
    experiment: str
    """The experiment whose export is needed. Settings refer to it as `needs://NAME`."""
    overrides: tuple[str, ...] = ()
    """Overrides for that experiment."""
    run: DataPath | None = None
    """Its run folder. Found, and trained if need be, unless it is given."""


@dataclass(frozen=True, kw_only=True)
class DeclaredConfig:
    """What `plan` assumes of data that is absent. Training always uses the data itself."""

    examples: Positive | None = None
    """The number of training examples."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the dataset would tell the model, such as `channels` and `num_classes`."""


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every: Positive = 50
    """Steps between lines of training metrics, which are means over those steps."""
    profile: tuple[Positive, Positive] | None = None
    """The first and the last step of a profiler trace, which goes to the run's `profile/`."""
    peak_flops: Annotated[float, Within(1)] | None = None
    """One device's peak FLOPs a second, for `time/mfu`. Common accelerators' are known."""

    def __post_init__(self) -> None:
        if self.profile and self.profile[0] > self.profile[1]:
            raise SettingError(f"profile={list(self.profile)} should have its first step first.")


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Length | None = None
    """The length between evaluations. There is always one at the end."""
    samples: Positive | None = None
    """Evaluate only the first so many of one fixed shuffle."""
    quick_every: Length | None = None
    """The length between quick looks at a sample of held-out and of training data."""
    quick_samples: Positive = 256
    """The size of those samples, whose prefixes are `eval_quick` and `eval_quick_train`."""
    batch_size: Positive | None = None
    """Examples in an evaluation batch, over all devices. By default one micro-batch."""
    variants: tuple[str, ...] | None = None
    """Which of the model's variants to evaluate. By default all."""
    evaluators: dict[str, Component] = field(default_factory=dict)
    """Your own evaluators, each a `_target_`."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Length | None = None
    """The length between checkpoints. There is always one at the end."""
    every_minutes: Amount | None = 30.0
    """The longest time between checkpoints."""
    before_eval_seconds: Amount = 60.0
    """Save before an evaluation that is expected to take longer than this."""
    dir: Folder | None = None
    """Another place for checkpoints, such as scratch. Each run gets a folder in it."""
    keep_last: Positive | None = 2
    """How many of the newest to keep; null keeps all."""
    keep_every: Positive | None = None
    """Also keep those whose step is a multiple of this."""
    keep_phase_ends: bool = False
    """Also keep the one saved at the end of each phase."""
    keep_best: str | None = None
    """Also keep the best by this evaluation metric, saving at every evaluation."""
    best_is: Literal["min", "max"] = "min"
    """Whether the lowest or the highest value of `keep_best` is best."""


@dataclass(frozen=True, kw_only=True)
class TrackerConfig:
    wandb: bool = False
    """Set by `tracker=wandb`."""
    tensorboard: bool = False
    """Set by `tracker=tensorboard`."""
    project: str | None = None
    """W&B's project. By default `WANDB_PROJECT`, or else `twinstep`."""
    entity: str | None = None
    """W&B's team or user."""
    name: str | None = None
    """The run's name in W&B. By default the experiment and the folder."""
    notes: str | None = None
    """W&B's notes."""
    tags: tuple[str, ...] = ()
    """W&B's tags."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """By default `WANDB_MODE`, or else online if there are credentials and a network."""

    def __post_init__(self) -> None:
        for key in ("project", "entity", "name", "notes", "tags", "mode"):
            if getattr(self, key) and not self.wandb:
                raise SettingError(f"{key} is a setting of W&B. Add tracker=wandb.")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    experiment: str = "default"
    """The folder under `run.root`. Set by `+experiment=`."""
    root: Folder = "runs"
    """Where run folders go."""
    dir: Folder | None = None
    """Names the run folder outright."""
    stop_at: Positive | None = None
    """Save and stop after this step. The schedule is unchanged."""
    accept_changes: bool = False
    """With `run.dir`: continue although training settings or data differ, and record it."""
    resume_from: Positive | None = None
    """Go back to this step's checkpoint, once. Later ones are set aside."""
    fresh: bool = False
    """Start again in a new folder."""
    trust: tuple[str, ...] = ()
    """Modules that a stored config may import, beside Twinstep's and those in `--config-dir`."""
    max_nonfinite: Positive = 10
    """So many non-finite steps in a row fail the run."""
    check_gradients: bool = False
    """List the parameters that get no gradient, once in each phase."""

    def __post_init__(self) -> None:
        if self.fresh and self.resume_from:
            raise SettingError("fresh=true starts from nothing, so it excludes run.resume_from.")
        if self.accept_changes and not self.dir:
            raise SettingError("accept_changes=true needs run.dir=, to name the run that changes.")


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: Annotated[int, Within(0, 2**32 - 1)] = 0
    """Decides initial weights, sample order and every random draw."""
    backend: BackendConfig = field(default_factory=BackendConfig)
    model: Component
    dataset: DatasetConfig
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    init_from: DataPath | None = None
    """An export, a run, a safetensors file or `hf://owner/repo[/folder]`. Used at step 0 only."""
    init: InitConfig = field(default_factory=InitConfig)
    needs: dict[str, NeedConfig] = field(default_factory=dict)
    """Experiments that must finish first."""
    declared: Annotated[DeclaredConfig, OPERATIONAL] = field(default_factory=DeclaredConfig)
    log: Annotated[LogConfig, OPERATIONAL] = field(default_factory=LogConfig)
    eval: Annotated[EvalConfig, OPERATIONAL] = field(default_factory=EvalConfig)
    checkpoint: Annotated[CheckpointConfig, OPERATIONAL] = field(default_factory=CheckpointConfig)
    tracker: Annotated[TrackerConfig, OPERATIONAL] = field(default_factory=TrackerConfig)
    callbacks: Annotated[dict[str, Component], OPERATIONAL] = field(default_factory=dict)
    """Your own step callbacks, each a `_target_`."""
    run: Annotated[RunConfig, OPERATIONAL] = field(default_factory=RunConfig)

    def __post_init__(self) -> None:
        if self.init != InitConfig() and not self.init_from:
            raise SettingError("The init.* settings need init_from=…")
