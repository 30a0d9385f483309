"""Runs trials on this machine, each in fresh processes."""

import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinstep import terminal
from twinstep.contracts.settings import Positive
from twinstep.host import slurm
from twinstep.host.gpus import visible_gpus
from twinstep.jobs.background import local_job
from twinstep.jobs.trials import Trial, label
from twinstep.launch import world
from twinstep.launch.process import ProcessSpec, name_of, thread_share
from twinstep.launch.supervisor import describe_exit
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import live_owner


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    jobs: Positive = 1
    """Sets how many trials run at once. The GPUs are divided among them."""


class LocalExecutor:
    detached = False
    poll_seconds = 0.1

    def __init__(self, settings: LocalSettings) -> None:
        self.at_once = settings.jobs
        self._waiting: dict[RunFolder, tuple[Trial, list[str]]] = {}
        self._running: dict[RunFolder, subprocess.Popen[bytes]] = {}
        self._elsewhere: set[RunFolder] = set()
        self._gpus_of: dict[RunFolder, list[str]] = {}

    def check(self, trials: Sequence[Trial], folder: Path) -> None:
        for trial in trials:
            world.check_one_machine(trial.config.backend)

    def submit(self, trials: Sequence[Trial], folder: Path, import_path: list[str]) -> None:
        self._waiting |= {trial.run: (trial, import_path) for trial in trials}

    def follow(self, trial: Trial) -> bool:
        if not self._is_ours(trial.run) and _runs_elsewhere(trial.run):
            self._elsewhere.add(trial.run)
        return self._is_ours(trial.run) or trial.run in self._elsewhere

    def active(self) -> set[RunFolder]:
        for run, process in list(self._running.items()):
            if (code := process.poll()) is not None:
                del self._running[run], self._gpus_of[run]
                if code and run.state().active:
                    lifecycle.fail(run, f"The trial {describe_exit(code)}")
        for trial, import_path in list(self._waiting.values()):
            if len(self._running) >= self.at_once:
                break
            if not any(self._is_ours(n.run) or n.run in self._elsewhere for n in trial.needs):
                self._start(trial, import_path)
        if not self._running:
            self._elsewhere = set(filter(_runs_elsewhere, self._elsewhere))
        return self._ours() | self._elsewhere

    def stop(self, run: RunFolder, number: int = signal.SIGTERM) -> None:
        if run in self._running:
            self._running[run].send_signal(number)
        elif self._waiting.pop(run, None):
            lifecycle.stop(run)

    def interrupt(self, number: int) -> bool:
        self._elsewhere.clear()
        for run in self._ours():
            self.stop(run, number)
        return True

    def _ours(self) -> set[RunFolder]:
        return set(self._waiting).union(self._running)

    def _is_ours(self, run: RunFolder) -> bool:
        return run in self._waiting or run in self._running

    def _start(self, trial: Trial, import_path: list[str]) -> None:
        if (gpus := self._free_gpus(trial)) is None:
            return
        del self._waiting[trial.run]
        if unmet := [need.run for need in trial.needs if need.run.state().status != "finished"]:
            lifecycle.fail(trial.run, f"It needs {unmet[0]}, which did not finish.")
            return
        if trial.run.state().status != "queued":
            return  # cancelled, or trained by another command, while it waited
        terminal.say(f"Starting {label(trial.varied) or trial.config.run.experiment}", style="bold")
        stdout = subprocess.DEVNULL if self.at_once > 1 else None
        spec = ProcessSpec(
            name_of(local_job), str(trial.run.path), path=import_path, parent=os.getpid()
        )
        env = thread_share(self.at_once * trial.config.backend.processes_per_node)
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        self._running[trial.run], self._gpus_of[trial.run] = spec.start(env, stdout=stdout), gpus

    def _free_gpus(self, trial: Trial) -> list[str] | None:
        """Returns the GPUs to give a trial, or None if it must wait for some."""
        backend = trial.config.backend
        if self.at_once == 1 or backend.accelerator == "cpu" or not visible_gpus():
            return []
        taken = {gpu for gpus in self._gpus_of.values() for gpu in gpus}
        free = [gpu for gpu in visible_gpus() if gpu not in taken]
        return free[: backend.devices] if len(free) >= backend.devices or not taken else None


def _runs_elsewhere(run: RunFolder) -> bool:
    job = run.exists() and run.state().job
    return bool((job and job in slurm.queued_jobs()) or live_owner(run.path))
