"""Makes a trial of every combination of the swept values."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.override_parser.types import Override

from twinstep.config.composer import Composer
from twinstep.config.hydra_internals import combinations
from twinstep.config.overrides import parse
from twinstep.errors import UsageError
from twinstep.jobs.trials import Trial, label, make_trial
from twinstep.runs import identity

MOST_TRIALS = 1000


@dataclass(frozen=True, kw_only=True)
class GridSettings:
    params: dict[str, str] = field(default_factory=dict)
    """Adds values to sweep to those on the command line, as in `seed: 0,1,2`."""


def all_overrides(arguments: Sequence[str], params: Mapping[str, str]) -> list[Override]:
    """Merges `params` with the command line, which wins where both have a key."""
    overrides = [parse(line) for line in (*map("=".join, params.items()), *arguments)]
    return list({each.key_or_group: each for each in overrides}.values())


def expand(arguments: Sequence[str], settings: GridSettings) -> list[list[str]]:
    overrides = all_overrides(arguments, settings.params)
    swept = [each for each in overrides if each.is_sweep_override()]
    for override in swept:
        if not override.is_discrete_sweep():
            raise UsageError(
                f"{override.input_line} is not a list of values. Add hydra/sweeper=optuna."
            )
    size = math.prod(sum(1 for _ in each.sweep_string_iterator()) for each in swept)
    if not 0 < size <= MOST_TRIALS:
        raise UsageError(f"The grid has {size} trials, and must have 1 to {MOST_TRIALS}.")
    fixed = [each.input_line or "" for each in overrides if not each.is_sweep_override()]
    return [[*fixed, *lines] for lines in combinations(swept)]


def make_trials(
    composer: Composer, grid: Sequence[Sequence[str]], inputs_here: bool = True
) -> list[Trial]:
    grid = list(dict.fromkeys(map(tuple, grid)))
    common = set.intersection(*map(set, grid))
    trials = []
    for overrides in grid:
        varied = dict(line.partition("=")[::2] for line in overrides if line not in common)
        try:
            trial = make_trial(composer, overrides, inputs_here=inputs_here)
            trials.append(replace(trial, varied=varied))
        except UsageError as error:
            where = f"In the trial {label(varied)}: " if varied else ""
            raise UsageError(f"{where}{error}") from None
    uses: Counter[Path] = Counter(identity.base_folder(trial.config) for trial in trials)
    return [_apart(t) if uses[identity.base_folder(t.config)] > 1 else t for t in trials]


def _apart(trial: Trial) -> Trial:
    suffix = f"_{identity.short_hash(trial.varied)}"
    return replace(trial, run=identity.choose_folder(trial.config, suffix))
