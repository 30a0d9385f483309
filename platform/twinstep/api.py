"""Trains, finds and loads runs from Python. A framework is imported only to build its module."""

import contextlib
import inspect
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from twinstep.config.components import locate
from twinstep.config.composer import Composer
from twinstep.config.overrides import literal, normalised, parse
from twinstep.config.serialization import to_dict
from twinstep.errors import RunError, UsageError
from twinstep.host import notebook
from twinstep.inference.request import member
from twinstep.inference.trained import Trained
from twinstep.jobs.trials import make_trial
from twinstep.report.page import write_report
from twinstep.results.comparison import Spread, group_settings, grouped, result_names
from twinstep.results.curves import Series, read_curves
from twinstep.results.query import over_keys
from twinstep.results.query import where as matching
from twinstep.results.records import DAMAGED, Best, Record, read_records, survey
from twinstep.runs.best import Step
from twinstep.runs.evaluated import read_evaluations
from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import read_rows

Location = str | os.PathLike[str]
"""Holds a path, as text or as a path-like object such as a `Run`."""
Folders = Location | Sequence[Location] | None
"""Holds one folder or several, of which the last is searched first."""
Target = Callable[..., Any]
"""Holds a class or a function that builds a model or a dataset."""
Kind = Literal["auto", "raw", "ema"]
"""Chooses the `raw` or the `ema` weights. `auto` prefers the EMA."""


@dataclass(frozen=True)
class Run:
    """Reads a run folder. Get one from `train`, `open_run` or `find_runs`.

    The folder is read anew on each access, so a run can be followed while it trains. A `Run` can be
    passed wherever a path is expected.
    """

    path: Path
    """Holds the path of the run folder."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def status(self) -> str:
        """Returns `queued`, `running`, `stopped`, `finished`, `failed`, `dead` or `damaged`.

        A run is `dead` if it has not ended but its process or job is gone, and `damaged` if its
        summary or its config cannot be read.
        """
        return read_records([RunFolder(self.path)])[0].status

    @property
    def step(self) -> int:
        """Returns the number of completed steps, as the run last recorded it."""
        return _record(self.path).step or 0

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the run's config by dotted key, such as `optimizer.lr`."""
        return _record(self.path).settings

    @property
    def results(self) -> dict[str, float | None]:
        """Returns the latest value of each metric, with None for one that was not finite."""
        return _record(self.path).metrics

    @property
    def main_metrics(self) -> dict[str, float | None]:
        """Returns the latest values of the run's `main_metrics`, or of a few if it has none."""
        record = _record(self.path)
        return {name: record.metrics[name] for name in record.main_metrics}

    @property
    def best(self) -> Best | None:
        """Returns the best evaluation, if the run keeps its best checkpoint."""
        return _record(self.path).best

    @property
    def stopped_early(self) -> str | None:
        """Returns the reason why a finished run ended before its last step, if it did."""
        return _record(self.path).stopped_early

    def metrics(self) -> dict[str, Series]:
        """Returns the logged steps and values of each metric, by name."""
        return read_curves(RunFolder(self.path))

    def rows(self) -> list[dict[str, Any]]:
        """Returns one dictionary for each logged step, in a form that `pandas.DataFrame` takes."""
        merged: dict[int, dict[str, Any]] = {}
        for row in read_rows(RunFolder(self.path).metrics_file):
            merged.setdefault(row["step"], {}).update(row)
        return list(merged.values())

    def evaluations(self) -> list[dict[str, Any]]:
        """Returns what `twinstep eval --split` has recorded, oldest first.

        Each record has the `split`, the `step`, the `metrics` and the command's `overrides`.
        """
        return read_evaluations(RunFolder(self.path))


@dataclass(frozen=True)
class RunGroup:
    """Holds like runs, with the mean and spread of their results. Get them from `group_runs`."""

    experiment: str
    """Names the runs' experiment."""
    settings: dict[str, Any]
    """Holds the settings that tell this group from the others."""
    results: dict[str, Spread | None]
    """Summarises the finished runs' last values by metric, and their best as `best/METRIC`.

    What `eval --split` has recorded is `recorded/METRIC`.
    A metric has None if no finished run has it, if one's value is not finite, or if a run failed
    by diverging.
    """
    finished: list[Run]
    """Lists the runs whose values count."""
    diverged: list[Run]
    """Lists the finished and failed runs whose loss, or a main metric, is not finite."""
    failed: list[Run]
    """Lists the runs that failed."""
    unfinished: list[Run]
    """Lists the runs that are queued, running, stopped or dead."""
    repeats: list[Run]
    """Lists the runs that do not count because another of the same settings does."""


