"""Finds run folders, and reads what each says of itself."""

import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from twinstep import terminal
from twinstep.config.serialization import flatten
from twinstep.errors import UsageError
from twinstep.results.liveness import Watch
from twinstep.results.main_metrics import headline
from twinstep.results.recorded import Recorded, newest_records
from twinstep.runs import provenance
from twinstep.runs.folder import SWEEP_FILE, RunFolder, runs_of_sweep
from twinstep.runs.state import DIVERGENCE, RunState

DEAD, DAMAGED = "dead", "damaged"
BEST = "best/"
"""Goes before a metric's name to ask for its best value, where the name alone gives its last."""
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SIGNS_OF_A_RUN = {"summary.json", "metrics.jsonl"}


@dataclass(frozen=True)
class Best:
    """Holds the best evaluation of a run that keeps its best checkpoint."""

    metric: str
    """Names the metric that decides."""
    step: int
    """Holds the step of that evaluation."""
    value: float
    """Holds the metric's value at that step."""


@dataclass(frozen=True)
class Record:
    run: RunFolder
    status: str
    """Holds the run's status, `damaged`, or `dead` if an active run's process or job is gone."""
    problem: str | None = None
    experiment: str = ""
    step: int | None = None
    steps: int | None = None
    started: str | None = None
    code_changed: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """Holds the config, by dotted key."""
    training_keys: tuple[str, ...] = ()
    """Names the training settings that differ from their defaults."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    phases: dict[str, tuple[int, int]] = field(default_factory=dict)
    restarts: tuple[int, ...] = ()
    stopped_early: str | None = None
    """Says why a finished run ended before its last step."""
    best: Best | None = None
    job: str | None = None
    recorded: tuple[Recorded, ...] = ()
    """Holds the newest of what `eval --split` has recorded for each split."""
    recorded_problem: str | None = None

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    def declaring(self, main_metrics: Sequence[str]) -> "Record":
        """Takes a command's main metrics, since a finished run keeps its stored config."""
        return replace(self, settings=self.settings | {"main_metrics": list(main_metrics)})

    @property
    def declared_metrics(self) -> list[str]:
        return list(self.settings.get("main_metrics") or ())

    @property
    def main_metrics(self) -> list[str]:
        """Returns the declared metrics that were logged, or else a few that `headline` chooses."""
        logged = [name for name in self.declared_metrics if name in self.metrics]
        return logged or headline(list(self.metrics), self.best.metric if self.best else None)

    @functools.cached_property
    def results(self) -> dict[str, float | None]:
        """Returns each metric's last value, then `best/METRIC`, then each `recorded/METRIC`."""
        best = {BEST + self.best.metric: self.best.value} if self.best else {}
        recorded = {name: value for each in self.recorded for name, value in each.metrics.items()}
        return self.metrics | best | recorded

    @functools.cached_property
    def result_steps(self) -> dict[str, int]:
        """Returns the step of each result that is no last value."""
        best = {BEST + self.best.metric: self.best.step} if self.best else {}
        return best | {name: each.step for each in self.recorded for name in each.metrics}

    @property
    def diverged(self) -> bool:
        """Says whether the loss or a main metric ended not finite, or the run failed of that."""
        if self.status == "failed" and DIVERGENCE in (self.problem or ""):
            return True
        watched = ("train/loss", "eval/loss", *self.main_metrics)
        return any(self.metrics.get(name, 0) is None for name in watched)


def survey(roots: Iterable[Path]) -> list[Record]:
    """Reads every run in or below the folders, oldest first. A sweep stands for its runs."""
    found = dict.fromkeys(run for root in roots for run in _named_by(root))
    records = read_records(found)
    return sorted(records, key=lambda each: (not each.started, each.started or ""))


def _named_by(root: Path) -> Iterator[RunFolder]:
    if not root.is_dir():
        raise UsageError(f"{terminal.pasteable(root)} is not a folder.")
    if (root / SWEEP_FILE).is_file():
        return iter(runs_of_sweep(root))
    return _below(Path(os.path.normpath(root.absolute())), set())


