"""Implements `twinstep export RUN -o DIR [--step N|best]`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.cli import options
from twinstep.errors import RunError
from twinstep.runs.exports import write_export
from twinstep.runs.weights import check_location, open_weights


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep export", description="Exports a run's weights.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    options.add_step(parser)
    flags = parser.parse_args(arguments)
    check_location(flags.run, "RUN")
    weights = open_weights(flags.run, flags.step)
    try:
        write_export(flags.output.absolute(), weights.card, weights.raw, weights.ema)
    except OSError as error:
        raise RunError(f"{flags.output} cannot be written: {error.strerror}.") from None
    terminal.say(f"Exported {weights.origin} to {terminal.pasteable(flags.output)}")
    return 0
