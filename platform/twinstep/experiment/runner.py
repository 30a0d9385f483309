"""Hands an experiment's stages to the loop, on one rank."""

import functools
from typing import Any

from twinstep import terminal
from twinstep.config.serialization import to_dict
from twinstep.contracts.data import Stream
from twinstep.contracts.events import Ending
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.signals import Signals
from twinstep.data.buckets import buckets_of
from twinstep.experiment import attempt_log, checks
from twinstep.experiment.feeding import training_stream
from twinstep.experiment.held_out import warn_of_test_data
from twinstep.experiment.stages import Experiment
from twinstep.results.closing import show_result
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.exports import export_checkpoint
from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import warn_of_lost_rows
from twinstep.runs.storage import check_writable
from twinstep.schedule.display import show_schedule
from twinstep.steering.decision_log import DecisionLog
from twinstep.steering.dispatch import Callbacks
from twinstep.steering.steering import Steering
from twinstep.training import overview, resume, stored_optimizers
from twinstep.training.evaluations import Evaluations
from twinstep.training.hooked_loop import HookedLoop
from twinstep.training.loop import Loop
from twinstep.training.monitor import Monitor
from twinstep.training.profiling import Profiler
from twinstep.training.reporter import MainReporter, Reporter
from twinstep.training.resume import Start
from twinstep.training.saver import Saver
from twinstep.training.throughput import Throughput
from twinstep.training.utilisation import IdealTime, peak_flops
from twinstep.training.watched_metrics import check_watched_metrics


def train(experiment: Experiment, run: RunFolder, signals: Signals) -> bool:
    """Makes one attempt. Returns whether it got to the end or to `run.stop_at`."""
    experiment.folder = run.path
    start, decisions = _load_state(experiment, run)
    with training_stream(experiment, start) as stream:
        loop = _build_loop(experiment, run, signals, start, decisions, stream)
        return _fit(experiment, run, loop, stream)


def _fit(experiment: Experiment, run: RunFolder, loop: Loop, stream: Stream) -> bool:
    leads, signals = experiment.world.rank == 0, loop.signals
    ending: Ending = "failed"
    try:
        with loop.profiler:
            complete = loop.fit(stream)
        signals.pulse.saving = True
        if leads:
            _export_and_clear_up(FolderStore(run, experiment.world), run, loop.step, complete)
        ending = "interrupted" if not complete else "finished" if loop.is_finished else "stopped"
    finally:
        loop.reporter.close(ending, loop.step, loop.monitor.unlogged())
        loop.steering.ended(loop.step, ending)
    if leads:
        show_result(run)
    return complete


def _export_and_clear_up(store: FolderStore, run: RunFolder, step: int, complete: bool) -> None:
    if complete:
        export_checkpoint(store.for_export(step), run.export)
    # This waits until the end, as another rank may begin a save while this one publishes.
    store.clear_staging()


def _build_loop(
    experiment: Experiment,
    run: RunFolder,
    signals: Signals,
    start: Start,
    decisions: DecisionLog,
    stream: Stream,
) -> Loop:
    config, world, backend = experiment.sized_config, experiment.world, experiment.backend
    model, timeline, hooks = experiment.model, experiment.timeline, experiment.trainer.hooks

    def should_stop() -> bool:
        signals.pulse.beat()
        # Hooks change the state as they evaluate, and no checkpoint may hold half of that.
        return not hooks and any(backend.gather(bool(signals.received)))

    evaluation = experiment.evaluation(timeline.at(start.step), should_stop)
    if world.rank == 0:
        warn_of_test_data(config, experiment.data)
    unstoppable = experiment.evaluation(evaluation.plan)
    check_watched_metrics(unstoppable, timeline, run.state().metrics)
    has_step = not isinstance(model, HookedModel) or model.has("validation_step")
    evaluations = Evaluations(evaluation) if experiment.data.val and has_step else None
    if evaluations:
        Evaluations(unstoppable, evaluators=False).check_sets(evaluation.plan)
    ahead = range(start.step + 1, timeline.steps + 1)
    profiler = Profiler(config.log.profile, ahead, backend, run.path, world.rank)

    # Nothing in the folder has changed so far, so a refusal above loses nothing.
    backend.gather(None)
    reporter, callbacks = Reporter(), None
    if world.rank == 0:
        _begin(experiment, run, start)
        callbacks = _start_callbacks(experiment, run, start, evaluations)
        reporter = MainReporter(config, run, start.step, timeline, decisions)
    backend.gather(None)
    last_evaluated = start.steering.get("last_evaluated", 0)
    steering = Steering(decisions, callbacks, experiment.gather, last_evaluated)

    saver = Saver(
        config.checkpoint,
        FolderStore(run, world),
        experiment.trainer,
        reporter,
        contents=functools.partial(_manifest_contents, experiment, stream, steering),
        timeline=timeline,
        start=start.step,
    )
    monitor = Monitor(
        config,
        timeline,
        reporter,
        on_step=steering.stepped,
        summarise=experiment.model.summarise,
        metric_state=start.metric_state,
        steps_per_epoch=experiment.steps_per_epoch,
        alone=world.size == 1,
        throughput=_throughput(experiment),
    )
    return (functools.partial(HookedLoop, hooks=hooks) if hooks else Loop)(
        config=config,
        timeline=timeline,
        intervals=checks.intervals(config, timeline),
        backend=backend,
        trainer=experiment.trainer,
        evaluations=evaluations,
        monitor=monitor,
        saver=saver,
        reporter=reporter,
        steering=steering,
        signals=signals,
        profiler=profiler,
        step=start.step,
    )


