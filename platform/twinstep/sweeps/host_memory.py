"""Estimates how much of a node's memory a trial needs, from its workers and its plan."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.config.brought import expected_workers
from twinstep.contracts.backend_config import BackendConfig
from twinstep.jobs.trials import Trial
from twinstep.planning.dry_run import dry_run

_GIB = 2**30
_PROCESS, _GPU, _WORKER = 3 * _GIB, 3 * _GIB, _GIB
"""Allow for a framework with its compiler, CUDA's libraries, and a worker with its batches."""
_MARGIN = 1.25
_MOST_PLANS = 6
"""Bounds a sweep's start, since each plan traces a model."""

Plan = dict[str, Any]


def host_bytes(backend: BackendConfig, workers: int, gpus: bool, plan: Plan | None = None) -> int:
    """Returns the bytes that a job needs on each node. Without a plan it leaves out the model."""
    overhead = backend.processes_per_node * (_PROCESS + workers * _WORKER)
    overhead += gpus * backend.devices * _GPU
    if not plan or not (memory := plan["memory"]):
        return overhead
    # A save copies each device's state to the host, and a rank may hold all weights as it loads.
    each = memory["state"] + memory["on_host"]
    if not gpus and backend.accelerator != "tpu":
        each += memory["peak"] or 2 * memory["state"]
    whole = plan["export_bytes"] + memory["fixed"]
    return overhead + round(_MARGIN * (backend.devices * each + backend.processes_per_node * whole))


class HostMemory:
    """Plans each size of trial once, up to a limit. The rest count as the largest one planned."""

    def __init__(self) -> None:
        self._plans: dict[str, Plan | None] = {}
        self._expected: Sequence[Trial] = ()
        self._say, self._warn = functools.cache(terminal.say), functools.cache(terminal.warn)

    def expect(self, trials: Sequence[Trial]) -> None:
        """Takes the trials that `of` may be asked about. Nothing is planned until it is."""
        self._expected = trials

    def of(self, trial: Trial, gpus: bool) -> int:
        self._plan_expected()
        if (size := _size_of(trial)) in self._plans:
            plans = [self._plans[size]]
        else:
            plans = list(self._plans.values())
            self._warn(
                f"The trials have more than {_MOST_PLANS} sizes, so the others ask for as much "
                "memory as the largest of those planned. hydra.launcher.mem_gb sets it outright."
            )
        backend, workers = trial.config.backend, expected_workers(trial.config.dataset)
        return max(host_bytes(backend, workers, gpus, plan) for plan in plans)

    def _plan_expected(self) -> None:
        new = {s: t for t in self._expected if (s := _size_of(t)) not in self._plans}
        sizes, self._expected = list(new), ()
        # The ends of a grid are among those chosen, and its largest trial is usually at one.
        count = min(len(sizes), _MOST_PLANS - len(self._plans))
        for place in np.linspace(len(sizes) - 1, 0, count):
            self._plans[sizes[round(place)]] = self._plan(new[sizes[round(place)]])

    def _plan(self, trial: Trial) -> Plan | None:
        # Opening real data may build an index, which is no work for a login node.
        if not (declared := bool(trial.config.declared.facts)):
            self._say(
                "Opening the dataset here, to size the job's memory. Setting "
                "hydra.launcher.mem_gb skips that."
            )
        try:
            plan = dry_run(trial, declared_only=declared)
            if plan["memory"]:
                return plan
            cause = " ".join(plan["unknown"])
        except Exception as error:  # A model may need what only the compute nodes have.
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self._warn(
            "The memory asked of SLURM leaves out the model, which cannot be planned here. If it "
            f"is large, set hydra.launcher.mem_gb. {cause}"
        )
        return None


def _size_of(trial: Trial) -> str:
    """Returns a text that is equal for trials whose plans need the same memory."""
    config, optimizer = trial.config, trial.config.optimizer
    moments = [rule.name for rule in optimizer.all_rules], optimizer.ema is None
    return repr((config.model, config.dataset, config.backend, config.schedule.batch_size, moments))
