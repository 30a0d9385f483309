"""Follows a NaN or an infinity back to its cause, for `debug=nan` on both backends.

Healthy models hold such values too, as in an attention mask. So each one carries its `Cause` from
operation to operation, and only a cause that reaches the loss or a gradient is reported.
"""

import linecache
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from twinstep import terminal
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import StepPlan
from twinstep.errors import RunError
from twinstep.host import packages

NAN, INFINITY = "NaN", "an infinity"
_FRAMEWORKS = {"torch", "lightning", "jax", "flax", "optax", "einops"}
_PLATFORM = ("twinstep", "twinstep_jax", "twinstep_lightning", "twinstep_bridge")

Line = tuple[str, int]
"""Holds a file's name and the number of a line in it."""


class Cause(NamedTuple):
    """Says why a value is not finite. Where several causes meet, the least one is followed."""

    deliberate: bool
    """Says that the code wrote an infinity outright, which is seldom the mistake."""
    order: int
    kind: str
    story: str


class Operation(NamedTuple):
    name: str
    place: str


def held_by(holder: str, kind: str) -> Cause:
    """Returns the cause of a value that was not finite before the step began."""
    return Cause(kind == INFINITY, 0, kind, f"{holder} holds {kind}.")


def cause_of(
    kind: str, inputs: Sequence[Cause], given: bool, order: int, operation: Callable[[], Operation]
) -> Cause:
    """Returns the cause of an operation's result, from those of its inputs that are not finite.

    `given` says that the operation also had such a constant, or such an input of unknown cause.
    """
    alike = [each for each in inputs if each.kind == kind]
    if alike or (inputs and kind == INFINITY):
        return min(alike or inputs)._replace(kind=kind)
    name, place = operation()
    if inputs:
        first = min(inputs)
        story = f"{first.story}\n{name} turned it into NaN{place}"
        return Cause(False, order if first.deliberate else first.order, kind, story)
    source = " from a constant that is not finite" * given
    return Cause(given and kind == INFINITY, order, kind, f"{name} gave {kind}{source}{place}")


def is_models(file: str) -> bool:
    """Says whether a file may hold the model's own code, which can be an installed package's."""
    own = packages.own_packages()
    path = Path(file)
    if any(path.is_relative_to(own[name]) for name in _PLATFORM) or file.startswith("<frozen"):
        return False
    return not (packages.is_library(path) and _FRAMEWORKS.intersection(path.parts))


def place_of(stack: Iterable[Line], layer: str = "") -> str:
    """Ends a sentence with the user's innermost line in a stack, which is listed inside out."""
    lines = [line for line in stack if is_models(line[0])]
    own = [line for line in lines if not packages.is_library(Path(line[0]))]
    within = f" in the layer {layer}" if layer else ""
    if not lines:
        return f"{within}." if layer else " outside the model's code."
    file, number = (own or lines)[0]
    shown = terminal.pasteable(file) if Path(file).is_file() else file
    return f"{within}, at {shown}:{number}\n    {linecache.getline(file, number).strip()}".rstrip()


def has_diverged(totals: Totals, plan: StepPlan) -> bool:
    """Says whether a step was not finite. An overflow that fp16's loss scale may cure is not."""
    return any(totals[f"_skipped/{update}"][1] for update in plan.phase.active)


def failure(plan: StepPlan, in_loss: bool, story: str) -> RunError:
    subject = "The loss" if in_loss else "The gradient"
    lines = "".join(f"\n  {line}" for line in story.splitlines())
    return RunError(f"{subject} is not finite at step {plan.step + 1}.{lines}")
