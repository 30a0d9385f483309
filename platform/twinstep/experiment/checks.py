"""Finds the mistakes in a config that can be known before any framework is imported."""

import warnings

from twinstep.config.dataset import DatasetConfig
from twinstep.config.schema import Config, ScheduleConfig
from twinstep.contracts.backend import home_of_twin
from twinstep.contracts.data import Data, Source
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition
from twinstep.contracts.optimizer_config import OWN
from twinstep.data.loaders.loader import Loader
from twinstep.errors import Unsupported, UsageError, import_extra
from twinstep.experiment.held_out import check_set_settings
from twinstep.schedule.timeline import Timeline
from twinstep.steering.checks import check_on_timeline, check_steering

_OF_OWN_OPTIMIZER = (
    "lr_scheduler_step",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "optimizer_step",
)


def check_settings(config: Config, definition: Definition) -> None:
    """Makes the checks that need no data."""
    _check_backend(config, definition)
    _check_hooked(config, definition)
    check_steering(config, evaluates_each_epoch=isinstance(definition, HookedModel))
    check_batches(config)
    check_set_settings(config, definition)
    if config.tracker.tensorboard:
        import_extra("tensorboard", "tensorboard")


def intervals(config: Config, timeline: Timeline) -> dict[str, int | None]:
    check_on_timeline(config, timeline)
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


def loaders_batch_size(config: Config, source: Source) -> int:
    """Returns the batch size of a config that may leave it to the data's loader."""
    size, backend = config.schedule.batch_size, config.backend
    parts = backend.total_devices * backend.microbatches
    if not isinstance(source, Loader):
        if not size:
            raise UsageError("schedule.batch_size=0 takes a DataLoader's, and the data has none.")
        return size
    own = source.own_batch_size() or ScheduleConfig.batch_size
    if source.order.batch_sampler is not None:
        if size:
            raise UsageError(f"schedule.batch_size={size} has no effect beside a batch_sampler.")
        return own + -own % parts
    if not size and own % parts:
        raise UsageError(
            f"The loader's batch size {own} is that of all devices, and does not divide into "
            f"{parts} parts. Change it, or add schedule.batch_size={own + -own % parts}."
        )
    return size or own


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
    if chosen != "jax" and config.backend.bridge:
        raise UsageError("backend.bridge=true needs backend=jax.")
    if home_of_twin(definition, config.backend) not in (available := definition.backends()):
        if config.backend.bridge:
            raise UsageError(f"backend.bridge=true, but {config.model.target} has no torch twin.")
        way_out = f"Use backend={available[0]}." if available else "Give it `flax` or `torch`."
        raise UsageError(f"{config.model.target} is not written for backend={chosen}. {way_out}")
    for rule in config.optimizer.all_rules:
        if rule.backend not in (None, chosen):
            raise UsageError(f"The optimizer {rule.name} needs backend={rule.backend}.")


def _check_hooked(config: Config, definition: Definition) -> None:
    is_hooked = isinstance(definition, HookedModel)
    has = definition.has if isinstance(definition, HookedModel) else lambda _: False
    if config.optimizer.name == OWN and not has("configure_optimizers"):
        raise UsageError("optimizer.name=own needs a LightningModule with configure_optimizers.")
    if is_hooked and config.backend.name == "jax" and config.backend.nodes > 1:
        raise Unsupported(
            f"A LightningModule on backend=jax with {config.backend.nodes} nodes",
            "Use one node, or backend=lightning.",
        )
    if is_hooked and config.optimizer.updates:
        raise UsageError("optimizer.updates needs a model whose methods take (batch, knobs).")
    for hook in _OF_OWN_OPTIMIZER if config.optimizer.name != OWN else ():
        if has(hook):
            raise Unsupported(f"{hook} with optimizer={config.optimizer.name}")
    watches = any(not each.startswith("train/") for each in config.deciding_metrics.values())
    asked = config.eval.every or config.eval.quick_every or config.checkpoint.keep_best or watches
    has_sets = any(each.during_training for each in config.eval.sets.values())
    if is_hooked and (asked or has_sets) and not has("validation_step"):
        raise UsageError(f"{config.model.target} has no validation_step to be evaluated with.")


def check_order(dataset: DatasetConfig, data: Data) -> None:
    """Refuses `dataset.shuffle=false` where it cannot act, and warns where it is not Twinstep's."""
    if dataset.keeps_order and data.stream:
        raise UsageError(
            f"dataset.shuffle=false cannot keep the order of {data.stream.description}. It needs "
            "one dataset with an index, which for shards is dataset.stream=false."
        )
    if dataset.keeps_order and isinstance(data.train, Loader):
        raise UsageError("dataset.shuffle=false has no effect on data that orders itself.")
    if dataset.settings.get("shuffle") is False and not isinstance(data.train, Loader):
        warnings.warn(
            f"dataset.shuffle=false goes to {dataset.target}, which takes that argument, and "
            "Twinstep still shuffles its examples. To keep their order, name each of its "
            "arguments, and none of them `shuffle`.",
            stacklevel=1,
        )
