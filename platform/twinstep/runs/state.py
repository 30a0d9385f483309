"""Defines the contents of a run's `summary.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from twinstep.host.formats import FORMAT_VERSION

Status = Literal["queued", "running", "stopped", "finished", "failed"]
Differences = dict[str, list[Any]]
"""Holds the old and the new value of each setting that differs."""
DIVERGENCE = "The loss or its gradient was not finite"
"""Begins the `error` of a run that failed by diverging. Stored runs are recognised by it."""


class _Record(BaseModel):
    # Keys that another release or a user's script has added are written back as they were.
    model_config = ConfigDict(extra="allow", validate_assignment=True)


class Request(_Record):
    """Records the command that asked for an attempt, and the commit of its working directory."""

    command: str = ""
    revision: str | None = None


class Attempt(Request):
    """Records one start of a run, with the settings that may change between attempts."""

    time: str
    first_step: int
    job: str | None = None
    source: str | None = None
    """Holds the fingerprint of the attempt's code, which names a file in the run's `source/`."""
    versions: dict[str, str] = {}
    devices: list[str] = []
    state_bytes_per_device: int | None = None


class Change(_Record):
    """Records the differences that `run.accept_changes` let a run continue with."""

    step: int
    time: str
    differences: Differences


class RunState(_Record):
    format_version: int = FORMAT_VERSION
    """Stays that of the release which began the run, since the order of examples follows it."""
    status: Status = Field(frozen=True)
    """Says where the run is in its lifecycle. Only `twinstep.runs.lifecycle` changes it."""
    step: int
    steps: int | None = None
    metrics: dict[str, int | float | None]
    """Holds the latest value of each metric. None stands for one that was not finite."""
    id: str = ""
    """Names the run in trackers and in `checkpoint.dir`. A copy of the folder gets its own."""
    data: str | None = None
    """Describes the training data by its size and its fingerprint."""
    inputs: dict[str, str] = {}
    """Holds the fingerprints of the data, of its files, and of the weights that it started from."""
    phases: dict[str, tuple[int, int]] = {}
    kept_lengths: dict[str, int] = {}
    """Holds the lengths of the phases that had finished when the run was extended."""
    checkpoint: int = 0
    """Holds the step of the newest published checkpoint."""
    checkpoint_home: str = "."
    """Says where new checkpoints go: a bucket's URL, or a path from the run folder."""
    inherited_checkpoints: dict[str, int] = {}
    """Maps each earlier home to the last step at which its checkpoints belong to this run."""
    rewind_to: int | None = None
    """Holds the step that the next attempt goes back to."""
    resumed_from: int | None = None
    """Keeps the last command's `run.resume_from`, so that repeating it does not go back again."""
    changes: list[Change] = []
    changed_source: list[str] = []
    """Lists the source files that changed between attempts."""
    attempts: list[Attempt] = []
    location: str | None = None
    """Says where the folder was when it was last queued, so that a copy can be recognised."""
    error: str | None = None
    stopped_early: str | None = None
    """Says why a `finished` run ended before its last step."""
    decisions: list[dict[str, Any]] = []
    """Lists what the run's controllers decided, each with its `step`, `action` and `reason`."""
    best: dict[str, Any] | None = None
    """Holds the `metric`, `step` and `value` of the best evaluation, if the run keeps its best."""
    on_test_data: list[str] = []
    """Lists the prefixes, such as `eval`, whose data is the test split for lack of another."""
    job: str | None = None
    """Holds the id of the SLURM job that has the run."""
    requeued_by: str | None = None
    """Names the start of the job that has requeued it, and so may no longer change the status."""
    stuck_at: list[int] = []
    """Holds the checkpoint's step for each start that met its time limit without a new one."""
    sweep: str | None = None
    settings: dict[str, Any] = {}
    """Holds the training settings that differ from their defaults, by dotted key."""
    request: Request = Request()

    @property
    def keeps_spelling(self) -> bool:
        """Says whether the run's text settings are as written. Format 1 read `1.10` as `1.1`."""
        return self.format_version > 1

    def is_on_test(self, metric: str) -> bool:
        """Says whether a metric was measured on the test split, so that it may decide nothing."""
        return metric.startswith("test") or metric.partition("/")[0] in self.on_test_data

    @property
    def active(self) -> bool:
        """Says whether the run is recorded as queued or running. A killed run still is."""
        return self.status in ("queued", "running")
