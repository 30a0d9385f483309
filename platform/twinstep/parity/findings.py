"""Says in which part, and in which layer, two twins differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinstep.contracts.optimization import ModuleSpec
from twinstep.contracts.probe import Call, Probe
from twinstep.errors import listing
from twinstep.parity import divergence
from twinstep.parity.divergence import Finding, layer_of
from twinstep.parity.readings import LIMITS, Key, Measured

Traces = tuple[Sequence[Call], Sequence[Call]]


def in_tensors(torch: ModuleSpec, flax: ModuleSpec) -> Finding | None:
    """Compares the names and shapes of the twins' tensors."""
    ours, theirs = (each.shapes for each in (torch, flax))
    theirs = {name: shape for name, shape in theirs.items() if name not in torch.optional}
    # torch's own batch norm counts its batches, and Flax's does not.
    names = [
        n for n in ours | theirs if ours.get(n) != theirs.get(n) and "num_batches_tracked" not in n
    ]
    if not names:
        return None
    lines = [
        f"\n  {n}: {ours.get(n, 'absent')} in torch, {theirs.get(n, 'absent')} in Flax"
        for n in names[:12]
    ]
    layer = layer_of(names[0])
    said = (
        f"The first layer that disagrees is {layer}. {len(names)} tensors differ in name or shape:"
    )
    return Finding(layer, said + "".join(lines), "tensors")


def in_settings(torch: Probe, flax: Probe) -> Iterator[Finding]:
    """Compares what outputs may not tell: an epsilon of 1e-5 or 1e-6, and dropout, which is off."""
    for setting, (ours, theirs) in {
        "epsilon": (torch.epsilons(), flax.epsilons()),
        "dropout rate": (torch.dropout_rates(), flax.dropout_rates()),
    }.items():
        if names := [name for name, each in ours.items() if theirs.get(name, each) != each]:
            name, more = names[0], f" So do {listing(names[1:], 4)}." if names[1:] else ""
            said = f"Its {setting} is {ours[name]:g} in torch and {theirs[name]:g} in Flax.{more}"
            said = f"The first layer whose settings disagree is {name}. {said}"
            yield Finding(name, said, "settings")


def in_training(step: Measured, faults: Mapping[Key, float], traces: Traces) -> Finding:
    """Explains a training step's faults by the earliest part of the step that has one."""
    order = ("loss", "gradients", "statistics", "weights", "metrics")
    part = next(each for each in order if any(key[0] == each for key in faults))
    off = {name: gap for (each, name), gap in faults.items() if each == part}
    name, gap = next(iter(off.items()))
    if not np.isfinite(list(step.losses.values())).all():
        finding = Finding(None, f"A loss is not finite. Lightning's and JAX's are: {step.losses}.")
    elif part == "statistics":
        finding = Finding(
            layer_of(name),
            f"The loss and the gradients agree, but the running statistics do not: the step "
            f"changes {name} differently, by {gap:.1e}. Compare the layer's momentum, and whether "
            "its variance is the biased one.",
        )
    elif part == "metrics":
        said = f"The loss and the gradients agree, but these metrics do not: {_listed(off)}."
        found = divergence.in_forward_pass(*traces)
        finding = _after(said, found, "Look at the code that computes them.")
    elif found := divergence.in_forward_pass(*traces):
        finding = found
    elif part == "loss":
        metrics = [n for n, each in step.differences["metrics"].items() if each > LIMITS["loss"]]
        last = traces[0][-1].layer if traces[0] else None
        finding = Finding(
            None,
            "Every layer agrees, but the loss does not. Look at the code that computes it"
            + (f", after {last}." if last else ".")
            + (f" These metrics differ too: {listing(metrics)}." if metrics else ""),
        )
    elif part == "gradients":
        finding = divergence.in_backward_pass(off, LIMITS["gradients"], traces[0])
    else:
        said = f"Outputs and gradients agree, but the step changes {name} differently"
        finding = Finding(layer_of(name), f"{said}, by {gap:.1e}.")
    where = f"At step {step.plan.step + 1}, in {step.plan.phase.name}"
    return replace(finding, explanation=f"{where}: {finding.explanation}", part=part)


def in_evaluation(step: Measured, faults: Mapping[Key, float], traces: Traces) -> Finding:
    """Explains the faults in the evaluation that follows a step."""
    said = (
        f"After step {step.plan.step + 1}, in {step.plan.phase.name}: Training agrees, but "
        f"evaluation does not: {_listed({name: gap for (_, name), gap in faults.items()})}."
    )
    otherwise = "Every layer agrees, so look at the code that computes these from their outputs."
    return replace(_after(said, divergence.in_forward_pass(*traces), otherwise), part="evaluation")


def _after(said: str, found: Finding | None, otherwise: str) -> Finding:
    found = found or Finding(None, otherwise)
    return replace(found, explanation=f"{said} {found.explanation}")


def _listed(gaps: Mapping[str, float]) -> str:
    return listing(
        f"{name} is off by {gap:.1e}"
        if np.isfinite(gap)
        else f"{name} is missing, not finite or of another shape in one twin"
        for name, gap in gaps.items()
    )
