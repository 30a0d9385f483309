"""Prints the setup before training."""

import math
from collections import Counter

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Source
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.ranks import install_advice
from twinstep.data.loaders.loader import Loader
from twinstep.host.gpus import installed_gpus
from twinstep.training.optimizer_summary import show_trained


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
    show_trained(module_spec, optimization)
    if settings.precision == "tf32" and backend.accelerator == "cpu":
        terminal.warn("A CPU has no TF32, so backend.precision=tf32 computes in fp32 here.")
    gpus = installed_gpus()
    if gpus and backend.accelerator == "cpu":
        terminal.warn(idle_gpu(settings))
    elif gpus > settings.devices:
        terminal.say(f"Using {settings.devices} of {gpus} GPUs. backend.devices takes more.")
    for notice in backend.notices:
        terminal.warn(notice)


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
