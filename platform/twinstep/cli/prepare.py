"""Implements `twinstep prepare +experiment=… [OVERRIDE…]`."""

import argparse
from collections.abc import Sequence

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.contracts.data import Source
from twinstep.experiment.stages import Experiment
from twinstep.jobs.trials import make_trial, with_needs


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep prepare", description="Builds the indexes and caches that a run would build."
    )
    options.add_training_arguments(parser)
    flags = parser.parse_intermixed_args(arguments)
    composer = Composer(flags.config_dir, flags.config_name)
    overrides = options.single_values(flags.overrides, "Prepare one at a time.")

    for trial in with_needs([make_trial(composer, overrides)]):
        config, experiment = trial.config, Experiment(trial.config)
        data = experiment.data
        classes = data.facts.get("num_classes", 1)
        terminal.say(
            f"{config.run.experiment} is ready: {_count(data.train)} training and "
            f"{_count(data.val)} held-out examples"
            + (f" in {classes:,} classes" if classes > 1 else "")
            + f", fingerprint {data.fingerprint}"
        )
        for each in experiment.eval_sets:
            terminal.say(f"The evaluation set {each.name} has {_count(each.data.val)} examples.")
    return 0


def _count(source: Source | None) -> str:
    return "a stream of" if source and not len(source) else f"{len(source or ()):,}"
