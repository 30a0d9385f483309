"""Defines the flags that several commands share."""

import argparse
from collections.abc import Sequence
from typing import Any

from twinstep.config.overrides import normalised, parse
from twinstep.errors import UsageError


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    """Adds the flags whose values, `config_dir` and `config_name`, a `Composer` takes."""
    meaning = "a folder with your own configs and modules; the last one is searched first"
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", action="append", default=[], help=meaning
    )
    meaning = "the same, but searched after those"
    parser.add_argument(
        "--config-path", "-cp", metavar="DIR", action=_Prepend, dest="config_dir", help=meaning
    )
    meaning = "your own primary config, in one of those folders"
    parser.add_argument("--config-name", "-cn", metavar="NAME", default="config", help=meaning)


class _Prepend(argparse.Action):
    def __call__(self, parser: Any, flags: Any, value: Any, option: str | None = None) -> None:
        setattr(flags, self.dest, [value, *getattr(flags, self.dest)])


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds what a command needs to compose a config as training does."""
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="as for training")
    add_config_dir(parser)


def add_step(parser: argparse.ArgumentParser) -> None:
    meaning = "by default the newest checkpoint"
    parser.add_argument("--step", metavar="N|best", type=_step, help=meaning)


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} should be a whole number, or best")
    return text if text == "best" else int(text)


def add_weights(parser: argparse.ArgumentParser, default: str) -> None:
    meaning = f"by default {default}, or with --step best those that were measured"
    parser.add_argument("--weights", choices=["auto", "raw", "ema"], default="auto", help=meaning)


def single_values(overrides: Sequence[str], advice: str) -> list[str]:
    """Normalises overrides, and refuses with `advice` any that would sweep."""
    lines = [normalised(line) for line in overrides]
    if several := [line for line in lines if parse(line).is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. {advice}")
    return lines
