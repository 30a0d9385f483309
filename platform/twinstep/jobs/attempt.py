"""Makes one attempt at training a queued run, and records its failure if it fails."""

from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.experiment import runner
from twinstep.experiment.stages import Experiment
from twinstep.launch import failures
from twinstep.launch.failures import Failure
from twinstep.launch.rank import run_rank
from twinstep.launch.supervisor import run_on_ranks
from twinstep.report.page import write_own_report
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Lock


def train(config: Config, run: RunFolder, world: World, backend: Backend, signals: Signals) -> bool:
    """Trains on one rank, and reports a complete run. It is the `Task` of a training run."""
    state = run.state()
    experiment = Experiment(config, world, backend, state.kept_lengths, state.format_version)
    complete = runner.train(experiment, run, signals)
    if complete and world.rank == 0:
        write_own_report([run], run.path)
    return complete


def attempt(run: RunFolder, processes: int, signals: Signals, lock: Lock) -> int:
    """Trains on ranks that this process starts, and returns the exit status."""
    failures.clear_notes(run)
    outcome = run_on_ranks(train, run, processes, signals, [lock.descriptor])
    failures.clear_notes(run)
    return conclude(run, outcome)


def attempt_among_peers(
    run: RunFolder, world: World, signals: Signals, backend: Backend | None = None
) -> int:
    """Trains as one of the ranks that srun or torchrun started, and returns the exit status.

    There is no supervisor, so each rank that fails records the earliest failure that it can see.
    """
    outcome = run_rank(train, run, world, signals, backend)
    if isinstance(outcome, Failure) and (first := failures.first_noted(run) or outcome) != outcome:
        lifecycle.fail(run, first.message)
        return first.status
    return conclude(run, outcome)


def conclude(run: RunFolder, outcome: int | Failure) -> int:
    if isinstance(outcome, Failure):
        lifecycle.fail(run, outcome.message)
        outcome.show()
        return outcome.status
    return outcome
