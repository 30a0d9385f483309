"""Implements `twinstep predict RUN INPUT… -o PATH [OVERRIDE…]`."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.config.schema import Config
from twinstep.errors import UsageError
from twinstep.inference.launch import submit
from twinstep.inference.request import Request, member

# An input can be any text, so only what starts with one of the config's keys is an override.
_OVERRIDE = re.compile(rf"[+~]*({'|'.join(each.name for each in fields(Config))})[\w.]*=")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep predict", description="Applies a run or an export.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("words", metavar="INPUT_OR_OVERRIDE", nargs="*")
    parser.add_argument("-o", "--output", metavar="PATH", type=Path, required=True)
    parser.add_argument("--split", metavar="NAME", help="a split of the data, in place of INPUT")
    options.add_step(parser)
    options.add_weights(parser, "the EMA")
    options.add_config_dir(parser)
    flags = parser.parse_intermixed_args(arguments)
    overrides = [
        each for each in flags.words if _OVERRIDE.match(each) and not os.path.lexists(each)
    ]
    if bool(inputs := [word for word in flags.words if word not in overrides]) == bool(flags.split):
        raise UsageError("Name at least one input, or else a split, as in --split predict.")
    if flags.output.resolve() in {Path(each).resolve() for each in inputs if os.path.lexists(each)}:
        raise UsageError(f"-o {flags.output} would overwrite an input.")
    composer = Composer(flags.config_dir, flags.config_name)
    config, chosen = member(composer, flags.run, flags.step, overrides, evaluating=not inputs)
    chosen.split, chosen.predicts = flags.split or "val", True
    output = flags.output.absolute()
    request = Request(members=[chosen], output=output, inputs=inputs, weights=flags.weights)
    return submit(config, request)
