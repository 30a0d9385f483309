"""Implements the default command, which trains, sweeps, or answers one of Hydra's own flags."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from twinstep import terminal
from twinstep.cli import options
from twinstep.config import hydra_internals
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised, parse
from twinstep.errors import UsageError
from twinstep.launch import world
from twinstep.runs import provenance

_PLUGINS = "hydra_plugins.twinstep_plugins."


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep",
        parents=[hydra_internals.argument_parser()],
        conflict_handler="resolve",
        add_help=False,
    )
    options.add_config_dir(parser)
    parser.add_argument("--version", action="store_true", help="show the installed versions")
    flags = parser.parse_intermixed_args(arguments)
    if flags.version:  # Hydra's own flag would give Hydra's version as if it were Twinstep's.
        _show_versions()
        return 0
    if flags.experimental_rerun:
        raise UsageError("--experimental-rerun would unpickle a file. Use run.dir=RUN instead.")
    composer = Composer([each for each in flags.config_dir if each], flags.config_name or "config")
    if not flags.shell_completion:
        flags.overrides = [normalised(line) for line in flags.overrides]
    if _inform(composer, parser, flags):
        return 0

    composed = composer.load_configuration(composer.config_name, flags.overrides, RunMode.MULTIRUN)
    overrides = [line for line in flags.overrides if not parse(line).is_hydra_override()]
    many = flags.multirun or composed.hydra.mode == RunMode.MULTIRUN
    if not many:
        for line in overrides:
            if parse(line).is_sweep_override():
                raise UsageError(
                    f"{line} has several values. Add -m to sweep them, write a list as [a,b], "
                    """or quote text, as in 'key="a,b"'."""
                )
    if many or _asks_for_launcher(composed):
        _sweep(composer, composed, overrides)
        return 0
    return _train_one(composer, overrides)


def _show_versions() -> None:
    found = provenance.versions()
    terminal.say(f"twinstep {found.pop('twinstep', '(not installed)')}")
    terminal.say(f"Hydra {metadata.version('hydra-core')}")
    terminal.say(", ".join(" ".join(pair) for pair in found.items()))


def _inform(composer: Composer, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> bool:
    """Handles a flag that only prints something, and returns whether there was one."""
    hydra, name = hydra_internals.application(composer), composer.config_name
    try:
        if flags.help:
            hydra.app_help(name, parser, flags)
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.cfg:
            composer.is_for_display = flags.resolve
            hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.shell_completion:
            sys.argv[0] = "twinstep"  # the command that the shell will call back
            hydra.shell_completion(name, flags.overrides)
        elif flags.info:
            hydra.show_info(flags.info, name, flags.overrides)
        elif flags.resolve or flags.package:
            raise UsageError("--resolve and --package go with --cfg.")
        else:
            return False
    except (OmegaConfBaseException, ValueError) as error:
        raise UsageError(str(error)) from None
    return True


def _asks_for_launcher(composed: DictConfig) -> bool:
    """Says whether the launcher or sweeper was changed, which Hydra would ignore without `-m`."""
    defaults = {
        "launcher": {"_target_": f"{_PLUGINS}LocalLauncher"},
        "sweeper": {"_target_": f"{_PLUGINS}GridSweeper"},
    }
    return any(composed.hydra[kind] != settings for kind, settings in defaults.items())


def _sweep(composer: Composer, composed: DictConfig, overrides: list[str]) -> None:
    for kind, ours in (("launcher", "local or slurm"), ("sweeper", "grid or optuna")):
        if not composed.hydra[kind]["_target_"].startswith(_PLUGINS):
            raise UsageError(f"hydra/{kind} must be {ours}: others cannot drive Twinstep's runs.")
    context = HydraContext(config_loader=composer, callbacks=None)  # type: ignore[arg-type]
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=context, task_function=composer.config, config=composed
    )
    sweeper.sweep(overrides)


def _train_one(composer: Composer, overrides: list[str]) -> int:
    from twinstep.jobs.foreground import join, train_here
    from twinstep.jobs.trials import make_trial
    from twinstep.sweeps.driver import train_needs

    trial, place = make_trial(composer, overrides), world.detect()
    if place and (unmet := trial.unmet_needs()):
        raise UsageError(f"This experiment needs another. First run: {unmet[0].command}")
    train_needs(trial, composer.folders)
    if place:
        join(trial.config, trial.command, place, trial.branch)
    return train_here(trial.config, trial.command, trial.branch)
