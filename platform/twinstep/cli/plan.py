"""Implements `twinstep plan +experiment=… [--json] [--compile] [--measure] [--device CARD]`."""

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.interpolation import resolved
from twinstep.config.overrides import normalised, parse
from twinstep.config.validation import from_dict
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.jobs.trials import Trial, with_needs
from twinstep.planning.assumptions import LenientComposer
from twinstep.planning.cards import find_card
from twinstep.planning.display import show_plan, show_sweep
from twinstep.planning.dry_run import dry_run
from twinstep.planning.run_status import run_status
from twinstep.sweeps.cluster import SlurmExecutor, SlurmSettings
from twinstep.sweeps.driver import grid_folder
from twinstep.sweeps.grid import GridSettings, expand, make_trials
from twinstep.sweeps.local import LocalSettings


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep plan", description="Says what a run would do and need, without training."
    )
    add = parser.add_argument
    options.add_training_arguments(parser)
    add("--json", action="store_true")
    add("--compile", action="store_true", help="compile JAX's step, for its memory and traffic")
    add("--measure", action="store_true", help="time real steps, and print the fastest overrides")
    add("--device", metavar="CARD", help="say whether the run fits a card, such as H100 or 24GB")
    add("--declared", action="store_true", help="do not open the data, even if it is here")
    add("--multirun", "-m", action="store_true", help="plan every trial of a grid")
    flags = parser.parse_intermixed_args(arguments)
    # Datasets and users' modules may print, and the standard output is the plan's alone.
    with contextlib.redirect_stdout(sys.stderr):
        plans, scripts, many = _plans(flags)
    if flags.json:
        whole = {"trials": plans} if many else plans[0]
        print(files.json_text(whole | {"batch_scripts": scripts}, indent=1))
        return 0
    show_sweep(plans) if many else show_plan(plans[0])
    for script in scripts:
        terminal.say(f"\n{script}")
    return 0


def _plans(flags: argparse.Namespace) -> tuple[list[dict[str, Any]], list[str], bool]:
    card = find_card(flags.device) if flags.device is not None else None
    composer = LenientComposer(flags.config_dir, flags.config_name)
    lines = [normalised(line) for line in flags.overrides]
    composed = composer.load_configuration(composer.config_name, lines, RunMode.MULTIRUN)
    if not composed.hydra.sweeper["_target_"].endswith(".GridSweeper"):
        raise UsageError("A search decides as it goes. Plan one of its trials, or a grid.")
    overrides = [line for line in lines if not parse(line).is_hydra_override()]
    grid = expand(overrides, _settings(GridSettings, composed, "sweeper"))
    many = flags.multirun or len(grid) > 1
    if many and flags.measure:
        raise UsageError("--measure times one run. Name one of the grid's trials.")
    trials = make_trials(composer, grid, inputs_here=False)
    scripts = _batch_scripts(composed, trials)
    plans, datasets = [], []
    for trial in trials:
        # A dataset prints its summary whenever it is opened, and once is enough.
        is_repeat = trial.config.dataset in datasets
        with contextlib.redirect_stdout(io.StringIO() if is_repeat else sys.stdout):
            plans.append(dry_run(trial, flags.declared, flags.compile, card, flags.measure))
        if not is_repeat:
            datasets.append(trial.config.dataset)
    if many:
        plans = [{"varied": t.varied, **plan} for t, plan in zip(trials, plans, strict=True)]
    return plans, scripts, many


def _settings(schema: Any, composed: DictConfig, key: str) -> Any:
    values = {name: v for name, v in resolved(composed.hydra, key).items() if name != "_target_"}
    return from_dict(schema, values, f"hydra.{key}")


def _batch_scripts(composed: DictConfig, trials: list[Trial]) -> list[str]:
    if not composed.hydra.launcher["_target_"].endswith(".SlurmLauncher"):
        _settings(LocalSettings, composed, "launcher")
        return []
    executor = SlurmExecutor(_settings(SlurmSettings, composed, "launcher"))
    idle = ("done", "busy", "refused")
    due = [trial for trial in with_needs(trials) if run_status(trial)["action"] not in idle]
    return executor.scripts(due, grid_folder(trials))
