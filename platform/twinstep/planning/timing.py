"""Times real training steps in fresh processes, which save, log and evaluate nothing."""

import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from twinstep.config.schema import Config
from twinstep.config.serialization import to_dict
from twinstep.contracts.backend import Backend
from twinstep.contracts.data import Stream
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.contracts.step import StepPlan
from twinstep.experiment.feeding import training_stream
from twinstep.experiment.stages import Experiment
from twinstep.host import files
from twinstep.launch.failures import Failure
from twinstep.launch.process import ProcessSpec, name_of
from twinstep.launch.rank import config_of
from twinstep.launch.supervisor import describe_exit, run_on_ranks
from twinstep.runs.folder import RunFolder
from twinstep.training.resume import Start

_RESULT = "timing.json"
_WARM_UP, _FEWEST, _MOST = 3, 5, 200
_SECONDS = 2.0
"""Sets for how long the steps of each kind are timed, within those numbers of them."""


@dataclass(frozen=True)
class Timing:
    seconds: float | None = None
    """Holds a step's median time, as a mean over the phases by their lengths."""
    spans_batch: bool = False
    """Says that the model has batch statistics or a loss which accumulation would change."""
    failure: str | None = None

    @property
    def lacks_memory(self) -> bool:
        return re.search(r"(out of|lack of|free) memory", self.failure or "") is not None


def time_steps(config: Config) -> Timing:
    with tempfile.TemporaryDirectory(prefix="twinstep-") as scratch:
        folder = RunFolder(Path(scratch))
        folder.store_config(to_dict(config))
        spec = ProcessSpec(name_of(timing_job), scratch, parent=os.getpid())
        process = spec.start(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            status = process.wait()
        finally:
            process.kill()
            process.wait()
        if not (result := folder.path / _RESULT).exists():
            return Timing(failure=f"The process {describe_exit(status)}")
        return Timing(**json.loads(result.read_text("utf-8")))


def timing_job(run: RunFolder, signals: Signals) -> int:
    outcome = run_on_ranks(time_rank, run, config_of(run).backend.processes_per_node, signals)
    if isinstance(outcome, Failure):
        files.write_json(run.path / _RESULT, asdict(Timing(failure=outcome.message)))
    return 0


def time_rank(
    config: Config, run: RunFolder, world: World, backend: Backend, signals: Signals
) -> bool:
    """Times each kind of step on the first batch. It is the `Task` of `plan --measure`."""
    experiment = Experiment(replace(config, debug="overfit"), world, backend)
    experiment.folder, timeline = run.path, experiment.timeline
    experiment.load(experiment.initial_state())
    by_stage: dict[object, float] = {}
    total = 0.0
    with training_stream(experiment, Start(0, {})) as stream:
        for phase in (each for each in timeline.possible_phases if each.end > each.start):
            if (stage := experiment.optimization.stages[phase.name]) not in by_stage:
                times = _step_times(experiment, stream, timeline.at(phase.start), signals)
                by_stage[stage] = _typical(times, backend, timeline.steps)
            total += by_stage[stage] * (phase.end - phase.start)
    spans_batch = bool(experiment.model.spans_batch or experiment.module_spec.statistics)
    if world.rank == 0:
        files.write_json(run.path / _RESULT, asdict(Timing(total / timeline.steps, spans_batch)))
    return True


def _typical(times: Iterator[float], backend: Backend, run_length: int) -> float:
    *_, warm = islice(times, _WARM_UP)
    most = min(_MOST, run_length - _WARM_UP)  # A module's scheduler may refuse to go further.
    steps = max(_FEWEST, min(most, int(_SECONDS / max(backend.gather(warm)))))
    return statistics.median(islice(times, steps))


def _step_times(
    experiment: Experiment, stream: Stream, plan: StepPlan, signals: Signals
) -> Iterator[float]:
    """Yields step after step's seconds. As in training, the host may run ahead of the device."""
    trainer, pending = experiment.trainer, None
    while True:
        batch = next(stream)
        started = time.perf_counter()
        if trainer.hooks:
            # No epoch ends, since the hooks and schedulers there may need an evaluation's metrics.
            trainer.hooks.begin_step(plan.step, replace(stream.place, epoch=0, last=False))
        earlier, pending = pending, trainer.step(batch, plan)
        if earlier:
            earlier()
        if trainer.hooks:
            trainer.hooks.end_step(last=False, log=False)
        signals.pulse.beat()
        yield time.perf_counter() - started
