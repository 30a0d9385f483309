"""Searches with Optuna, which proposes and prunes trials.

The study is a file in the sweep's folder.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from twinstep import terminal
from twinstep.config.composer import Composer
from twinstep.config.goals import direction_of
from twinstep.config.overrides import as_written, parse
from twinstep.contracts.settings import Count, Positive, SettingError
from twinstep.errors import RunError, UsageError, import_extra, suggest
from twinstep.jobs.trials import Trial, label, make_trial
from twinstep.report.page import write_own_report
from twinstep.results.records import BEST
from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import read_rows
from twinstep.sweeps.driver import Sweep, show_table, sweep_folder
from twinstep.sweeps.executor import Executor
from twinstep.sweeps.grid import GridSettings, all_overrides, size_of
from twinstep.sweeps.internals import running_trial

MOST_CHOICES = 10_000
_ON_TEST = "is measured on the test split, which must not choose settings. Use validation data."


@dataclass(frozen=True, kw_only=True)
class SearchSettings(GridSettings):
    metric: str = "eval/loss"
    """Names the metric to optimise, or `best/METRIC`. It cannot be one of the test split."""
    direction: Literal["minimize", "maximize"] | None = None
    """Says whether a lower or a higher value is better. By default the metric's name decides."""
    n_trials: Positive = 20
    """Sets the number of trials in the study, counting those of earlier commands."""
    n_jobs: Positive | None = None
    """Sets how many trials run at once. By default it is `hydra.launcher.jobs`, or 1 on SLURM."""
    seed: Count = 0
    """Seeds the sampler."""
    prune: bool = True
    """Stops a trial whose best value so far is worse than the median at its step."""
    startup_trials: Count = 5
    """Sets how many trials finish before the sampler learns from them and before any is pruned."""

    def __post_init__(self) -> None:
        if self.metric.removeprefix(BEST).startswith("test"):
            raise SettingError(f"metric={self.metric} {_ON_TEST}")


def _direction(settings: SearchSettings) -> Literal["minimize", "maximize"]:
    """Returns the search's direction, and warns if the metric's name does not bear it out."""
    metric, given = settings.metric, settings.direction
    best_is = direction_of(metric)
    usual: Literal["minimize", "maximize"] = "maximize" if best_is == "max" else "minimize"
    if not given and not best_is:
        terminal.warn(
            f"The search takes the lowest {metric} for the best. If the highest is, add "
            "hydra.sweeper.direction=maximize."
        )
    elif given and best_is and given != usual:
        terminal.warn(
            f"hydra.sweeper.direction={given}, although one would usually {usual} {metric}."
        )
    return given or usual


