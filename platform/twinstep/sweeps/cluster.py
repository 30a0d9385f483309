"""Runs trials as SLURM jobs.

submitit writes and submits the batch script. Its task then replaces itself with an attempt, so
that signals and the exit status are Twinstep's own.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from twinstep import terminal
from twinstep.config.brought import expected_workers
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.settings import Amount, Count, Positive, SettingError
from twinstep.errors import RunError, UsageError
from twinstep.host import slurm
from twinstep.jobs.background import slurm_job
from twinstep.jobs.trials import Trial
from twinstep.launch.process import ProcessSpec, name_of
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Busy, Lock, live_owner
from twinstep.sweeps.host_memory import HostMemory
from twinstep.sweeps.internals import batch_script
from twinstep.sweeps.resources import Resources

_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}


@dataclass(frozen=True, kw_only=True)
class SlurmSettings:
    detach: bool = False
    """Returns as soon as the jobs are queued."""
    timeout_min: Positive = 60
    """Sets a job's time limit. A run that meets it saves and is requeued."""
    signal_delay_s: Positive | None = None
    """Sets how long before the limit a job starts to save.

    By default it is 120 seconds, or a third of the limit if that is less.
    """
    max_num_timeout: Count = 20
    """Limits how often a job that meets its time limit is requeued."""
    gpus: bool | None = None
    """Says whether to ask for a GPU per device. By default a job does if the cluster has any."""
    cpus_per_task: Positive | None = None
    """Sets a task's cores. By default it has two for each device and one for each loader worker."""
    mem_gb: Amount | None = None
    """Sets the memory per node. By default it follows from the workers and the plan."""
    name: str | None = None
    """Names the job. By default it has the experiment's name."""
    setup: tuple[str, ...] = ()
    """Lists shell lines that run before the tasks start, such as `module load cuda`."""
    array_parallelism: Positive = 256
    """Limits how many trials of one array run at once."""
    srun_args: tuple[str, ...] = ()
    """Passes further arguments to `srun`."""
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    """Passes further options to `sbatch`."""
    partition: str | None = None
    """Names the partition to submit to."""
    account: str | None = None
    """Names the account that is charged."""
    qos: str | None = None
    """Names the quality of service."""
    constraint: str | None = None
    """Names features that the nodes must have."""
    exclude: str | None = None
    """Names nodes to avoid."""
    nodelist: str | None = None
    """Names nodes to use."""
    gres: str | None = None
    """Asks for generic resources per node, as in `gpu:h100:8`."""
    comment: str | None = None
    """Adds a note to SLURM's records."""
    mem_per_gpu: str | None = None
    """Sets the memory per GPU, as in `64G`."""
    mem_per_cpu: str | None = None
    """Sets the memory per core, as in `4G`."""

    set_elsewhere: ClassVar[dict[str, str]] = {
        "nodes": "backend.nodes",
        "tasks_per_node": "backend.devices",
        "gpus_per_node": "backend.devices",
        "gpus_per_task": "backend.devices",
        "submitit_folder": "run.root",
    }

    def __post_init__(self) -> None:
        if (self.signal_delay_s or 0) >= 60 * self.timeout_min:
            raise SettingError(
                f"signal_delay_s={self.signal_delay_s} leaves no time to train within "
                f"timeout_min={self.timeout_min}. Lower the first or raise the second."
            )
        for key, value in (asdict(self) | self.additional_parameters).items():
            if isinstance(value, str) and "\n" in key + value:
                raise SettingError(f"{key} has a line break, which a batch script cannot hold.")

    def wants_gpus(self, backend: BackendConfig) -> bool:
        if self.gpus is not None:
            return self.gpus
        return backend.accelerator == "gpu" or (backend.accelerator == "auto" and slurm.has_gpus())

    def for_submitit(self, backend: BackendConfig, gpus: bool) -> dict[str, Any]:
        """Returns a job's parameters, with only the cores and memory that were set outright."""
        ours = ("detach", "max_num_timeout", "gpus", "timeout_min", "mem_gb", "name")
        given = {key: value for key, value in asdict(self).items() if value and key not in ours}
        more = {key.replace("_", "-"): value for key, value in self.additional_parameters.items()}
        counted = self.gres or "gpu" in str(more.get("gres")) or _GPU_OPTIONS.intersection(more)
        return given | {
            "time": self.timeout_min,
            "signal_delay_s": self.signal_delay_s or min(120, 20 * self.timeout_min),
            "nodes": backend.nodes,
            "ntasks_per_node": backend.processes_per_node,
            "gpus_per_node": backend.devices if gpus and not counted else None,
            "mem": None if self.mem_gb is None else f"{round(self.mem_gb * 1024)}M",
            "setup": list(self.setup),
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **self.additional_parameters},
            "srun_args": ["--kill-on-bad-exit=1", *self.srun_args],
        }


def check_cluster(folder: Path) -> None:
    """Raises `UsageError` unless jobs that log in `folder` can be submitted from here."""
    if missing := [each for each in ("sbatch", "srun", "squeue") if not shutil.which(each)]:
        raise UsageError(
            f"hydra/launcher=slurm needs {missing[0]}, which is not on the PATH. Submit from "
            "a cluster's login node, or leave the launcher out to run on this machine."
        )
    if re.search(r"[%\\\n]", str(folder)):
        raise UsageError(f"SLURM cannot log in {folder}. Choose a run.root without % or \\.")


