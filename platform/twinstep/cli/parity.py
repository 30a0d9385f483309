"""Implements `twinstep parity +experiment=… [OVERRIDE…]`."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.config.overrides import parse
from twinstep.config.schema import Config
from twinstep.config.serialization import to_dict
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition
from twinstep.errors import Unsupported, UsageError
from twinstep.experiment.needs import with_exports
from twinstep.experiment.stages import Experiment
from twinstep.jobs.trials import make_trial
from twinstep.model.plain import as_definition
from twinstep.parity.comparison import Comparison, Outcome, by_phase, exceeded, typical
from twinstep.parity.readings import LIMITS
from twinstep.sweeps.driver import train_needs

_BACKEND_KEYS = ("backend.accelerator", "backend.activation_checkpointing", "backend.bridge")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep parity", description="Compares the two backends.")
    add = parser.add_argument
    options.add_training_arguments(parser)
    add("--steps", metavar="N", type=int, default=5, help="steps in each phase (5)")
    add("--twin", metavar="TARGET", help="the other framework's module, if the model is just one")
    add("--json", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    if flags.steps < 1:
        raise UsageError(f"--steps {flags.steps} should be at least 1.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too
    with contextlib.redirect_stdout(sys.stderr if flags.json else sys.stdout):
        composer = Composer(flags.config_dir, flags.config_name)
        trial = make_trial(composer, _checked(flags.overrides))
        _ports(trial.config, flags.twin)  # This refuses before any need is trained.
        train_needs(trial, composer.folders)
        config = _on_one_device(with_exports(to_dict(trial.config)))
        terminal.say(
            f"{config.run.experiment}: Lightning against JAX from seed {config.seed}, on one "
            "device, in fp32, without dropout",
            style="bold",
        )
        outcome = Comparison(Experiment(config), _ports(config, flags.twin), flags.steps).run()
    print(json.dumps(_as_data(outcome), indent=1)) if flags.json else _show(outcome)
    return 1 if outcome.findings else 0


def _checked(overrides: Sequence[str]) -> list[str]:
    lines = options.single_values(overrides, "Compare one setting at a time.")
    for line, override in zip(lines, map(parse, lines), strict=True):
        key = override.key_or_group
        if key.startswith(("backend.", "hydra")) and key not in _BACKEND_KEYS:
            raise UsageError(f"{line} has no effect: parity runs here, on one device, in fp32.")
    return lines


def _on_one_device(config: Config) -> Config:
    kept = ("name", *(key.removeprefix("backend.") for key in _BACKEND_KEYS))
    return replace(config, backend=BackendConfig(**{k: getattr(config.backend, k) for k in kept}))


def _ports(config: Config, other: str | None) -> dict[str, Definition]:
    """Returns the model's definition for each backend."""
    for rule in config.optimizer.all_rules:
        if rule.backend:
            raise UsageError(f"Only backend={rule.backend} has {rule.name}. Use optimizer=adamw.")
    own = Experiment(config).model
    if isinstance(own, HookedModel):
        raise Unsupported("parity for a LightningModule", "Compare a short run on each backend.")
    twins = dict.fromkeys(own.backends(), own)
    if other:
        twin = as_definition(replace(config.model, target=other))
        if len(twins) > 1 or set(twin.backends()) <= set(twins):
            raise UsageError(f"--twin {other} adds no backend that {config.model.target} lacks.")
        twins = dict.fromkeys(twin.backends(), twin) | twins
    if "lightning" not in twins:
        raise UsageError(
            f"{config.model.target} is written only for backend={config.backend.name}. Name its "
            "port with --twin module.Class, which gets the same settings."
        )
    return {"jax": own} | twins  # Without a Flax twin, the bridge is what is compared.


def _show(outcome: Outcome) -> None:
    rows: list[list[Any]] = []
    for phase, steps in by_phase(outcome.steps).items():
        for each in steps:
            loss = next(iter(each.losses.values()))
            gaps = [f"{each.worst(k):.1e}" + " !" * (each.worst(k) > v) for k, v in LIMITS.items()]
            rows.append([phase, each.plan.step + 1, *(f"{value:.7g}" for value in loss), *gaps])
    if rows:
        rows.append(["limit", "", "", "", *(f"{limit:.1e}" for limit in LIMITS.values())])
        terminal.table(["phase", "step", "Lightning", "JAX", *(f"Δ {k}" for k in LIMITS)], rows)
    for note in outcome.unchecked:
        terminal.say(f"Not compared: {note}", style="yellow")
    for finding in outcome.findings:
        terminal.say(finding.explanation, style="bold red")
    if outcome.findings:
        terminal.say("The backends disagree.", style="bold red")
        return
    if off := sum(bool(exceeded(each)) for each in outcome.steps):
        terminal.say(
            f"{off} of {len(outcome.steps)} steps exceed the tolerance (!). That is usually "
            "rounding at a ReLU or an argmax, and not a bug."
        )
    terminal.say(
        f"Each step began from the same state. Left to itself, JAX's loss drifts from Lightning's "
        f"by at most {outcome.drift:.1e} over these steps."
    )
    terminal.say("The backends agree.", style="bold green")


def _as_data(outcome: Outcome) -> dict[str, Any]:
    def number(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return {
        "agree": not outcome.findings,
        "findings": [asdict(finding) for finding in outcome.findings],
        "unchecked": outcome.unchecked,
        "limits": LIMITS,
        "phases": {
            phase: {kind: number(typical(steps, kind)) for kind in LIMITS}
            for phase, steps in by_phase(outcome.steps).items()
        },
        "steps": [
            {
                "step": each.plan.step + 1,
                "phase": each.plan.phase.name,
                "losses": {
                    name: {"lightning": number(one), "jax": number(other)}
                    for name, (one, other) in each.losses.items()
                },
                **{kind: number(each.worst(kind)) for kind in LIMITS},
            }
            for each in outcome.steps
        ],
        "drift": number(outcome.drift),
    }
