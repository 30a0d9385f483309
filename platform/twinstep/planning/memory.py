"""Counts parameters, and the bytes of the state on a device and in a checkpoint."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from twinstep.config.schema import Config
from twinstep.contracts.cost_model import CostModel
from twinstep.contracts.optimization import Group, ModuleSpec, OptimizationPlan
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.tensors import Shape
from twinstep.planning.assumptions import Assumed
from twinstep.training import muon
from twinstep.training.grad_scaling import FIRST_SCALER
from twinstep.training.optimizer_summary import describe_optimizers

_KINDS = ("trained", "frozen", "fixed")


def count_parameters(module_spec: ModuleSpec, optimization: OptimizationPlan) -> dict[str, Any]:
    """Counts parameters by kind, update and part.

    `total` leaves out the `fixed` networks, as checkpoints and papers do.
    """
    trained = {name for update in optimization.updates.values() for name in update.parameters}
    parts: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_KINDS, 0))
    for name, shape in module_spec.parameters.items():
        kind = "trained" if name in trained else "fixed" if name in optimization.fixed else "frozen"
        parts[name.partition(".")[0]][kind] += math.prod(shape)
    counts = {kind: sum(part[kind] for part in parts.values()) for kind in _KINDS}
    updates = {
        name: sum(math.prod(module_spec.parameters[each]) for each in update.parameters)
        for name, update in optimization.updates.items()
    }
    total = counts["trained"] + counts["frozen"]
    optimizers = describe_optimizers(module_spec, optimization)
    found = {"updates": updates, "optimizers": optimizers, "parts": dict(parts)}
    return {"total": total, **counts, **found}


def device_memory(experiment: Assumed) -> dict[str, int]:
    """Returns the bytes that the fullest device holds beside its activations and gradients."""
    config, cost_model = experiment.config, experiment.cost_model
    held, _ = state_sizes(config, cost_model, experiment.optimization)
    return {
        **{kind: held[kind] for kind in ("weights", "optimizer", "ema")},
        "state": held["weights"] + held["optimizer"] + held["ema"],
        "on_host": held["ema"] if config.backend.ema_on_cpu else 0,
        "fixed": held["fixed"],
        "gathered": cost_model.gathered_bytes() if config.backend.total_devices > 1 else 0,
    }


def static_memory(experiment: Assumed) -> int:
    memory = device_memory(experiment)
    return memory["state"] - memory["on_host"] + memory["fixed"] + memory["gathered"]


def working_memory(experiment: Assumed) -> int:
    passes = (cost.working_bytes for cost in experiment.costs.values())
    return max(*passes, _while_orthogonalising(experiment))


def _while_orthogonalising(experiment: Assumed) -> int:
    """Returns the bytes of the gradients and of Muon's largest iteration, or 0 without Muon."""
    cost_model, sizes = experiment.cost_model, [0]
    shapes = cost_model.module_spec.parameters
    for update in experiment.optimization.updates.values():
        gradients = sum(cost_model.share(shapes[n] or (1,)) * 4 for n in update.parameters)
        sizes += [
            gradients + muon.working_bytes(group.rule.muon, options.matrix, shapes[name])
            for group in update.groups
            for name, options in group.parameters.items()
            if options.matrix
        ]
    return max(sizes)


def peak_memory(experiment: Assumed) -> int:
    return static_memory(experiment) + working_memory(experiment)


def state_sizes(
    config: Config, cost_model: CostModel, optimization: OptimizationPlan
) -> tuple[Counter[str], Counter[str]]:
    """Returns the bytes of the state on the fullest device, and in all.

    Both are split into `weights`, `optimizer`, `ema` and `fixed`.
    """
    held: Counter[str] = Counter()
    whole: Counter[str] = Counter()
    for kind, shape, itemsize, sharded in _arrays(config, cost_model, optimization):
        held[kind] += itemsize * (
            cost_model.share(shape) if sharded and shape else math.prod(shape)
        )
        whole[kind] += itemsize * math.prod(shape)
    return held, whole


def _arrays(
    config: Config, cost_model: CostModel, optimization: OptimizationPlan
) -> Iterator[tuple[str, Shape, int, bool]]:
    parameters = cost_model.module_spec.parameters
    for name, shape in cost_model.module_spec.shapes.items():
        kind = "fixed" if name in optimization.fixed else "weights"
        yield kind, shape, cost_model.itemsize(name), name in parameters
        if optimization.ema is not None and name in parameters and kind == "weights":
            yield "ema", shape, cost_model.itemsize(name), True
    for group in optimization.groups:
        for shape, count in Counter(parameters[name] for name in group.parameters).items():
            for slot, itemsize in _slots(cost_model, group, shape):
                yield "optimizer", slot, itemsize * count, True
    for _ in optimization.updates if config.backend.precision == "fp16" else ():
        yield "optimizer", (len(FIRST_SCALER),), 4, False


def _slots(cost_model: CostModel, group: Group, shape: Shape) -> list[tuple[Shape, int]]:
    if (rule := group.rule).backend or rule.name == OWN:
        return cost_model.optimizer_state(group, shape)
    step_count: list[tuple[Shape, int]] = [] if rule.name == "sgd" else [((), 4)]
    return [*((shape, itemsize) for itemsize in rule.slots.values()), *step_count]