def _record(folder: Path) -> Record:
    return _records([folder])[0]


def _records(folders: Iterable[Path]) -> list[Record]:
    records = read_records(map(RunFolder, folders))
    if damaged := [record for record in records if record.status == DAMAGED]:
        raise UsageError(damaged[0].problem)
    return records


def open_run(path: Location) -> Run:
    """Returns the run in the folder `path`. Raises `UsageError` if it holds no readable run."""
    run = Run(Path(path).expanduser().absolute())
    _record(run.path)
    return run


def find_runs(root: Location = "runs", *where: str) -> list[Run]:
    """Returns the runs in or below `root`, oldest first, leaving out damaged ones.

    Each of `where` is a condition as for `twinstep runs --where`, such as `"seed=0"` or
    `"eval/loss<0.5"`. A run must meet them all. Debug runs are left out unless a condition asks
    for them, as `"debug=fast"` does.
    """
    records = survey([Path(root).expanduser()])
    if not any(re.match(r"\s*debug\b", each) for each in where):
        records = [each for each in records if not each.settings.get("debug")]
    records = matching(records, where) if records else []
    return [Run(record.run.path) for record in records if record.status != DAMAGED]


def group_runs(runs: Sequence[Location], over: str | Sequence[str] = "seed") -> list[RunGroup]:
    """Groups those of `runs` that differ only in the settings `over`, as `runs --over` does.

    Raises `UsageError` for a key that no run has, and for a debug run.
    """
    if isinstance(runs, str | os.PathLike):
        raise UsageError("group_runs takes a list of runs, such as find_runs(ROOT) returns.")
    records = _records(dict.fromkeys(Path(run).expanduser().absolute() for run in runs))
    if debug := [record.run for record in records if record.settings.get("debug")]:
        raise UsageError(f"{debug[0]} is a debug run, and those are not averaged.")
    keys = [over] if isinstance(over, str) else over
    groups = grouped(records, over_keys(keys, records, "over")) if records else []
    names = result_names(records)

    def opened(some: Sequence[Record]) -> list[Run]:
        return [Run(record.run.path) for record in some]

    return [
        RunGroup(
            group.experiment,
            settings,
            {name: group.spread(name) for name in names},
            finished=opened(group.finished),
            diverged=opened(group.diverged),
            failed=opened(group.failed),
            unfinished=opened(group.unfinished),
            repeats=opened(group.repeats),
        )
        for group, settings in zip(groups, group_settings(groups), strict=True)
    ]


def save_report(runs: Sequence[Location], path: Location) -> None:
    """Writes the curves, settings and pictures of `runs` to the HTML file `path`."""
    write_report([_record(open_run(run).path) for run in runs], Path(path).expanduser())


def train(
    *overrides: str,
    model: Target | None = None,
    dataset: Target | None = None,
    config_dir: Folders = None,
    config_name: str = "config",
    quiet: bool = False,
) -> Run:
    """Trains as the command does with these overrides, and returns the run once it has ended.

    `model` and `dataset` are classes or functions, and stand for `model._target_=…` and
    `dataset._target_=…`. Any target may be defined in the notebook or script itself, as
    `__main__.NAME`. If its code changes, or a global that it uses, there is a new run.

    `config_dir` is one folder or several with your own configs and modules, `config_name` names the
    primary config, and `quiet` hides the output. Training has a process of its own, since a
    framework chooses its devices only once. Raises `UsageError` for bad settings and `RunError` for
    a failure. An interrupt saves and stops.
    """
    composer, lines = _composer(config_dir, config_name), [normalised(line) for line in overrides]
    for line, override in zip(lines, map(parse, lines), strict=True):
        if override.is_sweep_override() or override.is_hydra_override():
            raise UsageError(f"{line} is for a sweep. train() makes one run: call it in a loop.")
    targets = {"model": model, "dataset": dataset}
    lines += [
        f"{k}._target_={_name_of(k, each)}" for k, each in targets.items() if each is not None
    ]
    with contextlib.ExitStack() as stack:
        env = {}
        if in_main := set(_targets_in_main(to_dict(composer.config(lines)))):
            env = stack.enter_context((parcel := notebook.Parcel(in_main)).sent())
            lines.append(literal("notebook_code", parcel.fingerprint))
        trial = make_trial(composer, lines)
        status, last_words = _follow([*composer.flags, *lines], env, quiet)
    if status:
        message = last_words.rpartition("Error: ")[2].strip() if status == 2 else last_words
        raise (UsageError if status == 2 else RunError)(message or f"Exit status {status}.")
    return Run(trial.run.path)


