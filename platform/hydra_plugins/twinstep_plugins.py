"""Gives Hydra thin launchers and sweepers, which hand the work to `twinstep.sweeps`.

Hydra accepts plugins only from this package. Every Hydra application imports this module, so it
imports Twinstep only when a plugin is used.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

if TYPE_CHECKING:
    from twinstep.sweeps.executor import Executor


class _Configured:
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config
        self._composer: Any = hydra_context.config_loader

    def _read(self, schema: type, key: str) -> Any:
        from twinstep.config.interpolation import resolved
        from twinstep.config.validation import from_dict

        values = resolved(self._config.hydra, key)
        return from_dict(schema, {name: values[name] for name in self._settings}, f"hydra.{key}")

    def _launcher(self) -> Any:
        return Plugins.instance().instantiate_launcher(self._context, self._task, self._config)


class _Launching(_Configured):
    def executor(self) -> "Executor":
        raise NotImplementedError

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from twinstep.sweeps.driver import run_grid
        from twinstep.sweeps.grid import make_trials

        executor = self.executor()
        trials = make_trials(self._composer, job_overrides)
        run_grid(trials, executor, self._composer.folders)
        return [JobReturn(working_dir=str(t.run.path), status=JobStatus.COMPLETED) for t in trials]


class LocalLauncher(_Launching, Launcher):
    def executor(self) -> "Executor":
        from twinstep.sweeps.local import LocalExecutor, LocalSettings

        return LocalExecutor(self._read(LocalSettings, "launcher"))


class SlurmLauncher(_Launching, Launcher):
    def executor(self) -> "Executor":
        from twinstep.sweeps.cluster import SlurmExecutor, SlurmSettings

        return SlurmExecutor(self._read(SlurmSettings, "launcher"))


class GridSweeper(_Configured, Sweeper):
    def sweep(self, arguments: list[str]) -> None:
        from twinstep.sweeps.grid import GridSettings, expand

        self._launcher().launch(expand(arguments, self._read(GridSettings, "sweeper")), 0)


class OptunaSweeper(_Configured, Sweeper):
    def sweep(self, arguments: list[str]) -> None:
        from twinstep.sweeps.search import Search, SearchSettings

        settings = self._read(SearchSettings, "sweeper")
        Search(settings, self._composer, self._launcher().executor(), arguments).run()