def _below(folder: Path, seen: set[tuple[int, int]]) -> Iterator[RunFolder]:
    try:
        place = folder.stat()
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan if not entry.name.startswith(".")}
    except OSError as error:
        terminal.warn(f"{terminal.pasteable(folder)} cannot be read: {error.strerror}.")
        return
    if (identity := (place.st_dev, place.st_ino)) in seen:  # links can form a circle
        return
    seen.add(identity)
    if _SIGNS_OF_A_RUN & entries.keys():
        yield RunFolder(folder)
    elif SWEEP_FILE not in entries:
        for name in sorted(entries):
            if os.path.isdir(entries[name]):  # noqa: PTH112  (false where Path's would raise)
                yield from _below(folder / name, seen)


def read_records(runs: Iterable[RunFolder]) -> list[Record]:
    reader = _Reader()
    return [reader.record(run) for run in runs]


def own_records(runs: Iterable[RunFolder]) -> list[Record]:
    """Reads runs for the command that trains them, which need not ask whether they are alive."""
    reader = _Reader()
    return [reader.as_recorded(run, run.state(), reader.settings(run)) for run in runs]


class _Reader:
    """Reads records, and caches what is slow to find out, since runs have most of it in common."""

    def __init__(self) -> None:
        self._watch = Watch()
        self._section = functools.cache(_flat_yaml)
        self._changed: dict[str, bool] = {}

    def record(self, run: RunFolder) -> Record:
        try:
            return self._read(run)
        except UsageError as error:
            problem = str(error)
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            problem = f"{run} has a summary or a config that makes no sense: {error!r}"
        return Record(run, DAMAGED, " ".join(problem.split()))

    def _read(self, run: RunFolder) -> Record:
        state, settings = run.state(), self.settings(run)
        status: str = state.status
        problem = state.error
        if state.active and not self._watch.alive(run, state, settings):
            # It may have ended normally since its state was read.
            if (now := run.state()) != state:
                state, status, problem = now, now.status, now.error
            else:
                status, problem = DEAD, f"It was {status}, and its process or job is gone."
        return replace(self.as_recorded(run, state, settings), status=status, problem=problem)

    def as_recorded(self, run: RunFolder, state: RunState, settings: dict[str, Any]) -> Record:
        best = state.best
        try:
            recorded, recorded_problem = newest_records(run, best["step"] if best else None), None
        except UsageError as error:
            recorded, recorded_problem = (), str(error)
        return Record(
            run,
            state.status,
            state.error,
            experiment=_experiment(settings),
            step=state.step,
            steps=state.steps,
            started=state.attempts[0].time if state.attempts else None,
            code_changed=self._code_changed(run, state),
            settings=settings,
            training_keys=tuple(state.settings),
            metrics={name: _finite(value) for name, value in state.metrics.items()},
            phases=state.phases,
            restarts=tuple(attempt.first_step for attempt in state.attempts[1:]),
            stopped_early=state.stopped_early if state.status == "finished" else None,
            best=Best(best["metric"], best["step"], best["value"]) if best else None,
            job=state.job,
            recorded=recorded,
            recorded_problem=recorded_problem,
        )

    def settings(self, run: RunFolder) -> dict[str, Any]:
        """Parses a config by cached sections, since a thousand whole configs would take seconds."""
        try:
            sections = re.split(r"\n(?=\w)", run.config_file.read_text("utf-8-sig"))
            return {key: value for text in sections for key, value in self._section(text).items()}
        except (OSError, ValueError, AttributeError, yaml.YAMLError):
            return flatten(run.stored_config())  # which reads any YAML, or says what is wrong

    def _code_changed(self, run: RunFolder, state: RunState) -> bool:
        if state.changed_source or not state.attempts or not (source := state.attempts[-1].source):
            return bool(state.changed_source)
        if source not in self._changed:
            self._changed[source] = bool(provenance.changed_source(run, state))
        return self._changed[source]


def _experiment(settings: dict[str, Any]) -> str:
    """Names a run's experiment. A debug run has another name, and so a table of its own."""
    name, debug = str(settings.get("run.experiment", "")), settings.get("debug")
    return f"{name} (debug={debug})" if debug else name


def _flat_yaml(text: str) -> dict[str, Any]:
    return flatten(yaml.load(text, _LOADER))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