def _name_of(key: str, target: Target) -> str:
    if not inspect.isclass(target) and not inspect.isroutine(target):
        raise UsageError(
            f"{key}= takes a class or a function, not a {type(target).__name__}, since every rank "
            f"builds its own. Give its arguments as overrides, such as {key}.size=64."
        )
    name = f"{target.__module__}.{target.__qualname__}"
    if "<" in name or locate(name) != target:
        raise UsageError(
            f"{key}={name} cannot be found by its name. Define it at the top level of a notebook, "
            "a script or a module, and pass its latest definition."
        )
    return name


def _targets_in_main(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _targets_in_main(each)
    elif isinstance(value, str) and value.startswith(notebook.PREFIX):
        yield value


def _follow(arguments: Sequence[str], env: dict[str, str], quiet: bool) -> tuple[int, str]:
    """Runs the command, and returns its exit status and its last lines of output.

    The output is passed on through `print`, which is all that a notebook shows.
    """
    path = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
    env = env | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    recent: deque[str] = deque(maxlen=40)

    def relay() -> None:
        for line in process.stdout or ():
            recent.append(line)
            if not quiet:
                print(line, end="", flush=True)

    with subprocess.Popen(
        [sys.executable, "-P", "-m", "twinstep", *arguments],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # a second SIGINT would end it without saving
    ) as process:
        try:
            relay()
        except BaseException:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(KeyboardInterrupt):
                relay()
            process.send_signal(signal.SIGINT)
            raise
    return process.returncode, "".join(recent)


def load_flax(
    location: Location,
    weights: Kind = "auto",
    step: Step = None,
    config_dir: Folders = None,
    trust: Sequence[str] = (),
    overrides: Sequence[str] = (),
) -> Any:
    """Loads an export or a run as a `flax.nnx.Module` in evaluation mode.

    Either backend may have written it. `weights` is `raw`, `ema`, or `auto`, which prefers the EMA.
    `step` chooses one of a run's checkpoints, by default the newest. With `"best"`, `auto` takes
    the weights that the best score was measured on. A model of your own needs its folder as
    `config_dir`, or its module in `trust`: nothing else that the files name is imported.
    One that this notebook or script defines needs neither. `overrides` change the model's settings,
    as is needed for one that holds a secret.
    """
    return _load("jax", location, weights, step, _composer(config_dir), trust, overrides)


def load_torch(
    location: Location,
    weights: Kind = "auto",
    step: Step = None,
    config_dir: Folders = None,
    trust: Sequence[str] = (),
    overrides: Sequence[str] = (),
) -> Any:
    """Loads an export or a run as a `torch.nn.Module` on the CPU, in evaluation mode.

    The arguments are those of `load_flax`.
    """
    return _load("lightning", location, weights, step, _composer(config_dir), trust, overrides)


def _load(
    backend: str,
    location: Location,
    kind: str,
    step: Step,
    composer: Composer,
    trust: Sequence[str],
    overrides: Sequence[str],
) -> Any:
    if kind not in ("auto", "raw", "ema"):
        raise UsageError(f"weights={kind!r} should be 'auto', 'raw' or 'ema'.")
    trusted = [trust] if isinstance(trust, str) else trust
    overrides = [*overrides, f"backend={backend}", f"run.trust=[{','.join(trusted)}]"]
    where = os.path.expanduser(location)  # noqa: PTH111  (a Path would spoil hf://)
    _, chosen = member(composer, where, step, overrides, evaluating=False)
    return Trained(chosen).module(kind)


def _composer(config_dir: Folders, config_name: str = "config") -> Composer:
    folders = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir or []
    return Composer([os.fspath(each) for each in folders if each], config_name)
