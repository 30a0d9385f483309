"""Prints the setup before training, and the results after it."""

import math
from collections import Counter
from collections.abc import Mapping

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
from twinstep.runs.folder import RunFolder
from twinstep.schedule.timeline import Timeline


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


def show_schedule(timeline: Timeline) -> None:
    def course(knob: str, start: int, end: int) -> str:
        first, last = (f"{timeline.at(step).knobs[knob]:.3g}" for step in (start, end - 1))
        return first if first == last else f"{first} → {last}"

    knobs = list(dict.fromkeys(timeline.rates(timeline.phases[0].active[:1]) + timeline.scheduled))
    rows = [
        [
            phase.name,
            f"{phase.start + 1}–{phase.end}",
            *(course(knob, phase.start, phase.end) for knob in knobs),
            f"frozen: {', '.join(phase.freeze)}" if phase.freeze else "",
        ]
        for phase in timeline.phases
    ]
    terminal.table(["phase", "steps", *knobs, ""], rows)


def show_result(run: RunFolder) -> None:
    state = run.state()
    show_metrics(state.metrics)
    if state.status == "finished":
        terminal.say(f"Finished at step {state.step}: {run}", style="bold green")
    else:
        terminal.say(f"Stopped at step {state.step}: {run}")
        terminal.say(
            "To continue, repeat the command without run.stop_at, and with run.dir="
            f"{run} in the place of run.fresh."
            if run.stored_config()["run"]["fresh"]
            else "To continue, repeat the command, without run.stop_at."
        )


def show_metrics(metrics: Mapping[str, float | None]) -> None:
    grid: dict[str, dict[str, float | None]] = {}
    for key, value in metrics.items():
        prefix, _, name = key.partition("/")
        if prefix != "time" and key not in ("train/examples", "train/epoch"):
            grid.setdefault(name, {})[prefix] = value
    columns = list(dict.fromkeys(key.partition("/")[0] for key in metrics if key[:5] != "time/"))
    if grid:
        rows = ([name, *map(values.get, columns)] for name, values in grid.items())
        terminal.table(["", *columns], rows)
