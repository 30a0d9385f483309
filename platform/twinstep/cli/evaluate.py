"""Implements `twinstep eval RUN… [--split NAME] [--step N|best] [OVERRIDE…]`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.errors import UsageError
from twinstep.inference.launch import submit
from twinstep.inference.request import Request, members


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep eval", description="Evaluates runs or exports.")
    parser.add_argument("words", metavar="RUN_OR_OVERRIDE", nargs="+")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, help="for results and pictures")
    meaning = "a split, such as test, or one of eval.sets"
    parser.add_argument("--split", metavar="NAME", default="val", help=meaning)
    options.add_step(parser)
    options.add_weights(parser, "both")
    options.add_config_dir(parser)
    flags = parser.parse_intermixed_args(arguments)
    overrides = [word for word in flags.words if "=" in word and not os.path.lexists(word)]
    if not (locations := [word for word in flags.words if word not in overrides]):
        raise UsageError("Name a run, a checkpoint or an export to evaluate.")
    composer = Composer(flags.config_dir, flags.config_name)
    config, chosen = members(composer, locations, flags.step, overrides, evaluating=True)
    for each in chosen:
        each.split = flags.split
    output = flags.output and flags.output.absolute()
    return submit(config, Request(members=chosen, output=output, weights=flags.weights))
