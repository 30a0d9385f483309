"""Implements `twinstep doctor [OVERRIDE…]`."""

import argparse
from collections.abc import Sequence
from dataclasses import fields

from hydra.types import RunMode
from omegaconf import OmegaConf

from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.config.interpolation import FREE, resolved
from twinstep.config.schema import Config
from twinstep.config.validation import from_dict
from twinstep.doctor import launch
from twinstep.doctor.findings import Setup, failed
from twinstep.errors import UsageError, suggest
from twinstep.launch import world
from twinstep.launch.process import exit_now
from twinstep.sweeps.cluster import SlurmSettings
from twinstep.sweeps.local import LocalSettings

_MINUTES = 15
"""Sets the job's default time limit, since a short job is started sooner."""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep doctor",
        description="Checks devices, versions, collectives, folders and the tracker's login.",
    )
    options.add_training_arguments(parser)
    flags = parser.parse_intermixed_args(arguments)
    composer = Composer(flags.config_dir, flags.config_name)
    overrides = options.single_values(flags.overrides, "Check one at a time.")
    composed = composer.load_configuration(composer.config_name, overrides, RunMode.MULTIRUN)
    known = ["hydra", *FREE, *(each.name for each in fields(Config))]
    if unknown := [str(key) for key in composed if key not in known]:
        raise UsageError(f"{unknown[0]} is not a setting. {suggest(unknown[0], known)}")
    setup = from_dict(Setup, {each.name: resolved(composed, each.name) for each in fields(Setup)})

    launcher = resolved(composed.hydra, "launcher")
    if launcher.pop("_target_").endswith(".SlurmLauncher"):
        settings = from_dict(SlurmSettings, {"timeout_min": _MINUTES} | launcher, "hydra.launcher")
        if settings.detach:
            raise UsageError("doctor waits for its job. Leave out hydra.launcher.detach=true.")
        workers = from_dict(int, OmegaConf.select(composed, "dataset.workers", default=0) or 0)
        return int(failed(launch.on_slurm(setup, settings, workers)))
    from_dict(LocalSettings, launcher, "hydra.launcher")
    if place := world.detect():
        exit_now(int(failed(launch.among_peers(setup, place))))
    return int(failed(launch.on_this_machine(setup)))
