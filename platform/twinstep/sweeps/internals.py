"""Holds every use of submitit's and Optuna's private API. `pyproject.toml` bounds the versions."""

from pathlib import Path
from typing import Any


def batch_script(command: str, logs: Path, **parameters: Any) -> str:
    """Returns the text that submitit would submit. Its public API needs `srun` on the PATH."""
    from submitit.slurm.slurm import _make_sbatch_string

    return str(_make_sbatch_string(command, logs, **parameters))


def running_trial(study: Any, record: Any) -> Any:
    """Returns a handle on a trial. Optuna gives one only to the process that asked for it."""
    import optuna

    return optuna.trial.Trial(study, record._trial_id)
