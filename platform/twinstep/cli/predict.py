"""Implements `twinstep predict RUN… INPUT… -o PATH [OVERRIDE…]`."""

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.buckets import in_bucket
from twinstep.config.composer import Composer
from twinstep.config.schema import Config
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.inference.launch import submit
from twinstep.inference.predicting import STANDARD_STREAM, check_can_predict, check_ensemble
from twinstep.inference.request import Request, members
from twinstep.inference.trained import Trained
from twinstep.launch import world as worlds
from twinstep.runs.checkpoint_files import MANIFEST
from twinstep.runs.exports import CARD, RAW
from twinstep.runs.weights import HUB

# An input can be any text, so only what starts with one of the config's keys is an override.
_OVERRIDE = re.compile(rf"[+~]*({'|'.join(each.name for each in fields(Config))})[\w.]*=")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep predict", description="Applies runs or exports.")
    parser.add_argument("run", metavar="RUN", help="further ones form an ensemble with it")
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
    runs = [flags.run, *filter(_names_weights, flags.words)]
    inputs = [word for word in flags.words if word not in (*overrides, *runs[1:])]
    if bool(inputs) == bool(flags.split):
        raise UsageError("Name at least one input, or else a split, as in --split predict.")
    composer = Composer(flags.config_dir, flags.config_name)
    with contextlib.ExitStack() as stack:
        if str(flags.output) == STANDARD_STREAM:
            stack.enter_context(terminal.only_on_stderr())
        config, chosen = members(composer, runs, flags.step, overrides, evaluating=not inputs)
        model = Experiment(config).model
        check_can_predict(model, config.model.target, from_split=not inputs)
        for each in chosen:
            each.split, each.predicts = flags.split or "val", True
        if len(chosen) > 1:
            check_ensemble([Trained(each) for each in chosen])
        output = _output(config, model.streams, inputs, flags.output)
        request = Request(members=chosen, output=output, inputs=inputs, weights=flags.weights)
        return submit(config, request)


def _names_weights(word: str) -> bool:
    """Says whether a word is a run, a checkpoint or an export, as no input is."""
    if word.startswith(HUB) or in_bucket(word):
        return word.startswith(HUB) or "/checkpoints/" in word
    marks: list[tuple[str, ...]] = [(CARD, RAW), ("summary.json", "config.yaml")]
    marks += [(MANIFEST,)] * (Path(word).parent.name == "checkpoints")
    # `os.path` also takes a word that is too long for a path, as a prompt may be.
    return any(all(os.path.isfile(f"{word}/{name}") for name in each) for each in marks)  # noqa: PTH113


def _output(config: Config, streams: bool, inputs: Sequence[str], output: Path) -> Path:
    if str(output) == STANDARD_STREAM and not streams:
        raise UsageError(f"{config.model.target} cannot write to stdout. Give -o a path.")
    if streams and STANDARD_STREAM in (*inputs, str(output)):
        place = worlds.detect()
        if (place.size if place else config.backend.processes_per_node) > 1:
            raise UsageError("Several ranks cannot share `-`. Name files, or use one device.")
        if str(output) == STANDARD_STREAM:
            return output
    if output.resolve() in {Path(each).resolve() for each in inputs if os.path.lexists(each)}:
        raise UsageError(f"-o {output} would overwrite an input.")
    return output.absolute()
