"""Works out what `plan` says of one trial, as JSON. None stands for what cannot be known here."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.config.schema import Config
from twinstep.config.serialization import flatten, to_dict
from twinstep.contracts.step import Phase
from twinstep.errors import UsageError
from twinstep.experiment.checks import intervals
from twinstep.experiment.needs import NEEDS, with_exports
from twinstep.jobs.trials import Trial
from twinstep.planning import memory
from twinstep.planning.assumptions import Assumed, Unknown, blank_keys
from twinstep.planning.cards import Card
from twinstep.planning.compiled import check_compilable, compiled_step
from twinstep.planning.fitting import fit
from twinstep.planning.measuring import measure
from twinstep.planning.run_status import run_status
from twinstep.runs import continuation
from twinstep.runs.weights import check_location
from twinstep.schedule.timeline import Timeline
from twinstep.training import overview

_SAMPLES = 17
"""Sets how many points of each knob's curve are taken in each phase."""


def dry_run(
    trial: Trial,
    declared_only: bool = False,
    compile: bool = False,
    card: Card | None = None,
    timed: bool = False,
) -> dict[str, Any]:
    run = _DryRun(trial, declared_only)
    if compile:
        check_compilable(run.experiment)
    plan = run.make()
    if (compile or card) and not (plan["memory"] and plan["memory"]["peak"]):
        flag = "--compile" if compile else "--device"
        raise UsageError(f"{flag} cannot be answered. {' '.join(plan['unknown'])}")
    return plan | {
        "compiled": compiled_step(run.experiment) if compile else None,
        "device": card and fit(run.experiment, card),
        "measured": measure(run.experiment) if timed else None,
    }


class _DryRun:
    def __init__(self, trial: Trial, declared_only: bool) -> None:
        self._trial = trial
        config = with_exports(to_dict(trial.config), only_existing=True)
        kept = continuation.kept_lengths(trial.config, trial.run) if trial.run.exists() else {}
        self.experiment = Assumed(config, declared_only, kept)
        self._config = self.experiment.config
        self._unknown: list[str] = []

    def make(self) -> dict[str, Any]:
        config, settings, experiment = self._config, self._config.backend, self.experiment
        overview.warn_of_accumulation(config, experiment.model)
        exact, timeline = self._lay_out_timeline(), experiment.timeline
        epoch = experiment.steps_per_epoch if experiment.examples else None
        plan: dict[str, Any] = {
            "experiment": config.run.experiment,
            "run": run_status(self._trial),
            "needs": [
                {"experiment": need.config.run.experiment, **run_status(need)}
                for need in self._trial.needs
            ],
            "backend": {
                **{k: getattr(settings, k) for k in ("name", "nodes", "devices", "sharding")},
                **dict(zip(("replicas", "shards"), settings.mesh, strict=True)),
                **{k: getattr(settings, k) for k in ("precision", "microbatches")},
            },
            "data": {"examples": experiment.examples, "absent": experiment.absence},
            "batch_size": config.schedule.batch_size,
            "length": str(config.schedule.steps),
            "steps": timeline.steps if exact else None,
            "steps_per_epoch": epoch,
            "epochs": timeline.steps / epoch if epoch else None,
            "phases": [_phase(config, timeline, each, exact) for each in timeline.possible_phases],
            **dict.fromkeys(("parameters", "memory", "checkpoint_bytes", "export_bytes")),
            **dict.fromkeys(("flops_per_step", "flops")),
            "unknown": self._unknown,
        }
        with self._unless_unknown():
            self._add_model(plan, timeline)
        if config.init_from and not plan["run"]["step"] and not self._awaited("init_from"):
            try:
                check_location(config.init_from, "init_from")
            except UsageError as error:
                self._unknown.append(f"The initial weights cannot be checked: {error}")
        return plan

    def _lay_out_timeline(self) -> bool:
        """Returns whether the timeline is exact. If not, it has the right phases and no more."""
        with self._unless_unknown():
            timeline = self.experiment.timeline
            with contextlib.suppress(Unknown):
                intervals(self._config, timeline)
            return True
        self.experiment.guess_timeline()
        return False

    def _add_model(self, plan: dict[str, Any], timeline: Timeline) -> None:
        config, settings = self._config, self._config.backend
        # The model may fail because an input is absent, which is not a mistake in the config.
        with self._as_unknown_if_lacking():
            cost_model = self.experiment.cost_model
        optimization, shapes = self.experiment.optimization, cost_model.module_spec.parameters
        _, whole = memory.state_sizes(config, cost_model, optimization)
        plan["parameters"] = memory.count_parameters(cost_model.module_spec, optimization)
        plan["checkpoint_bytes"] = whole.total() - whole["fixed"]
        plan["export_bytes"] = whole["weights"] * (2 if whole["ema"] else 1)
        plan["memory"] = {**memory.device_memory(self.experiment), "working": None, "peak": None}
        for row, phase in zip(plan["phases"], timeline.possible_phases, strict=True):
            names = optimization.trained_in(optimization.stages[phase.name])
            row["trained"] = sum(math.prod(shapes[name]) for name in names)

        costs = self.experiment.costs
        for row in plan["phases"]:
            row["flops_per_step"] = costs[row["name"]].flops * settings.microbatches
        plan["flops_per_step"] = max(row["flops_per_step"] for row in plan["phases"])
        if plan["steps"]:
            plan["flops"] = sum(r["flops_per_step"] * r["steps"] for r in plan["phases"])
        plan["memory"]["working"] = memory.working_memory(self.experiment)
        plan["memory"]["peak"] = memory.peak_memory(self.experiment)

    def _awaited(self, prefix: str) -> bool:
        """Says whether a setting is a path that is not given, or an unfinished need's export."""
        values = flatten(to_dict(self._config))
        keys = [*blank_keys(self._config), *(k for k, v in values.items() if NEEDS in str(v))]
        return any(key.startswith(prefix) for key in keys)

    @contextlib.contextmanager
    def _as_unknown_if_lacking(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            paths = [v for v in self._config.model.settings.values() if isinstance(v, str)]
            absent = any(p.startswith("/") and not Path(p).exists() for p in paths)
            if not (self.experiment.absence or absent or self._awaited("model.")):
                raise
            raise Unknown(f"The model cannot be built from what is here: {error}") from None

    @contextlib.contextmanager
    def _unless_unknown(self) -> Iterator[None]:
        try:
            yield
        except Unknown as error:
            self._unknown.append(str(error))


def _phase(config: Config, timeline: Timeline, phase: Phase, exact: bool) -> dict[str, Any]:
    knobs = dict.fromkeys(timeline.rates(config.optimizer.rules) + timeline.scheduled)
    steps = np.unique(np.linspace(phase.start, phase.end - 1, _SAMPLES).round().astype(int))
    plans = [timeline.at(step) for step in steps.tolist() if phase.end > phase.start]
    written = config.schedule.phases.get(phase.name)
    return {
        "name": phase.name,
        "length": str(written.length) if written else "rest",
        "start": phase.start if exact else None,
        "steps": phase.end - phase.start if exact else None,
        "until": str(written.until) if written and written.until else None,
        "freeze": [*config.schedule.freeze, *phase.freeze],
        "updates": list(phase.active),
        "curves": {knob: [[p.step, p.knobs[knob]] for p in plans] for knob in knobs if exact},
        "trained": None,
        "flops_per_step": None,
    }
