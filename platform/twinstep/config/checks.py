"""What can be known to be wrong with a config before any framework is imported."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from twinstep.config.reading import read
from twinstep.config.schema import Config
from twinstep.data.batches import steps_per_epoch
from twinstep.data.dataset import Data
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError, import_extra, suggest
from twinstep.model.definition import Definition
from twinstep.model.plain import as_definition
from twinstep.runs.folder import RunFolder
from twinstep.schedule.timeline import Timeline

NEEDS = "needs://"


def check(config: Config) -> None:
    check_settings(config)
    dataset = as_dataset(config.dataset)
    dataset.check()
    intervals(config, make_timeline(config, as_definition(config.model), dataset.open))


def check_settings(config: Config) -> None:
    """The checks that need no data."""
    definition = as_definition(config.model)
    _check_backend(config, definition)
    check_batches(config)
    for variant in config.eval.variants or ():
        if variant not in definition.variants:
            hint = suggest(variant, definition.variants)
            raise UsageError(f"eval.variants: the model has no variant {variant}. {hint}")
    if config.tracker.tensorboard:
        import_extra("tensorboard", "tensorboard")


def with_exports(stored: dict[str, Any], only_existing: bool = False) -> Config:
    """The config of a run whose needs have their folders, with `needs://` made into paths."""

    def filled(value: object) -> object:
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        if not (isinstance(value, str) and value.startswith(NEEDS)):
            return value
        export = RunFolder(Path(stored["needs"][value.removeprefix(NEEDS)]["run"])).export
        return value if only_existing and not export.is_dir() else str(export)

    return read(Config, filled(stored))


def intervals(config: Config, timeline: Timeline) -> dict[str, int | None]:
    lengths = {
        "eval.every": config.eval.every,
        "eval.quick_every": config.eval.quick_every,
        "checkpoint.every": config.checkpoint.every,
    }
    return {key: timeline.interval(length, key) for key, length in lengths.items()}


def make_timeline(
    config: Config,
    definition: Definition,
    data: Callable[[], Data],
    kept_lengths: Mapping[str, int] | None = None,
) -> Timeline:
    @functools.cache
    def epoch() -> int:
        return steps_per_epoch(data().train, config.schedule.batch_size)

    return Timeline(config.schedule, config.optimizer, definition.knobs, epoch, kept_lengths)


def check_batches(config: Config) -> None:
    devices, microbatches = config.backend.total_devices, config.backend.microbatches
    among = f"{devices} devices" + (f" × {microbatches} micro-batches" if microbatches > 1 else "")
    _check_divides("schedule.batch_size", config.schedule.batch_size, devices * microbatches, among)
    check_eval_batches(config)


def check_eval_batches(config: Config) -> None:
    if config.eval.batch_size:
        devices = config.backend.total_devices
        _check_divides("eval.batch_size", config.eval.batch_size, devices, f"{devices} devices")


def _check_divides(key: str, size: int, parts: int, among: str) -> None:
    if size % parts:
        below = size // parts * parts
        nearest = f"{below} or {below + parts}" if below else str(parts)
        raise UsageError(f"{key}={size} does not divide among {among}. Use {nearest}.")


def _check_backend(config: Config, definition: Definition) -> None:
    chosen = config.backend.name
    if chosen not in (available := definition.backends()):
        way_out = f"Use backend={available[0]}." if available else "Give it `flax` or `torch`."
        raise UsageError(f"{config.model.target} is not written for backend={chosen}. {way_out}")
    for rule in config.optimizer.rules.values():
        if rule.backend not in (None, chosen):
            raise UsageError(f"The optimizer {rule.name} needs backend={rule.backend}.")
