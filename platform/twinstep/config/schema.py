"""Defines the config's keys, with their defaults and meanings.

Models and datasets add their own.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from twinstep.config.buckets import FolderOrBucket
from twinstep.config.components import Component, locate
from twinstep.config.curves import Curve
from twinstep.config.dataset import DatasetConfig
from twinstep.config.evaluation import EvalConfig
from twinstep.config.goals import BestIs, Goal, direction_of
from twinstep.config.kinds import is_controller
from twinstep.config.lengths import REST, Length
from twinstep.config.optimizer import OptimizerConfig
from twinstep.config.steering import EarlyStopConfig, PlateauConfig, UntilConfig
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.settings import (
    OPERATIONAL,
    Amount,
    Count,
    DataPath,
    Folder,
    Patterns,
    Positive,
    SettingError,
    Within,
)


@dataclass(frozen=True, kw_only=True)
class PhaseConfig:
    length: Length = REST
    """Sets the length: steps (`100`), epochs (`2epochs`), a share of the run (`10%`), or `rest`."""
    knobs: dict[str, float | Curve] = field(default_factory=dict)
    """Gives a value or a curve to each knob that changes in this phase. The others carry on."""
    freeze: Patterns = ()
    """Selects the parameters and statistics that stay as they are during this phase."""
    start: tuple[str, ...] = ()
    """Names the updates that are off until this phase."""
    until: UntilConfig | None = None
    """Ends the phase once a metric is reached. `length` is then the most that it may take."""


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    steps: Length = field(default_factory=lambda: Length(1000, "steps"))
    """Sets the length of the run, in steps or epochs."""
    batch_size: Count = 32
    """Sets the number of examples in a step, over all devices and micro-batches.

    0 takes a `DataLoader`'s own, and is the default for data that may come in one.
    """
    phases: dict[str, PhaseConfig] = field(default_factory=dict)
    """Lists the phases by name, in the order in which they run."""
    freeze: Patterns = ()
    """Selects the parameters and statistics that stay as they are for the whole run."""
    rounding: Literal["nearest", "none"] = "nearest"
    """Sets whether the boundaries of phases are rounded to whole steps.

    With `none`, curves may start and end between steps, and a phase begins with the first step past
    its boundary.
    """

    def __post_init__(self) -> None:
        if self.steps.unit not in ("steps", "epochs") or not self.steps.amount:
            raise SettingError(
                f"steps={self.steps} should be steps or epochs, as in 100 or 2epochs."
            )


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    weights: Literal["auto", "raw", "ema"] = "auto"
    """Chooses which of `init_from`'s weights to take. `auto` prefers the EMA."""
    rename: dict[str, str] = field(default_factory=dict)
    """Maps prefixes of names in `init_from` to the prefixes that they have in this model."""
    skip: Patterns = ()
    """Selects the tensors of this model that keep their fresh values."""
    moments: bool = False
    """Also takes the optimizer's state, with the raw weights. `init_from` needs a checkpoint."""

    def __post_init__(self) -> None:
        if self.moments and self.weights == "ema":
            raise SettingError(
                "moments=true excludes init.weights=ema: they belong to raw weights."
            )


@dataclass(frozen=True, kw_only=True)
class NeedConfig:
    experiment: str
    """Names the experiment whose export is needed. Settings refer to it as `needs://NAME`."""
    overrides: tuple[str, ...] = ()
    """Lists overrides for that experiment."""
    run: DataPath | None = None
    """Names its run folder. By default the run is found, and trained if need be."""


@dataclass(frozen=True, kw_only=True)
class DeclaredConfig:
    """Holds what `plan` assumes of data that is absent. Training always uses the data itself."""

    examples: Positive | None = None
    """Gives the number of training examples."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Gives what the dataset would tell the model, such as `channels` and `num_classes`."""


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every: Positive = 50
    """Sets how many steps lie between lines of training metrics, which are means over them."""
    profile: tuple[Positive, Positive] | None = None
    """Sets the first and the last step of a profiler trace, which goes to the run's `profile/`."""
    peak_flops: Annotated[float, Within(1)] | None = None
    """Gives one device's peak FLOPs a second, for `time/mfu`. Common accelerators need none."""

    def __post_init__(self) -> None:
        if self.profile and self.profile[0] > self.profile[1]:
            raise SettingError(f"profile={list(self.profile)} should have its first step first.")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Length | None = None
    """Sets the interval between checkpoints. There is always one at the end."""
    every_minutes: Amount | None = 30.0
    """Sets the longest time between checkpoints."""
    before_eval_seconds: Amount = 60.0
    """Saves before an evaluation that is expected to take longer than this."""
    dir: FolderOrBucket | None = None
    """Puts checkpoints in another folder, or in `s3://…` or `gs://…`. Each run gets a subfolder."""
    keep_last: Positive | None = 2
    """Sets how many of the newest checkpoints are kept. With null, all are."""
    keep_every: Positive | None = None
    """Also keeps the checkpoints whose step is a multiple of this."""
    keep_phase_ends: bool = False
    """Also keeps the checkpoint at the end of each phase."""
    keep_best: str | None = None
    """Also keeps the best checkpoint by this evaluation metric, and saves at every evaluation."""
    best_is: BestIs | None = None
    """Says whether the lowest or the highest value of `keep_best` is best.

    By default the metric's name decides, and if it does not, the lowest is best.
    """


