"""Shortens a config under `debug=fast` to a few batches of everything."""

from dataclasses import replace

from twinstep.config.curves import Curve
from twinstep.config.evaluation import EvalConfig
from twinstep.config.lengths import REST, Length
from twinstep.config.schema import Config, PhaseConfig, ScheduleConfig

_STEPS_A_PHASE, _EVAL_BATCHES = 3, 2
_USUAL_BATCH_SIZE = 32
"""Stands in for a `DataLoader`'s own, which is not known before the data is opened."""


def shortened_if_fast(config: Config) -> Config:
    """Returns the config that `debug=fast` trains. Shortening it again changes nothing."""
    if config.debug != "fast":
        return config
    schedule = _schedule(config.schedule)
    steps, profile = int(schedule.steps.amount), config.log.profile
    if profile and profile[1] > steps:
        profile = (steps, steps)
    return replace(
        config,
        schedule=schedule,
        log=replace(config.log, every=1, profile=profile),
        eval=_evaluation(config, schedule.steps),
        checkpoint=replace(config.checkpoint, every=None),
    )


def _schedule(schedule: ScheduleConfig) -> ScheduleConfig:
    phases = {name: _phase(phase) for name, phase in schedule.phases.items()}
    steps = sum(phase.length.amount for phase in phases.values()) or _STEPS_A_PHASE
    return replace(schedule, steps=Length(steps, "steps"), phases=phases, rounding="nearest")


def _phase(phase: PhaseConfig) -> PhaseConfig:
    is_off = phase.length != REST and not phase.length.amount
    knobs = {k: _curve(v) if isinstance(v, Curve) else v for k, v in phase.knobs.items()}
    return replace(phase, length=Length(0 if is_off else _STEPS_A_PHASE, "steps"), knobs=knobs)


def _curve(curve: Curve) -> Curve:
    over = REST if curve.over == REST else None
    return replace(curve, over=over, every=curve.every and Length(1, "steps"))


def _evaluation(config: Config, run_length: Length) -> EvalConfig:
    settings = config.eval
    microbatch = config.schedule.batch_size // config.backend.microbatches
    most = _EVAL_BATCHES * (settings.batch_size or microbatch or _USUAL_BATCH_SIZE)
    return replace(
        settings,
        every=settings.every and run_length,
        samples=min(settings.samples or most, most),
        quick_every=settings.quick_every and run_length,
        quick_samples=min(settings.quick_samples, most),
        sets={
            name: replace(each, samples=each.samples and min(each.samples, most))
            for name, each in settings.sets.items()
        },
    )
