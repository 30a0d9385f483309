"""Implements `twinstep export RUN -o DIR [--step N|best] [--format NAME]`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.errors import RunError, UsageError
from twinstep.inference.exporting import export_as
from twinstep.inference.request import member
from twinstep.inference.trained import Trained
from twinstep.runs.exports import write_export
from twinstep.runs.weights import check_location, open_weights


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep export", description="Exports a run's weights.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="with --format")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    meaning = "original for a published system's own code, huggingface, or peft for an adapter"
    parser.add_argument("--format", metavar="NAME", help=meaning)
    options.add_step(parser)
    options.add_weights(parser, "the EMA")
    options.add_config_dir(parser)
    flags = parser.parse_intermixed_args(arguments)
    try:
        described = _in_format(flags) if flags.format else _as_our_own(flags)
    except OSError as error:
        raise RunError(f"{flags.output} cannot be written: {error.strerror}.") from None
    terminal.say(f"Exported {described} to {terminal.pasteable(flags.output)}")
    return 0


def _as_our_own(flags: argparse.Namespace) -> str:
    names_config = flags.config_dir or flags.config_name != "config"
    if flags.overrides or flags.weights != "auto" or names_config:
        raise UsageError("Overrides, --weights and --config-… have no effect without --format.")
    check_location(flags.run, "RUN")
    weights = open_weights(flags.run, flags.step)
    write_export(flags.output.absolute(), weights.card, weights.raw, weights.ema)
    return weights.origin


def _in_format(flags: argparse.Namespace) -> str:
    composer = Composer(flags.config_dir, flags.config_name)
    _, chosen = member(composer, flags.run, flags.step, flags.overrides, evaluating=False)
    if "lightning" in Trained(chosen).model.backends():
        chosen.config["backend"] |= {"name": "lightning", "bridge": False}
    return export_as(flags.format, Trained(chosen), flags.weights, flags.output.absolute())