@dataclass(frozen=True, kw_only=True)
class TrackerConfig:
    wandb: bool = False
    """Turns on logging to Weights & Biases. `tracker=wandb` sets it."""
    tensorboard: bool = False
    """Turns on logging to TensorBoard. `tracker=tensorboard` sets it."""
    project: str | None = None
    """Names the W&B project. By default it is `WANDB_PROJECT`, or else `twinstep`."""
    entity: str | None = None
    """Names the W&B team or user."""
    name: str | None = None
    """Names the run in W&B. By default the name is made of the experiment and the folder."""
    notes: str | None = None
    """Sets the run's notes in W&B."""
    tags: tuple[str, ...] = ()
    """Sets the run's tags in W&B."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """Sets W&B's mode.

    By default it is `WANDB_MODE`, or else online if there are credentials and a network.
    """

    def __post_init__(self) -> None:
        for key in ("project", "entity", "name", "notes", "tags", "mode"):
            if getattr(self, key) and not self.wandb:
                raise SettingError(f"{key} is a setting of W&B. Add tracker=wandb.")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    experiment: str = "default"
    """Names the folder under `run.root`. `+experiment=` sets it."""
    root: Folder = "runs"
    """Sets where run folders go."""
    dir: Folder | None = None
    """Names the run folder, which otherwise follows from the config."""
    stop_at: Positive | None = None
    """Saves and stops after this step. The schedule is unchanged."""
    accept_changes: bool = False
    """Continues the run in `run.dir` although training settings or data differ, and records it."""
    resume_from: Positive | None = None
    """Goes back to this step's checkpoint, once. Later checkpoints are set aside."""
    fresh: bool = False
    """Starts again in a new folder."""
    trust: tuple[str, ...] = ()
    """Lists modules that a stored config may import, beside Twinstep's and `--config-dir`'s."""
    max_nonfinite: Positive = 10
    """Fails the run after this many non-finite steps in a row."""
    stall_minutes: Amount | None = 60.0
    """Fails a run whose loop makes no progress for this long, and logs every rank's stack."""
    signal_seconds: Amount = 60.0
    """Sets how long a step may keep a signal waiting. The run then leaves without saving."""
    check_gradients: bool = False
    """Lists the parameters that get no gradient, once in each phase."""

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
    early_stop: EarlyStopConfig = field(default_factory=EarlyStopConfig)
    plateau: PlateauConfig = field(default_factory=PlateauConfig)
    init_from: DataPath | None = None
    """Names the weights to start from, which are used at step 0 only.

    It is an export, a run, a checkpoint's folder or URL, `hf://owner/repo[/folder]`, or a file:
    safetensors, or a `.ckpt`, `.pt` or `.pth`, of which only the tensors are read.
    """
    init: InitConfig = field(default_factory=InitConfig)
    debug: Literal["fast", "overfit", "nan"] | None = None
    """Makes a run for finding mistakes, in a folder of its own.

    `fast` runs a few batches of everything, `overfit` repeats the first batch, and `nan` names the
    first operation whose result is not finite.
    """
    notebook_code: str | None = None
    """Holds the fingerprint of the targets in `__main__`. `twinstep.train` sets it."""
    needs: dict[str, NeedConfig] = field(default_factory=dict)
    """Names the experiments that must finish first."""
    declared: Annotated[DeclaredConfig, OPERATIONAL] = field(default_factory=DeclaredConfig)
    main_metrics: Annotated[tuple[str, ...], OPERATIONAL] = ()
    """Names the metrics that lead the closing summary, sweep tables, `runs` and the report."""
    log: Annotated[LogConfig, OPERATIONAL] = field(default_factory=LogConfig)
    eval: Annotated[EvalConfig, OPERATIONAL] = field(default_factory=EvalConfig)
    checkpoint: Annotated[CheckpointConfig, OPERATIONAL] = field(default_factory=CheckpointConfig)
    tracker: Annotated[TrackerConfig, OPERATIONAL] = field(default_factory=TrackerConfig)
    callbacks: Annotated[dict[str, Component], OPERATIONAL] = field(default_factory=dict)
    """Adds your own callbacks, each as a `_target_`. Only a `Controller` is a training setting."""
    run: Annotated[RunConfig, OPERATIONAL] = field(default_factory=RunConfig)

    def __post_init__(self) -> None:
        if self.init != InitConfig() and not self.init_from:
            raise SettingError("The init.* settings need init_from=…")

    @property
    def best(self) -> Goal | None:
        """Returns the goal by which the run keeps its best checkpoint, if it keeps one."""
        if metric := self.checkpoint.keep_best:
            return Goal(metric, self.checkpoint.best_is or direction_of(metric) or "min")
        return self.early_stop.goal

    @property
    def deciding_metrics(self) -> dict[str, str]:
        """Returns the metrics by which the run stops, lowers a knob or ends a phase, by key."""
        found = {"early_stop.metric": self.early_stop.metric, "plateau.metric": self.plateau.metric}
        for name, phase in self.schedule.phases.items():
            if phase.until:
                found[f"schedule.phases.{name}.until.metric"] = phase.until.metric
        return {key: metric for key, metric in found.items() if metric}

    @property
    def controllers(self) -> dict[str, Component]:
        """Returns those of the callbacks that may make decisions."""
        return {name: c for name, c in self.callbacks.items() if is_controller(locate(c.target))}

    @property
    def also_training(self) -> dict[str, Any]:
        """Returns the operational settings that define this run all the same, as they steer it."""
        metrics, controllers = self.deciding_metrics.values(), self.controllers
        found: dict[str, Any] = {"callbacks": controllers}
        if controllers or any(not metric.startswith("train/") for metric in metrics):
            keys = "every", "samples", "sets", "evaluators"
            found |= {f"eval.{key}": getattr(self.eval, key) for key in keys}
        return {key: value for key, value in found.items() if value}
