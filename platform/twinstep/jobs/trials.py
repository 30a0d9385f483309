"""Turns lists of overrides into checked trials, each with its folder."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from twinstep import terminal
from twinstep.config.composer import Composer
from twinstep.config.overrides import literal, normalised, parse
from twinstep.config.schema import Config, NeedConfig
from twinstep.config.serialization import flatten, to_dict, training_settings
from twinstep.config.validation import absolute_path
from twinstep.errors import UsageError, listing, suggest
from twinstep.experiment.needs import NEEDS
from twinstep.experiment.stages import Experiment
from twinstep.host.formats import FORMAT_VERSION
from twinstep.runs import continuation, debug_runs, identity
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
    respelled: tuple[str, ...] = ()
    """Names the text settings whose values look like numbers."""
    branch: debug_runs.Branch | None = None

    def value_in(self, line: str) -> str:
        """Returns an override's value for tables: text as written, and numbers in one form."""
        override = parse(line)
        is_text = any(f"{key}.".startswith(f"{override.key_or_group}.") for key in self.respelled)
        return line.partition("=")[2] if is_text else override.get_value_element_as_str()

    def unmet_needs(self) -> list["Trial"]:
        return [need for need in self.needs if continuation.has_work_left(need.config, need.run)]


def make_trial(
    composer: Composer, overrides: Sequence[str], depth: int = 0, inputs_here: bool = True
) -> Trial:
    """Composes and checks a trial, along with the trials that it needs.

    Without `inputs_here`, the data and the weights of `init_from` may be absent.
    """
    config, respelled = composer.config(overrides), composer.respelled
    if respelled and (earlier := _begun_without_spelling(composer, overrides, config)):
        terminal.warn(
            f"This command began a run when {listing(f'{k}={v}' for k, v in respelled.items())} "
            "was read as a number, and that run is used. To train with the text as it is written, "
            "add run.fresh=true."
        )
        config, respelled = earlier, {}
    absolute_path(f"./{config.run.experiment}", "run.experiment")
    Experiment(config, format_version=_format_of(config)).check(inputs_here)
    needed, needs = [], _referenced_needs(config)
    for name, need in needs.items():
        if need.run:
            continue
        if depth == _DEEPEST_NEED:
            raise UsageError(f"needs.{name}: experiments need each other in a circle.")
        inherited = [f"backend={config.backend.name}", literal("run.root", config.run.root)]
        inherited += ["debug=fast"] * (config.debug == "fast")
        lines = [f"+experiment={need.experiment}", *inherited, *map(normalised, need.overrides)]
        needed.append(make_trial(composer, lines, depth + 1, inputs_here))
        needs[name] = replace(need, run=str(needed[-1].run.path))
    config = replace(config, needs=needs)
    config, branch = debug_runs.placed(config) if config.debug and not depth else (config, None)
    command = shlex.join(["twinstep", *composer.flags, *overrides])
    run = identity.choose_folder(config)
    begun = branch or (run.exists() and run.state().checkpoint)
    if inputs_here and config.init_from and not begun and not config.init_from.startswith(NEEDS):
        check_location(config.init_from, "init_from")
    return Trial(
        config, run, command, needs=tuple(needed), respelled=tuple(respelled), branch=branch
    )


def _format_of(config: Config) -> int:
    """Returns the format of the run that a command continues, by whose rules its data opens."""
    with contextlib.suppress(UsageError, OSError):
        if (run := identity.choose_folder(config)).exists():
            return run.state().format_version
    return FORMAT_VERSION


def _begun_without_spelling(
    composer: Composer, overrides: Sequence[str], config: Config
) -> Config | None:
    """Returns the config of a run that the same command began when `1.10` was read as `1.1`."""
    if config.run.fresh:
        return None
    try:
        earlier = composer.without_spelling().config(overrides)
        run, now = identity.choose_folder(earlier), identity.choose_folder(config)
        if not run.exists() or run.state().keeps_spelling or identity.differences(earlier, run):
            return None
    except UsageError:
        return None
    if run == now:
        return None if training_settings(earlier) == training_settings(config) else earlier
    return None if now.exists() else earlier


def _referenced_needs(config: Config) -> dict[str, NeedConfig]:
    """Returns the needs that a setting still refers to, since an override may have replaced it."""
    names = set()
    for key, value in flatten(to_dict(config)).items():
        if isinstance(value, str) and value.startswith(NEEDS):
            names.add(name := value.removeprefix(NEEDS))
            if name not in config.needs:
                raise UsageError(
                    f"{key}={value} is not among `needs`. {suggest(name, config.needs)}"
                )
    return {name: need for name, need in config.needs.items() if name in names}


def label(varied: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in varied.items())


def with_needs(trials: Sequence[Trial]) -> list[Trial]:
    """Returns the trials and their needs, with each folder once and after all that it needs."""
    ordered: dict[RunFolder, Trial] = {}
    for trial in trials:
        for each in (*with_needs(trial.needs), trial):
            ordered.setdefault(each.run, each)
    return list(ordered.values())