def _load_state(experiment: Experiment, run: RunFolder) -> tuple[Start, DecisionLog]:
    """Loads the run's newest whole checkpoint, or else the initial state."""
    # In this order, a mistake in the data or the schedule is found before the model is built.
    if folder := experiment.config.checkpoint.dir:
        check_writable(folder)
    _ = experiment.steps_per_epoch
    decisions = DecisionLog(experiment.config, experiment.timeline)
    module_spec, optimization = experiment.module_spec, experiment.optimization
    if checkpoint := resume.find_checkpoint(run, experiment.world, experiment.backend.gather):
        start = resume.restored_state(checkpoint, experiment.config, module_spec, optimization)
        decisions.restore(start.steering.get("decisions", ()))
        attempt_log.check_continuable(experiment, run, start.step)
    else:
        start = Start(0, experiment.initial_state())
    experiment.load(start.state)
    return start, decisions


def _begin(experiment: Experiment, run: RunFolder, start: Start) -> None:
    config, timeline, step = experiment.sized_config, experiment.timeline, start.step
    overview.show_setup(config, experiment.backend, experiment.module_spec, experiment.optimization)
    overview.warn_of_accumulation(config, experiment.model)
    overview.show_replaced_batch_size(config, experiment.data.train)
    show_schedule(timeline, config.schedule)
    terminal.say(f"Continuing {run} from step {step}" if step else f"Folder: {run}")
    warn_of_lost_rows(run.metrics_file, start.logged_until)
    resume.set_aside_later_steps(run, step)
    attempt_log.record_start(experiment, run, step)


def _start_callbacks(
    experiment: Experiment, run: RunFolder, start: Start, evaluations: Evaluations | None
) -> Callbacks:
    from_test_split = evaluations.from_test_split if evaluations else lambda _: False
    parts = experiment.config, experiment.timeline, experiment.model.summarise, from_test_split
    callbacks = Callbacks(*parts)
    callbacks.start(start.step, run.path, start.steering.get("callbacks", {}))
    return callbacks


def _throughput(experiment: Experiment) -> Throughput:
    config, backend = experiment.sized_config, experiment.backend
    optimization = experiment.optimization
    peak = config.log.peak_flops or peak_flops(backend.device_name, config.backend.precision)
    ideal = None
    if peak and experiment.world.rank == 0 and not experiment.trainer.hooks:
        ideal = IdealTime(config, experiment.for_data, experiment.facts, optimization, peak)
    buckets = buckets_of(experiment.data.train)
    programs = len(set(optimization.stages.values())) * (len(buckets.members) if buckets else 1)
    return Throughput(config, programs, experiment.trainer.compilations, backend.peak_memory, ideal)


def _manifest_contents(
    experiment: Experiment, stream: Stream, steering: Steering, step: int
) -> dict[str, Any]:
    """Describes a checkpoint. Its `card` becomes an export's `model.json`."""
    config, plan = experiment.config, experiment.timeline.at(step - 1)
    model, dataset = to_dict(config.model), to_dict(config.dataset)
    hooks, position = experiment.trainer.hooks, stream.position()
    return {
        **({"position": position} if position else {}),
        **({"steering": saved} if (saved := steering.snapshot()) else {}),
        "backend": config.backend.name,
        **stored_optimizers.manifest_entries(experiment.optimization),
        "card": {
            "model": {k: v for k, v in model.items() if k not in experiment.model.start_only},
            "facts": dict(experiment.facts),
            "knobs": plan.knobs,
            "active": list(plan.phase.active),
            "ema_decay": config.optimizer.ema,
            "precision": config.backend.precision,
            "seed": config.seed,
            "data_seed": experiment.data_seed,
            "dataset": {k: v for k, v in dataset.items() if k != "workers"},
            **({"hooks": hooks.card()} if hooks else {}),
        },
    }
