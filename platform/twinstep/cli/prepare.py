"""`twinstep prepare +experiment=… [OVERRIDE…]`."""

import argparse
from collections.abc import Sequence

from twinstep import terminal
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised, parse
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError
from twinstep.model.plain import as_definition
from twinstep.sweeps.trials import plan_trial, with_needs


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep prepare", description="Builds the indexes and caches that a run would build."
    )
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="+", help="as for training")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="your own configs and modules")
    parser.add_argument("--config-name", "-cn", metavar="NAME", default="config")
    flags = parser.parse_intermixed_args(arguments)
    composer = Composer([flags.config_dir] if flags.config_dir else [], flags.config_name)
    overrides = [normalised(line) for line in flags.overrides]
    if several := [line for line in overrides if parse(line).is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. Prepare one at a time.")

    for trial in with_needs([plan_trial(composer, overrides)]):
        config = trial.config
        definition, data = as_definition(config.model), as_dataset(config.dataset).open()
        definition.check(data.facts)
        data = definition.prepare_data(data, config.backend.name)
        classes = data.facts.get("num_classes", 1)
        terminal.say(
            f"{config.run.experiment} is ready: {len(data.train):,} training and "
            f"{len(data.val or ()):,} held-out examples"
            + (f" in {classes:,} classes" if classes > 1 else "")
            + f", fingerprint {data.fingerprint}"
        )
    return 0
