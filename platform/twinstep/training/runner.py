"""Wires a config's parts together, on one rank, and hands them to the loop."""

import functools
from typing import Any

from twinstep import terminal
from twinstep.config.checks import intervals, make_timeline
from twinstep.config.schema import Config
from twinstep.config.writing import plain
from twinstep.data.batches import Share, TrainBatches, steps_per_epoch
from twinstep.data.buckets import buckets_of
from twinstep.data.dataset import Data
from twinstep.data.plain import as_dataset
from twinstep.data.prefetch import prefetched
from twinstep.errors import UsageError
from twinstep.launch.signals import Signals
from twinstep.launch.world import World
from twinstep.model.definition import Definition
from twinstep.model.plain import as_definition
from twinstep.report.page import write_own_report
from twinstep.runs import provenance
from twinstep.runs.checkpoints import CheckpointStore
from twinstep.runs.exports import export_checkpoint
from twinstep.runs.folder import RunFolder
from twinstep.schedule.timeline import Timeline
from twinstep.training import overview, start
from twinstep.training.backend import Backend, Trainer
from twinstep.training.evaluation import Evaluation, Evaluations
from twinstep.training.loop import Loop
from twinstep.training.monitor import Monitor
from twinstep.training.pace import Pace
from twinstep.training.profiling import Profiler
from twinstep.training.recipe import Recipe, make_recipe
from twinstep.training.reporter import Reporter, Writer
from twinstep.training.saver import Saver
from twinstep.training.utilisation import IdealTime, peak_flops


def train(config: Config, run: RunFolder, world: World, backend: Backend, signals: Signals) -> bool:
    """One attempt. Returns whether it ran to the end or to `run.stop_at`."""
    summary = run.summary()
    definition, data = as_definition(config.model), as_dataset(config.dataset).open()
    definition.check(data.facts)
    data = definition.prepare_data(data, config.backend.name)
    epoch = steps_per_epoch(data.train, config.schedule.batch_size)
    timeline = make_timeline(config, definition, lambda: data, summary["kept_lengths"])
    trainer = backend.trainer(config, definition, data.facts)
    recipe = make_recipe(config, definition, timeline, trainer.inventory)

    if checkpoint := start.find_checkpoint(run, world, backend.gather):
        origin = start.resumed(checkpoint, config, start.stored_shapes(trainer.inventory, recipe))
        _check_continuable(config, summary, data, timeline, origin.step)
    else:
        origin = start.fresh(config, definition, trainer.inventory, recipe)
    trainer.load(recipe, origin.state | start.fixed_state(definition, trainer.inventory, recipe))

    def should_stop() -> bool:
        return any(backend.gather(bool(signals.received)))

    plan = timeline.at(origin.step)
    evaluation = Evaluation(config, definition, data, trainer, world, plan, should_stop)
    evaluations = Evaluations(evaluation) if data.val else None
    ahead = range(origin.step + 1, timeline.steps + 1)
    profiler = Profiler(config.log.profile, ahead, backend, run.path, world.rank)

    # Nothing in the folder has changed so far, so a refusal above loses nothing.
    backend.gather(None)
    reporter = Reporter()
    if world.rank == 0:
        overview.show_setup(config, backend, trainer.inventory, recipe)
        overview.warn_of_accumulation(config, definition)
        overview.show_schedule(timeline)
        terminal.say(
            f"Continuing {run} from step {origin.step}" if checkpoint else f"Folder: {run}"
        )
        _begin(config, run, backend, data, timeline, origin.step, trainer.state_bytes())
        reporter = Writer(config, run, origin.step, timeline.steps)
    backend.gather(None)

    store = CheckpointStore(run)
    contents = functools.partial(_checkpoint_contents, config, definition, data, timeline)
    ends = [phase.end for phase in timeline.phases]
    saver = Saver(config.checkpoint, store, trainer, reporter, contents, ends, origin.step)
    pace = _pace(config, definition, data, recipe, backend, trainer, world)
    monitor = Monitor(
        config, timeline, reporter, definition.summarise, origin.tally, epoch, world.size == 1, pace
    )
    loop = Loop(
        config,
        timeline,
        intervals(config, timeline),
        backend,
        trainer,
        evaluations,
        monitor,
        saver,
        reporter,
        signals,
        profiler,
        origin.step,
    )
    share = Share(config.schedule.batch_size, world.rank, world.size, config.backend.microbatches)
    prepare = functools.partial(definition.prepare, mode="train")
    batches = TrainBatches(data.train, prepare, share, config.seed, timeline.steps)

    status = "failed"
    try:
        with prefetched(batches, origin.step, config.dataset.workers) as stream, profiler:
            complete = loop.fit(stream)
        if complete and world.rank == 0:
            export_checkpoint(store.all()[loop.step], run.export)
        at_the_end = "finished" if loop.step == timeline.steps else "stopped"
        status = at_the_end if complete else "interrupted"
    finally:
        reporter.close(status, loop.step, monitor.unlogged())
    if world.rank == 0:
        overview.show_result(run)
        if complete:
            write_own_report([run], run.path)
    return complete


