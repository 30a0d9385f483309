"""Makes a trial of every combination of the swept values."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from twinstep.config.composer import Composer
from twinstep.config.hydra_internals import combinations
from twinstep.config.overrides import as_written, normalised, parse
from twinstep.errors import UsageError
from twinstep.jobs.trials import Trial, make_trial
from twinstep.runs import identity

MOST_TRIALS = 1000


@dataclass(frozen=True, kw_only=True)
class GridSettings:
    params: dict[str, str] = field(default_factory=dict)
    """Adds values to sweep to those on the command line, as in `seed: 0,1,2`."""


def all_overrides(arguments: Sequence[str], params: Mapping[str, str]) -> list[Override]:
    """Merges `params` with the command line, which wins where both have a key."""
    lines = *(_param(key, value) for key, value in params.items()), *arguments
    overrides = [parse(line) for line in lines]
    return list({each.key_or_group: each for each in overrides}.values())


def _param(key: str, value: str) -> str:
    try:
        return parse(f"{key}={value}").input_line or ""
    except HydraException:
        return normalised(f"{key}={value}")


def size_of(sweep: Override) -> int:
    """Counts the values of a list or a range. A range is never stepped through."""
    if isinstance(span := sweep.value(), RangeSweep):
        try:
            start, stop, step = map(Fraction, (span.start or 0, span.stop or 0, span.step))
            return max(0, math.ceil((stop - start) / step))
        except (ArithmeticError, ValueError):
            raise UsageError(f"{sweep.input_line} needs finite ends, and a step.") from None
    if isinstance(span, Glob):
        raise UsageError(f"{sweep.input_line} cannot be swept. List the values, as in key=a,b.")
    if not sweep.is_discrete_sweep():
        raise UsageError(f"{sweep.input_line} is not a list of values. Add hydra/sweeper=optuna.")
    return sum(1 for _ in sweep.sweep_string_iterator())


def expand(arguments: Sequence[str], settings: GridSettings) -> list[list[str]]:
    overrides = all_overrides(arguments, settings.params)
    swept = [each for each in overrides if each.is_sweep_override()]
    # A range of fractions can have one value fewer than counted, by rounding.
    counted = math.prod(map(size_of, swept))
    written = [as_written(each.input_line or "") for each in swept]
    grid = combinations(written) if 0 < counted <= 2 * MOST_TRIALS else []
    if not 0 < len(grid) <= MOST_TRIALS:
        size = len(grid) or (counted if counted < 10**18 else "over 1e18")
        raise UsageError(f"The grid has {size} trials, and must have 1 to {MOST_TRIALS}.")
    fixed = [each.input_line or "" for each in overrides if not each.is_sweep_override()]
    return [[*fixed, *lines] for lines in grid]


def make_trials(
    composer: Composer, grid: Sequence[Sequence[str]], inputs_here: bool = True
) -> list[Trial]:
    common = set.intersection(*map(set, grid))
    distinct: dict[tuple[tuple[str, str], ...], Trial] = {}
    for overrides in grid:
        lines = {line.partition("=")[0]: line for line in overrides if line not in common}
        try:
            trial = make_trial(composer, overrides, inputs_here=inputs_here)
        except UsageError as error:
            where = f"In the trial {' '.join(lines.values())}: " if lines else ""
            raise UsageError(f"{where}{error}") from None
        distinct.setdefault(tuple((k, trial.value_in(line)) for k, line in lines.items()), trial)
    same = set.intersection(*map(set, distinct))
    trials = [
        replace(trial, varied=dict(pair for pair in pairs if pair not in same))
        for pairs, trial in distinct.items()
    ]
    folders = [identity.base_folder(trial.config) for trial in trials]
    uses: Counter[Path] = Counter(folders)
    return [_apart(t) if uses[folder] > 1 else t for t, folder in zip(trials, folders, strict=True)]


def _apart(trial: Trial) -> Trial:
    """Gives a suffix to the folder of a trial that would share it with another."""
    as_numbers = {k: parse(f"{k}={v}").get_value_element_as_str() for k, v in trial.varied.items()}
    earlier, run = (
        identity.choose_folder(trial.config, f"_{identity.short_hash(varied)}")
        for varied in (as_numbers, trial.varied)
    )
    begun = earlier != run and earlier.exists() and not earlier.state().keeps_spelling
    return replace(trial, run=earlier if begun else run)
