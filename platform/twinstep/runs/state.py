"""The contents of a run's `summary.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from twinstep.host.formats import FORMAT_VERSION

Status = Literal["queued", "running", "stopped", "finished", "failed"]
Differences = dict[str, list[Any]]
"""The old and the new value of each setting that differs."""


class _Record(BaseModel):
    # Keys that another release or a user's script has added are written back as they were.
    model_config = ConfigDict(extra="allow", validate_assignment=True)


class Request(_Record):
    """The command that asked for an attempt, and the commit of the folder that it was typed in."""

    command: str = ""
    revision: str | None = None


class Attempt(Request):
    """One start of a run. It also records the settings that may change between attempts."""

    time: str
    first_step: int
    job: str | None = None
    source: str | None = None
    """The fingerprint of its code, which names a file in the run's `source/`."""
    versions: dict[str, str] = {}
    devices: list[str] = []
    state_bytes_per_device: int | None = None


class Change(_Record):
    """Differences that `run.accept_changes` let a run continue with."""

    step: int
    time: str
    differences: Differences


class RunState(_Record):
    format_version: int = FORMAT_VERSION
    status: Status = Field(frozen=True)
    """Only `twinstep.runs.lifecycle` changes it."""
    step: int
    steps: int | None = None
    metrics: dict[str, int | float | None]
    """The latest value of each metric. None stands for one that was not finite."""
    id: str = ""
    """Names the run in trackers and in `checkpoint.dir`. A copy of the folder gets its own."""
    data: str | None = None
    """The size and the fingerprint of the training data."""
    phases: dict[str, tuple[int, int]] = {}
    kept_lengths: dict[str, int] = {}
    """The lengths of the phases that had finished when the run was extended."""
    checkpoint: int = 0
    """The step of the newest published checkpoint."""
    checkpoint_home: str = "."
    """Where new checkpoints go, relative to the run folder."""
    inherited_checkpoints: dict[str, int] = {}
    """Earlier homes, each with the last step at which its checkpoints belong to this run."""
    rewind_to: int | None = None
    """The step that the next attempt goes back to."""
    resumed_from: int | None = None
    """The last command's `run.resume_from`, so that repeating it does not go back again."""
    changes: list[Change] = []
    changed_source: list[str] = []
    """The source files that changed between attempts."""
    attempts: list[Attempt] = []
    location: str | None = None
    """Where the folder was when it was last queued, by which a copy is recognised."""
    error: str | None = None
    job: str | None = None
    """The id of the SLURM job that has the run."""
    sweep: str | None = None
    settings: dict[str, Any] = {}
    """The training settings that differ from their defaults, by dotted key."""
    request: Request = Request()

    @property
    def active(self) -> bool:
        """Whether the run is queued or running, as far as it knows. A killed one cannot know."""
        return self.status in ("queued", "running")