def _pace(
    config: Config,
    definition: Definition,
    data: Data,
    recipe: Recipe,
    backend: Backend,
    trainer: Trainer,
    world: World,
) -> Pace:
    peak = config.log.peak_flops or peak_flops(backend.device_name, config.backend.precision)
    ideal = None
    if peak and world.rank == 0:
        ideal = IdealTime(config, definition, data.facts, recipe, peak)
    buckets = buckets_of(data.train)
    programs = len(set(recipe.stages.values())) * (len(buckets.members) if buckets else 1)
    return Pace(config, programs, trainer.compilations, backend.peak_memory, ideal)


def _check_continuable(
    config: Config, summary: dict[str, Any], data: Data, timeline: Timeline, step: int
) -> None:
    if step > timeline.steps:
        raise UsageError(
            f"schedule.steps={timeline.steps} is less than the {step} already made. "
            "To go back, add run.resume_from=STEP."
        )
    before, now = summary["data"], _describe(data)
    if before != now and not config.run.accept_changes:
        raise UsageError(
            f"The data has changed since this run began: it was {before}, and is {now}. To "
            "continue all the same, name the run with run.dir= and add run.accept_changes=true. "
            "To start anew, add run.fresh=true."
        )


def _describe(data: Data) -> str:
    return f"{len(data.train)} training examples with fingerprint {data.fingerprint}"


def _begin(
    config: Config,
    run: RunFolder,
    backend: Backend,
    data: Data,
    timeline: Timeline,
    step: int,
    state_bytes: int,
) -> None:
    start.clear_the_way(run, step)
    summary = run.summary()
    changes, changed_source = summary["changes"], set(summary["changed_source"])
    if step and summary["data"] != _describe(data):
        differences = {"data": [summary["data"], _describe(data)]}
        changes.append({"step": step, "time": provenance.now(), "differences": differences})
    if step:
        changed_source.update(provenance.warn_of_changed_source(run, summary))
    attempt = summary["request"] | {
        "time": provenance.now(),
        "first_step": step,
        "job": summary["job"],
        "source": provenance.store_source(run),
        "versions": provenance.versions(),
        "devices": [backend.device_name] * config.backend.total_devices,
        "state_bytes_per_device": state_bytes,
        "backend": plain(config.backend),
        "workers": config.dataset.workers,
        **{key: plain(getattr(config, key)) for key in ("log", "eval", "checkpoint", "tracker")},
    }
    run.update(
        status="running",
        steps=timeline.steps,
        data=_describe(data),
        phases={phase.name: [phase.start, phase.end] for phase in timeline.phases},
        changes=changes,
        changed_source=sorted(changed_source),
        attempts=[*summary["attempts"], attempt],
    )


def _checkpoint_contents(
    config: Config, definition: Definition, data: Data, timeline: Timeline, step: int
) -> dict[str, Any]:
    plan, model = timeline.at(step - 1), plain(config.model)
    return {
        "backend": config.backend.name,
        "optimizers": {name: rule.name for name, rule in config.optimizer.rules.items()},
        "card": {
            "model": {k: v for k, v in model.items() if k not in definition.start_only},
            "facts": dict(data.facts),
            "knobs": plan.knobs,
            "active": list(plan.phase.active),
            "ema_decay": config.optimizer.ema,
            "precision": config.backend.precision,
            "seed": config.seed,
            "dataset": {k: v for k, v in plain(config.dataset).items() if k != "workers"},
        },
    }
