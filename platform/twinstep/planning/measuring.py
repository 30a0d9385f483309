"""Finds the fastest backend and number of micro-batches on this machine, for `plan --measure`."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.backend import PACKAGES
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.hooks import HookedModel
from twinstep.data.loaders.loader import Loader
from twinstep.errors import UsageError
from twinstep.experiment.checks import check_settings
from twinstep.host.gpus import visible_gpus
from twinstep.launch.world import check_one_machine
from twinstep.planning.assumptions import Assumed, Unknown
from twinstep.planning.fitting import as_override
from twinstep.planning.memory import peak_memory
from twinstep.planning.timing import Timing, time_steps

Row = dict[str, Any]

_GIVE_UP = 1.25
"""Ends the search once a step takes this multiple of the best, as smaller parts only add cost."""
_WORTH_A_CHANGE = 0.95
"""Keeps the settings as they are unless a step takes less than this share of their time."""
_BUSY_PERCENT = 30
_OF_ONE_BACKEND: dict[str, Any] = {"processes": None, "compile": None, "bridge": False}
"""Holds the defaults of settings that mean something else on the other backend."""


def measure(experiment: Assumed) -> dict[str, Any]:
    """Returns the `trials`, the `fastest` of them, and the `overrides` that choose it."""
    own = experiment.config.backend
    if experiment.absence:
        raise UsageError(
            f"--measure trains on the real data, which is not here: {experiment.absence}"
        )
    check_one_machine(own)
    if (busy := psutil.cpu_percent(0.3)) > _BUSY_PERCENT:
        terminal.warn(f"Other work takes {busy:.0f}% of the cores, so the times may mislead.")
    rows = [row for name in PACKAGES for row in _on_backend(experiment, name)]
    if not (timed := [row for row in rows if row["seconds"]]):
        causes = dict.fromkeys(row["failure"] for row in rows if row["backend"] == own.name)
        raise UsageError("\n".join(["No step could be timed.", *causes]))

    def cost(row: Row) -> float:
        is_own = (row["backend"], row["microbatches"]) == (own.name, own.microbatches)
        return row["seconds"] * (_WORTH_A_CHANGE if is_own else 1)

    alike = [row for row in timed if not row["changes_results"]]
    fastest = min(alike or timed, key=cost)
    chosen = _settings(own, fastest["backend"], fastest["microbatches"])
    keys = [key for key in _OF_ONE_BACKEND if getattr(chosen, key) != getattr(own, key)]
    overrides = [
        f"backend={chosen.name}",
        *(as_override(chosen, k) for k in ("microbatches", *keys)),
    ]
    return {"trials": rows, "fastest": fastest, "overrides": overrides}


def _on_backend(experiment: Assumed, name: str) -> Iterator[Row]:
    own = experiment.config.backend
    examples = experiment.config.schedule.batch_size // own.total_devices
    # A LightningModule does not say whether its loss spans the batch.
    may_span_batch, best = isinstance(experiment.model, HookedModel), None
    for parts in (each for each in range(1, examples + 1) if examples % each == 0):
        timing = _tried(experiment, name, parts)
        yield {
            "backend": name,
            "microbatches": parts,
            "examples_at_once": examples // parts,
            "seconds": timing.seconds,
            "changes_results": (timing.spans_batch or may_span_batch) and parts != own.microbatches,
            "failure": timing.failure,
        }
        if timing.seconds:
            best = min(best or timing.seconds, timing.seconds)
            is_done = timing.spans_batch or timing.seconds > _GIVE_UP * best
        else:
            is_done = not timing.lacks_memory
        if is_done and (parts >= own.microbatches or not timing.seconds):
            return


def _tried(experiment: Assumed, name: str, parts: int) -> Timing:
    try:
        trial = experiment.with_backend(_settings(experiment.config.backend, name, parts))
        check_settings(trial.config, trial.model)
    except UsageError as error:
        return Timing(failure=str(error))
    if _would_exhaust_the_host(trial):
        return Timing(failure="By the estimate, it does not fit this machine's free memory.")
    terminal.say(f"Timing backend={name} backend.microbatches={parts}")
    return time_steps(_as_run(trial))


def _as_run(trial: Assumed) -> Config:
    """Leaves out the batch size that the plan took from a batch sampler, as a run refuses it."""
    config, source = trial.config, trial.raw_data.train
    if isinstance(source, Loader) and source.order.batch_sampler is not None:
        return replace(config, schedule=replace(config.schedule, batch_size=0))
    return config


def _settings(own: BackendConfig, name: Any, parts: int) -> BackendConfig:
    reset = _OF_ONE_BACKEND if name != own.name else {}
    return replace(own, name=name, microbatches=parts, **reset)


def _would_exhaust_the_host(trial: Assumed) -> bool:
    """A device that is full only fails the trial, but the kernel may kill another's process."""
    settings = trial.config.backend
    if settings.accelerator == "cpu" or (settings.accelerator == "auto" and not visible_gpus()):
        with contextlib.suppress(UsageError, Unknown):
            return peak_memory(trial) * settings.devices > psutil.virtual_memory().available
    return False
