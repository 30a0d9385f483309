"""Finds the mistakes in a config that can be known before any framework is imported."""

from twinstep.config.schema import Config
from twinstep.contracts.model import Definition
from twinstep.errors import UsageError, import_extra, suggest
from twinstep.schedule.timeline import Timeline


def check_settings(config: Config, definition: Definition) -> None:
    """Makes the checks that need no data."""
    _check_backend(config, definition)
    check_batches(config)
    for variant in config.eval.variants or ():
        if variant not in definition.variants:
            hint = suggest(variant, definition.variants)
            raise UsageError(f"eval.variants: the model has no variant {variant}. {hint}")
    if config.tracker.tensorboard:
        import_extra("tensorboard", "tensorboard")


def intervals(config: Config, timeline: Timeline) -> dict[str, int | None]:
    lengths = {
        "eval.every": config.eval.every,
        "eval.quick_every": config.eval.quick_every,
        "checkpoint.every": config.checkpoint.every,
    }
    return {key: timeline.interval(length, key) for key, length in lengths.items()}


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
