"""Prints the setup before training."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Source
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.ranks import install_advice
from twinstep.data.loaders.loader import Loader
from twinstep.errors import listing
from twinstep.host.gpus import installed_gpus

_log = logging.getLogger("twinstep")


def show_setup(
    config: Config, backend: Backend, module_spec: ModuleSpec, optimization: OptimizationPlan
) -> None:
    settings = config.backend
    layout = f", {settings.sharding}" if settings.total_devices > 1 else ""
    terminal.say(
        f"{config.run.experiment} on {settings.name}: {settings.total_devices} × "
        f"{backend.device_name}{layout}, {settings.precision}",
        style="bold",
    )
    parts: Counter[str] = Counter()
    for name, shape in module_spec.parameters.items():
        parts[name.partition(".")[0] + (" (fixed)" if name in optimization.fixed else "")] += (
            math.prod(shape)
        )
    largest = ", ".join(f"{part} {count:,}" for part, count in parts.most_common(6))
    terminal.say(f"{parts.total():,} parameters: {largest}{', …' if len(parts) > 6 else ''}")
    _show_trained(module_spec, optimization)
    show_optimizers(describe_optimizers(module_spec, optimization))
    _log_optimizers(optimization)
    if settings.precision == "tf32" and backend.accelerator == "cpu":
        terminal.warn("A CPU has no TF32, so backend.precision=tf32 computes in fp32 here.")
    gpus = installed_gpus()
    if gpus and backend.accelerator == "cpu":
        terminal.warn(idle_gpu(settings))
    elif gpus > settings.devices:
        terminal.say(f"Using {settings.devices} of {gpus} GPUs. backend.devices takes more.")
    for notice in backend.notices:
        terminal.warn(notice)


def _show_trained(module_spec: ModuleSpec, optimization: OptimizationPlan) -> None:
    shapes, phases = module_spec.parameters, defaultdict(list)
    for name, stage in optimization.stages.items():
        phases[_count(module_spec, optimization.trained_in(stage))].append(name)
    for trained, names in phases.items():
        when = f" in {', '.join(names)}" if len(phases) > 1 else ""
        terminal.say(
            f"{trained:,} train and {_count(module_spec, shapes) - trained:,} are frozen{when}"
        )


def _count(module_spec: ModuleSpec, names: Iterable[str]) -> int:
    return sum(math.prod(module_spec.parameters[name]) for name in names)


def describe_optimizers(
    module_spec: ModuleSpec, optimization: OptimizationPlan
) -> list[dict[str, Any]]:
    """Says which optimizer trains which parameters, as JSON."""
    return [
        {
            "update": group.update,
            "group": group.name,
            "name": group.rule.name,
            "count": _count(module_spec, group.parameters),
            "matrices": sorted(n for n in group.parameters if len(module_spec.parameters[n]) > 1),
            "others": sorted(n for n in group.parameters if len(module_spec.parameters[n]) < 2),
        }
        for group in optimization.groups
    ]


def show_optimizers(described: list[dict[str, Any]]) -> bool:
    """Prints a table if an update has several optimizers or Muon, and says whether it did."""
    if not any(each["group"] or each["name"] == "muon" for each in described):
        return False
    rows = [
        [
            ".".join(filter(None, (each["update"], each["group"]))),
            each["name"],
            f"{each['count']:,}",
            _outline(each["matrices"], each["others"]),
        ]
        for each in described
    ]
    terminal.table(["update", "optimizer", "parameters", "of"], rows)
    return True


def _outline(matrices: list[str], others: list[str]) -> str:
    """Lists matrices in brief: those that differ only in their numbers become one pattern."""
    alike = defaultdict(list)
    for name in matrices:
        alike[re.sub(r"\d+", "*", name)].append(name)
    # A pattern would hide a single layer, such as the last of a `Sequential`.
    names = [n for pattern, each in alike.items() for n in ([pattern] if len(each) > 2 else each)]
    vectors = f"{len(others)} with one axis or none" if len(others) > 1 else listing(others)
    return "; ".join(
        filter(None, (listing((n.removesuffix(".weight") for n in names), 6), vectors))
    )


def _log_optimizers(optimization: OptimizationPlan) -> None:
    for group in optimization.groups:
        _log.info("%s has %s for: %s", group.key, group.rule.name, " ".join(group.parameters))


def idle_gpu(settings: BackendConfig) -> str:
    """Says why a run leaves this machine's GPU unused."""
    chosen = settings.accelerator == "cpu"
    why = "backend.accelerator=cpu says so." if chosen else install_advice(settings.name, "gpu")
    return f"This machine has an NVIDIA GPU, but the run uses the CPU. {why}"


def warn_of_accumulation(config: Config, definition: Definition) -> None:
    if (parts := config.backend.microbatches) > 1 and definition.spans_batch:
        size = config.schedule.batch_size
        terminal.warn(
            f"backend.microbatches={parts} {definition.spans_batch}: the model sees "
            f"{size // parts} examples at once, not {size}, so results differ from those of a "
            "whole batch. More devices, or backend.activation_checkpointing=true, change nothing."
        )


def show_replaced_batch_size(config: Config, source: Source) -> None:
    size = config.schedule.batch_size
    if isinstance(source, Loader) and source.batch_size not in (None, size):
        terminal.say(
            f"schedule.batch_size={size} replaces the loader's {source.batch_size}, which "
            "schedule.batch_size=0 would keep."
        )