class Search:
    def __init__(
        self, settings: SearchSettings, composer: Composer, executor: Executor, lines: Sequence[str]
    ) -> None:
        self._optuna = import_extra("optuna", "optuna")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._settings = replace(settings, direction=_direction(settings))
        self._composer, self._executor = composer, executor
        overrides = all_overrides(lines, settings.params)
        self._fixed = [each.input_line or "" for each in overrides if not each.is_sweep_override()]
        self._written: dict[tuple[str, str], str] = {}
        self._space = {
            each.get_key_element(): self._distribution(each)
            for each in overrides
            if each.is_sweep_override()
        }
        self._going: dict[int, Trial] = {}
        self._pruned: set[int] = set()
        if not self._space:
            raise UsageError(
                "There is nothing to search. Give a range: 'optimizer.lr=interval(0,1)'"
            )
        if executor.detached:
            raise UsageError("A search decides as it goes, so hydra.launcher.detach must be false.")

    def run(self) -> None:
        # Every choice and both ends of every range are checked before anything is queued.
        lowest = {key: _extremes(each)[0] for key, each in self._space.items()}
        probes = [lowest | {k: v} for k, each in self._space.items() for v in _extremes(each)]
        first, *_ = [self._trial(params) for params in probes]
        goal = self._settings.metric, self._settings.direction
        folder = sweep_folder(first, first.run.path.name, repr(self._space), goal)
        self._sweep = Sweep(folder, self._executor, self._composer.folders)
        self._executor.check([first], folder)
        with self._sweep.opened():
            self._open_study()
            self._sweep.wait(until=self._advance)
        self._report()

    def _distribution(self, override: Override) -> Any:
        kinds, sweep = self._optuna.distributions, override.value()
        try:
            if isinstance(sweep, IntervalSweep):
                whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
                kind = kinds.IntDistribution if whole else kinds.FloatDistribution
                return kind(sweep.start, sweep.end, log="log" in sweep.tags)
            size = size_of(override)
            if size and isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range):
                low, high = sorted((steps[0], steps[-1]))
                return kinds.IntDistribution(low, high, step=abs(steps.step))
            if not 0 < size <= MOST_CHOICES:
                raise ValueError(f"it must list 1 to {MOST_CHOICES} values. Use interval(a,b).")
            return kinds.CategoricalDistribution(self._choices(override))
        except ValueError as error:
            raise UsageError(f"{override.input_line} cannot be searched: {error}") from None

    def _choices(self, override: Override) -> list[str]:
        """Lists a sweep's values as the study names them, and notes how each was written."""
        key, choices = override.get_key_element(), list(override.sweep_string_iterator())
        written = list(as_written(override.input_line or "").sweep_string_iterator())
        if len(set(choices)) < len(set(written)):
            return written
        for text in written:
            self._written[key, parse(f"{key}={text}").get_value_element_as_str()] = text
        return choices

    def _trial(self, params: dict[str, Any]) -> Trial:
        varied = {key: str(params[key]) for key in self._space}
        lines = {key: f"{key}={self._written.get((key, v), v)}" for key, v in varied.items()}
        overrides = [*self._fixed, *lines.values()]
        trial = make_trial(self._composer, overrides)
        if trial.config.run.dir or trial.config.run.fresh:
            raise UsageError(
                "A search names its own folders. Use run.root, not run.dir or run.fresh."
            )
        return replace(trial, varied={key: trial.value_in(line) for key, line in lines.items()})

    def _open_study(self) -> None:
        optuna, settings = self._optuna, self._settings
        path = self._sweep.folder / "study.log"
        # This command holds the sweep, so a lock can only be that of a killed one.
        path.with_suffix(".log.lock").unlink(missing_ok=True)
        storage = optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(path))
        )
        median = optuna.pruners.MedianPruner(n_startup_trials=settings.startup_trials)
        self._study = optuna.create_study(
            study_name="twinstep",
            storage=storage,
            direction=settings.direction,
            pruner=median if settings.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        for record in self._study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
            if record.params.keys() == self._space.keys():
                self._start(record.number, record.params)
            else:
                self._study.tell(record.number, state=optuna.trial.TrialState.FAIL)

    def _advance(self, active: set[RunFolder]) -> bool:
        for number, trial in list(self._going.items()):
            if trial.run in active:
                self._consider_pruning(number, trial)
            else:
                self._conclude(number, self._going.pop(number))
        room = self._settings.n_jobs or self._executor.at_once
        while len(self._going) < room and (asked := self._asked()) < self._settings.n_trials:
            # The seed follows the trial's number, so that a resumed study repeats no proposals.
            self._study.sampler = self._optuna.samplers.TPESampler(
                seed=(self._settings.seed * 100_003 + asked) % 2**32,
                n_startup_trials=self._settings.startup_trials,
                constant_liar=True,
            )
            proposal = self._study.ask(self._space)
            self._start(proposal.number, proposal.params)
        return not self._going

    def _asked(self) -> int:
        """Counts the trials begun so far, leaving out those that a user has only enqueued."""
        waiting = self._optuna.trial.TrialState.WAITING
        return sum(each.state != waiting for each in self._study.get_trials(deepcopy=False))

    def _start(self, number: int, params: dict[str, Any]) -> None:
        self._going[number] = self._trial(params)
        self._sweep.submit([self._going[number]])

    def _relay(self, number: int, trial: Trial) -> Any:
        """Gives Optuna the values that the trial has logged since the last look."""
        metric = self._settings.metric.removeprefix(BEST)
        # Only a trial opens the data, and so finds out that it has no split but the test split.
        if trial.run.state().is_on_test(metric):
            is_optional = trial.config.dataset.settings.get("test_as_val")
            way_out = " For that, add dataset.test_as_val=false." if is_optional else ""
            # It is no error, since searches on such data have always run.
            warnings.warn(f"hydra.sweeper.metric={metric} {_ON_TEST}{way_out}", stacklevel=1)
        record = self._study.get_trials(deepcopy=False)[number]
        handle = running_trial(self._study, record)
        for row in read_rows(trial.run.metrics_file):
            if metric in row and row["step"] not in record.intermediate_values:
                handle.report(math.nan if row[metric] is None else row[metric], row["step"])
        return handle

    def _consider_pruning(self, number: int, trial: Trial) -> None:
        if number not in self._pruned and self._relay(number, trial).should_prune():
            self._pruned.add(number)
            self._executor.stop(trial.run)

    def _conclude(self, number: int, trial: Trial) -> None:
        states, metric = self._optuna.trial.TrialState, self._settings.metric
        state = trial.run.state()
        values = dict(state.metrics)
        if goal := trial.config.best:
            values[BEST + goal.metric] = state.best["value"] if state.best else None
        self._relay(number, trial)
        complete = state.status == "finished" or state.step == trial.config.run.stop_at
        if complete and metric not in values:
            hint = suggest(metric, values)
            raise UsageError(f"hydra.sweeper.metric={metric} is not logged. {hint}")
        if complete and (value := values[metric]) is not None:
            self._study.tell(number, value)
        else:
            pruned = number in self._pruned and state.status != "failed"
            self._study.tell(number, state=states.PRUNED if pruned else states.FAIL)

    def _report(self) -> None:
        states = self._optuna.trial.TrialState
        records = [each for each in self._study.trials if each.params.keys() == self._space.keys()]
        trials = [self._trial(record.params) for record in records]
        shown = [(t, r) for t, r in zip(trials, records, strict=True) if t.run.exists()]
        notes = ["pruned" if record.state == states.PRUNED else "" for _, record in shown]
        show_table([trial for trial, _ in shown], self._settings.metric, notes)
        write_own_report(list(dict.fromkeys(trial.run for trial, _ in shown)), self._sweep.folder)
        if not any(record.state == states.COMPLETE for record in records):
            raise RunError(
                f"None of the {len(records)} trials gave a value of {self._settings.metric}."
            )
        best = self._trial(self._study.best_params)
        if (goal := best.config.best) and goal.metric == self._settings.metric:
            terminal.warn(
                f"The trials are ranked by their last {goal.metric}. To rank them by that of "
                f"their best checkpoints, use hydra.sweeper.metric={BEST}{goal.metric}."
            )
        terminal.say(
            f"Best {self._settings.metric}: {self._study.best_value:.5g}, with "
            f"{label(best.varied)}, in {best.run}\n"
            f"The study is in {terminal.pasteable(self._sweep.folder)}"
        )


def _extremes(distribution: Any) -> list[Any]:
    return list(getattr(distribution, "choices", None) or (distribution.low, distribution.high))
