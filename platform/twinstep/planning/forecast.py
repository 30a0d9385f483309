"""The plan of one trial, as plain data. None stands for what cannot be known here."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.config.checks import NEEDS, intervals, with_exports
from twinstep.config.schema import Config
from twinstep.config.writing import flatten, plain
from twinstep.data.dataset import Batch
from twinstep.errors import UsageError
from twinstep.model.plain import as_definition
from twinstep.planning.assumptions import Supply, Unknown, blank_keys
from twinstep.planning.memory import count_parameters, state_sizes
from twinstep.planning.sketch import Cost, Sketch
from twinstep.planning.standing import standing
from twinstep.runs import admission
from twinstep.runs.weights import check_location
from twinstep.schedule.timeline import Phase, Timeline, prefixed
from twinstep.sweeps.trials import Trial
from twinstep.training import overview
from twinstep.training.backend import backend_module
from twinstep.training.recipe import Recipe, make_recipe

_SAMPLES = 17
"""Points on each knob's curve in each phase."""


def forecast(trial: Trial, declared_only: bool = False) -> dict[str, Any]:
    return _Forecast(trial, declared_only).make()


class _Forecast:
    def __init__(self, trial: Trial, declared_only: bool) -> None:
        self._trial = trial
        self._config = config = with_exports(plain(trial.config), only_existing=True)
        self._definition = as_definition(config.model)
        self._supply = Supply.of(config, declared_only)
        self._unknown: list[str] = []

    def make(self) -> dict[str, Any]:
        config, settings, supply = self._config, self._config.backend, self._supply
        overview.warn_of_accumulation(config, self._definition)
        timeline, exact = self._timeline()
        epoch = supply.steps_per_epoch() if supply.examples else None
        plan: dict[str, Any] = {
            "experiment": config.run.experiment,
            "run": standing(self._trial),
            "needs": [
                {"experiment": need.config.run.experiment, **standing(need)}
                for need in self._trial.needs
            ],
            "backend": {
                **{k: getattr(settings, k) for k in ("name", "nodes", "devices", "sharding")},
                **dict(zip(("replicas", "shards"), settings.mesh, strict=True)),
                **{k: getattr(settings, k) for k in ("precision", "microbatches")},
            },
            "data": {"examples": supply.examples, "absent": supply.absence},
            "batch_size": config.schedule.batch_size,
            "length": str(config.schedule.steps),
            "steps": timeline.steps if exact else None,
            "steps_per_epoch": epoch,
            "epochs": timeline.steps / epoch if epoch else None,
            "phases": [_phase(config, timeline, phase, exact) for phase in timeline.phases],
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
                self._unknown.append(f"Whether the first weights fit: {error}")
        return plan

    def _timeline(self) -> tuple[Timeline, bool]:
        """Also says whether it is exact. If not, it has the right phases but made-up epochs."""
        config, run, knobs = self._config, self._trial.run, self._definition.knobs
        kept = admission.kept_lengths(self._trial.config, run) if run.exists() else {}

        def laid_out(epoch: Any) -> Timeline:
            return Timeline(config.schedule, config.optimizer, knobs, epoch, kept)

        with self._unless_unknown():
            timeline = laid_out(self._supply.steps_per_epoch)
            with contextlib.suppress(Unknown):
                intervals(config, timeline)
            return timeline, True
        return laid_out(lambda: 10**9 if config.schedule.steps.unit == "epochs" else 1), False

    def _add_model(self, plan: dict[str, Any], timeline: Timeline) -> None:
        config, settings = self._config, self._config.backend
        # The model may refuse for want of something absent, which is no fault of the config.
        with self._as_unknown_if_lacking():
            facts, batch = self._supply.outline(self._definition)
            sketch: Sketch = backend_module(settings.name, "sketch").Sketch(
                settings, self._definition, facts
            )
        recipe = make_recipe(config, self._definition, timeline, sketch.inventory)
        shapes, (held, whole) = sketch.inventory.parameters, state_sizes(config, sketch, recipe)
        state = held["weights"] + held["optimizer"] + held["ema"]
        plan["parameters"] = count_parameters(sketch.inventory, recipe)
        plan["checkpoint_bytes"] = whole.total() - whole["fixed"]
        plan["export_bytes"] = whole["weights"] * (2 if whole["ema"] else 1)
        memory: dict[str, Any]
        plan["memory"] = memory = {
            **{kind: held[kind] for kind in ("weights", "optimizer", "ema")},
            "state": state,
            "on_host": held["ema"] if settings.ema_on_cpu else 0,
            "fixed": held["fixed"],
            "gathered": sketch.gathered_bytes() if settings.total_devices > 1 else 0,
            "working": None,
            "peak": None,
        }
        for row, phase in zip(plan["phases"], timeline.phases, strict=True):
            names = (n for u in phase.active for n in recipe.trained(u, recipe.stages[phase.name]))
            row["trained"] = sum(math.prod(shapes[name]) for name in names)

        costs = self._costs(sketch, recipe, timeline, batch)
        for row in plan["phases"]:
            row["flops_per_step"] = costs[row["name"]].flops * settings.microbatches
        plan["flops_per_step"] = max(row["flops_per_step"] for row in plan["phases"])
        if plan["steps"]:
            plan["flops"] = sum(r["flops_per_step"] * r["steps"] for r in plan["phases"])
        memory["working"] = max(cost.working_bytes for cost in costs.values())
        beside = memory["fixed"] + memory["gathered"] + memory["working"]
        memory["peak"] = state - memory["on_host"] + beside

    def _costs(
        self, sketch: Sketch, recipe: Recipe, timeline: Timeline, batch: Batch | None
    ) -> dict[str, Cost]:
        if batch is None:
            data = "prepared data" if self._supply.data else "the data"
            raise Unknown(f"FLOPs and activations need {data}, or the model's `outline`.")
        rows = self._config.schedule.batch_size // self._config.backend.microbatches
        arrays = {name: np.asarray(column) for name, column in batch.items()}
        columns = {
            name: ((rows, *a.shape[1:]), np.dtype("float32") if a.dtype == float else a.dtype)
            for name, a in (arrays | {"weight": np.ones(1)}).items()
        }
        knobs = timeline.at(0).knobs
        try:
            costs = {
                stage: sketch.rehearse(recipe, stage, columns, knobs)
                for stage in set(recipe.stages.values())
            }
        except UsageError:
            raise
        except Exception as error:  # such as a branch on a tensor's value
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise Unknown(f"The step cannot be traced without values ({cause}).") from None
        return {name: costs[stage] for name, stage in recipe.stages.items()}

    def _awaited(self, prefix: str) -> bool:
        """Whether a setting is a path that is not given, or the export of an unfinished need."""
        values = flatten(plain(self._config))
        keys = [*blank_keys(self._config), *(k for k, v in values.items() if NEEDS in str(v))]
        return any(key.startswith(prefix) for key in keys)

    @contextlib.contextmanager
    def _as_unknown_if_lacking(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            paths = [v for v in self._config.model.settings.values() if isinstance(v, str)]
            absent = any(p.startswith("/") and not Path(p).exists() for p in paths)
            if self._supply.data and not (absent or self._awaited("model.")):
                raise
            raise Unknown(f"The model cannot be built from what is here: {error}") from None

    @contextlib.contextmanager
    def _unless_unknown(self) -> Iterator[None]:
        try:
            yield
        except Unknown as error:
            self._unknown.append(str(error))


def _phase(config: Config, timeline: Timeline, phase: Phase, exact: bool) -> dict[str, Any]:
    knobs = dict.fromkeys(
        [*(prefixed(u, "lr") for u in config.optimizer.rules), *timeline.scheduled]
    )
    steps = np.unique(np.linspace(phase.start, phase.end - 1, _SAMPLES).round().astype(int))
    plans = [timeline.at(step) for step in steps.tolist()]
    written = config.schedule.phases.get(phase.name)
    return {
        "name": phase.name,
        "length": str(written.length) if written else "rest",
        "start": phase.start if exact else None,
        "steps": phase.end - phase.start if exact else None,
        "freeze": list(phase.freeze),
        "updates": list(phase.active),
        "curves": {knob: [[p.step, p.knobs[knob]] for p in plans] for knob in knobs if exact},
        "trained": None,
        "flops_per_step": None,
    }
