"""Implements `twinstep prepare +experiment=… [--part I/N] [OVERRIDE…]`."""

import argparse
from collections.abc import Sequence

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.contracts.data import Source
from twinstep.data.loaders.datamodules import Built
from twinstep.data.plain import PlainDataset
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.host.formats import FORMAT_VERSION
from twinstep.host.parts import Part, PartDone, as_part
from twinstep.jobs.trials import Trial, make_trial, with_needs


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep prepare", description="Builds the indexes and caches that a run would build."
    )
    options.add_training_arguments(parser)
    parser.add_argument(
        "--part",
        metavar="I/N",
        help="prepare one share of N, as each task of a SLURM array does unasked; 1/1 is all",
    )
    flags = parser.parse_intermixed_args(arguments)
    composer = Composer(flags.config_dir, flags.config_name)
    overrides = options.single_values(flags.overrides, "Prepare one at a time.")
    part = Part.parse(flags.part) if flags.part else Part.of_slurm_array()
    part = part if part and part.count > 1 else None

    # Checking the inputs may open all the data, which a task must not do before it has its share.
    for trial in with_needs([make_trial(composer, overrides, inputs_here=not part)]):
        if part:
            _prepare_share(trial, part)
        else:
            _prepare(_experiment(trial))
    return 0


def _experiment(trial: Trial) -> Experiment:
    """Reads the data by the rules of the run that the command would continue, if there is one."""
    version = trial.run.state().format_version if trial.run.exists() else FORMAT_VERSION
    return Experiment(trial.config, format_version=version)


def _prepare_share(trial: Trial, part: Part) -> None:
    experiment, name = _experiment(trial), trial.config.run.experiment
    # A user's own class takes no lock, so several tasks would download or write over each other.
    if isinstance(experiment.dataset, Built | PlainDataset):
        first = f"{part.count}/{part.count}, which is 0/{part.count},"
        terminal.warn(
            f"The preparation of {trial.config.dataset.target} cannot be split. Part {first} does "
            "it all, and the others do nothing."
        )
        if not part.index:
            _prepare(experiment)
        return
    part.split_something = False
    try:
        with as_part(part):
            experiment.check()
            _prepare(experiment)
    except PartDone:
        terminal.say(
            f"Part {part} of {name} is done. The task that ends last, a later `twinstep prepare` "
            "or the run joins the parts, and does whatever is missing."
        )
    if not part.split_something:
        terminal.warn(
            f"What {name} has to prepare cannot be split. One task builds each cache, and the "
            f"other {part.count - 1:,} gain nothing. Run one `twinstep prepare`."
        )


def _prepare(experiment: Experiment) -> None:
    data = experiment.data
    if not data.train:
        raise UsageError(f"{experiment.config.run.experiment} has no training example to prepare.")
    classes = data.facts.get("num_classes", 1)
    train = f"{data.stream.description} for" if data.stream else _count(data.train)
    terminal.say(
        f"{experiment.config.run.experiment} is ready: {train} training and "
        f"{_count(data.val)} held-out examples"
        + (f" in {classes:,} classes" if classes > 1 else "")
        + f", fingerprint {data.fingerprint}"
    )
    for each in experiment.eval_sets:
        terminal.say(f"The evaluation set {each.name} has {_count(each.data.val)} examples.")


def _count(source: Source | None) -> str:
    return "a stream of" if source and not len(source) else f"{len(source or ()):,}"