def sbatch(specs: Sequence[ProcessSpec], parameters: dict[str, Any], logs: Path) -> list[str]:
    """Submits a job for each process, as one array, and returns their ids."""
    import submitit

    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(**parameters)
    commands = [spec.command() for spec in specs]
    try:
        jobs: list[Any] = executor.map_array(os.execv, [each[0] for each in commands], commands)
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"SLURM refused the job: {str(error).strip()}") from None
    return [job.job_id for job in jobs]


class SlurmExecutor:
    at_once = 1

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings, self.detached = settings, settings.detach
        self._jobs: dict[RunFolder, str] = {}
        self._began = time.monotonic()
        self._logs: Path | None = None
        self._queue: dict[str, str] | None = None
        self._resources, self._memory = Resources(), HostMemory()

    @property
    def poll_seconds(self) -> float:
        return min(30.0, 1 + (time.monotonic() - self._began) / 60)

    def check(self, trials: Sequence[Trial], folder: Path) -> None:
        check_cluster(folder)
        self._logs = folder / "slurm"

    def submit(self, trials: Sequence[Trial], folder: Path, import_path: list[str]) -> None:
        for array, wanted in self._arrays(trials):
            for trial, job in zip(array, self._sbatch(array, wanted, import_path), strict=True):
                self._jobs[trial.run] = job
                # A job that has already taken the lock records its own id.
                with (
                    contextlib.suppress(Busy),
                    Lock(trial.run.path, patience=0),
                    trial.run.editing() as state,
                ):
                    state.job = job
                terminal.say(f"Queued job {job}: {trial.run}")

    def scripts(self, trials: Sequence[Trial], folder: Path) -> list[str]:
        """Returns what `submit` would hand to `sbatch`. It needs no cluster, and writes nothing."""
        if self._settings.gpus is None and any(
            t.config.backend.accelerator == "auto" for t in trials
        ):
            try:
                slurm.has_gpus()
            except RunError:
                terminal.warn("No cluster answers here, so it is taken to have GPUs.")
                self._settings = replace(self._settings, gpus=True)
        logs, scripts = folder / "slurm", []
        command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(logs)])
        for array, wanted in self._arrays(trials):
            count = len(array) if len(array) > 1 else None
            scripts.append(batch_script(command, logs, **wanted, map_count=count))
            self._jobs |= {t.run: f"JOB_OF_{t.config.run.experiment}" for t in array}
        return scripts

    def _arrays(self, trials: Sequence[Trial]) -> Iterator[tuple[list[Trial], dict[str, Any]]]:
        """Groups trials that ask for the same resources into arrays, each after those it needs."""
        waiting = list(trials)
        self._memory.expect(trials)
        while waiting:
            wanted, unsent = self._parameters(waiting[0]), {trial.run for trial in waiting}
            ready = [t for t in waiting if unsent.isdisjoint(need.run for need in t.needs)]
            array = [trial for trial in ready if self._parameters(trial) == wanted][:1000]
            yield array, wanted
            waiting = [trial for trial in waiting if trial not in array]

    def follow(self, trial: Trial) -> bool:
        if self._queue is None:
            self._queue = slurm.queued_jobs()
        if trial.run.exists() and (job := trial.run.state().job) and job in self._queue:
            self._jobs[trial.run] = job
        elif trial.run not in self._jobs and live_owner(trial.run.path):
            raise UsageError(f"{trial.run} is running outside SLURM. Wait for it, or cancel it.")
        return trial.run in self._jobs

    def active(self) -> set[RunFolder]:
        try:
            self._queue = slurm.queued_jobs()
        except RunError as error:
            terminal.warn(f"{error} Trying again.")
            return set(self._jobs)
        for run, job in list(self._jobs.items()):
            if job not in self._queue:
                del self._jobs[run]
                if run.state().active:
                    logs = terminal.pasteable(self._logs or run.logs)
                    lifecycle.fail(run, f"Job {job} ended without a result. See {logs}")
        return set(self._jobs)

    def stop(self, run: RunFolder) -> None:
        if run in self._jobs:
            slurm.cancel([self._jobs[run]])

    def interrupt(self, number: int) -> bool:
        return False

    def _parameters(self, trial: Trial) -> dict[str, Any]:
        backend, workers = trial.config.backend, expected_workers(trial.config.dataset)
        gpus = self._settings.wants_gpus(backend)
        parameters = self._resources.complete(
            self._settings.for_submitit(backend, gpus),
            backend,
            workers,
            lambda: self._memory.of(trial, gpus),
        )
        parameters["job_name"] = self._settings.name or trial.config.run.experiment
        if after := [self._jobs[need.run] for need in trial.needs if need.run in self._jobs]:
            parameters["dependency"] = ":".join(["afterok", *after])
            parameters["additional_parameters"]["kill-on-invalid-dep"] = "yes"
        return parameters

    def _sbatch(
        self, trials: list[Trial], parameters: dict[str, Any], path: list[str]
    ) -> list[str]:
        arguments = {"max_restarts": self._settings.max_num_timeout}
        specs = [ProcessSpec(name_of(slurm_job), str(t.run.path), arguments, path) for t in trials]
        return sbatch(specs, parameters, self._logs or Path())
