"""From lists of overrides to checked trials, each with its folder."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from twinstep.config.checks import NEEDS, check, check_settings
from twinstep.config.composer import Composer
from twinstep.config.overrides import literal, normalised
from twinstep.config.schema import Config, NeedConfig
from twinstep.config.writing import flatten, plain
from twinstep.errors import UsageError, suggest
from twinstep.runs import admission, identity
from twinstep.runs.folder import RunFolder
from twinstep.runs.weights import check_location

_DEEPEST_NEED = 8


@dataclass(frozen=True, eq=False)
class Trial:
    config: Config
    run: RunFolder
    command: str
    varied: dict[str, str] = field(default_factory=dict)
    needs: tuple["Trial", ...] = ()

    def unmet_needs(self) -> list["Trial"]:
        return [need for need in self.needs if admission.review(need.config, need.run)]


def plan_trial(
    composer: Composer, overrides: Sequence[str], depth: int = 0, inputs_here: bool = True
) -> Trial:
    """Without `inputs_here`, the data and the first weights may be absent."""
    config = composer.config(overrides)
    (check if inputs_here else check_settings)(config)
    needed, needs = [], _referenced_needs(config)
    for name, need in needs.items():
        if need.run:
            continue
        if depth == _DEEPEST_NEED:
            raise UsageError(f"needs.{name}: experiments need each other in a circle.")
        inherited = [f"backend={config.backend.name}", literal("run.root", config.run.root)]
        lines = [f"+experiment={need.experiment}", *inherited, *map(normalised, need.overrides)]
        needed.append(plan_trial(composer, lines, depth + 1, inputs_here))
        needs[name] = replace(need, run=str(needed[-1].run.path))
    config = replace(config, needs=needs)
    command = shlex.join(["twinstep", *composer.flags, *overrides])
    run = identity.choose_folder(config)
    begun = run.exists() and run.summary()["checkpoint"]
    if inputs_here and config.init_from and not begun and not config.init_from.startswith(NEEDS):
        check_location(config.init_from, "init_from")
    return Trial(config, run, command, needs=tuple(needed))


def _referenced_needs(config: Config) -> dict[str, NeedConfig]:
    """A need lapses when an override replaces the setting that referred to it."""
    names = set()
    for key, value in flatten(plain(config)).items():
        if isinstance(value, str) and value.startswith(NEEDS):
            names.add(name := value.removeprefix(NEEDS))
            if name not in config.needs:
                raise UsageError(
                    f"{key}={value} is not among `needs`. {suggest(name, config.needs)}"
                )
    return {name: need for name, need in config.needs.items() if name in names}


def plan_grid(
    composer: Composer, grid: Sequence[Sequence[str]], inputs_here: bool = True
) -> list[Trial]:
    grid = list(dict.fromkeys(map(tuple, grid)))
    common = set.intersection(*map(set, grid))
    trials = []
    for overrides in grid:
        varied = dict(line.partition("=")[::2] for line in overrides if line not in common)
        try:
            trial = plan_trial(composer, overrides, inputs_here=inputs_here)
            trials.append(replace(trial, varied=varied))
        except UsageError as error:
            where = f"In the trial {label(varied)}: " if varied else ""
            raise UsageError(f"{where}{error}") from None
    uses: Counter[Path] = Counter(identity.base_folder(trial.config) for trial in trials)
    return [_apart(t) if uses[identity.base_folder(t.config)] > 1 else t for t in trials]


def _apart(trial: Trial) -> Trial:
    suffix = f"_{identity.short_hash(trial.varied)}"
    return replace(trial, run=identity.choose_folder(trial.config, suffix))


def label(varied: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in varied.items())


def with_needs(trials: Sequence[Trial]) -> list[Trial]:
    """Each folder once, after all that it needs."""
    ordered: dict[RunFolder, Trial] = {}
    for trial in trials:
        for each in (*with_needs(trial.needs), trial):
            ordered.setdefault(each.run, each)
    return list(ordered.values())
