"""Defines the flags that several commands share."""

import argparse
from collections.abc import Sequence

from twinstep.config.overrides import normalised, parse
from twinstep.errors import UsageError


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    """Adds `--config-dir`, whose list of folders is what a `Composer` takes."""
    meaning = "a folder with your own configs and modules; the last one is searched first"
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", action="append", default=[], help=meaning
    )


def add_training_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds what a command needs to compose a config as training does."""
    count = "+" if required else "*"
    parser.add_argument("overrides", metavar="OVERRIDE", nargs=count, help="as for training")
    add_config_dir(parser)
    parser.add_argument("--config-name", "-cn", metavar="NAME", default="config")


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", metavar="N", type=int, help="by default the newest checkpoint")


def single_values(overrides: Sequence[str], advice: str) -> list[str]:
    """Normalises overrides, and refuses with `advice` any that would sweep."""
    lines = [normalised(line) for line in overrides]
    if several := [line for line in lines if parse(line).is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. {advice}")
    return lines
