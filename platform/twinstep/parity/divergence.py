"""Finds the first layer at which two twins disagree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from twinstep.contracts.probe import Call
from twinstep.parity.differences import of_activations

_CLEAR, _ROUNDING = 1e-4, 5e-6
"""A difference above the first is real, and one below the second may be only rounding."""


@dataclass(frozen=True)
class Finding:
    layer: str | None
    explanation: str
    part: str | None = None
    """Holds the part that differs: one of those that have a limit, `tensors` or `settings`."""


@dataclass(frozen=True)
class _Compared:
    layer: str
    inputs: float | None
    outputs: float


def in_forward_pass(leading: Sequence[Call], following: Sequence[Call]) -> Finding | None:
    compared = _paired(leading, following)
    largest = max((each.outputs for each in compared), default=0.0)
    # A small error grows from layer to layer, so the search goes back to where it first stands out.
    first_clear = next((each.outputs for each in compared if each.outputs > _CLEAR), largest)
    limit = max(_ROUNDING, min(_CLEAR, first_clear / 10))
    for number, each in enumerate(compared):
        if each.outputs <= limit:
            continue
        found = f"The first layer that disagrees is {each.layer}"
        found += f": its output is off by {each.outputs:.1e}"
        if each.inputs is None:
            return Finding(each.layer, f"{found}.")
        if each.inputs < each.outputs / 10:
            return Finding(each.layer, f"{found}, though its input agrees ({each.inputs:.1e}).")
        after = f"after {compared[number - 1].layer} and " if number else ""
        return Finding(
            each.layer,
            f"{found}, and so is its input ({each.inputs:.1e}). Look at the code that runs "
            f"{after}before it, such as an activation or a reshape.",
        )
    return None


def _paired(leading: Sequence[Call], following: Sequence[Call]) -> list[_Compared]:
    """Compares each layer's calls in order, among those that return arrays of the same size."""

    def identity(call: Call) -> tuple[str, int]:
        return call.layer, sum(each.size for each in call.outputs)

    waiting = defaultdict(list)
    for call in following:
        waiting[identity(call)].append(call)
    compared = []
    for call in leading:
        if others := waiting[identity(call)]:
            other = others.pop(0)
            if (outputs := of_activations(call.outputs, other.outputs)) is not None:
                inputs = of_activations(call.inputs[:1], other.inputs[:1])
                compared.append(_Compared(call.layer, inputs, outputs))
    return compared


def in_backward_pass(
    gradients: Mapping[str, float], limit: float, calls: Sequence[Call]
) -> Finding:
    """Finds the last layer whose gradient differs, which the backward pass reaches first."""
    order = list(dict.fromkeys(call.layer for call in calls))
    position = {layer: number for number, layer in enumerate(order)}
    off = [name for name, difference in gradients.items() if difference > limit]
    name = max(off, key=lambda each: position.get(layer_of(each), -1))
    return Finding(
        layer_of(name),
        f"The forward passes agree. Going backward, the first layer that disagrees is "
        f"{layer_of(name)}: the gradient of {name} is off by {gradients[name]:.1e}. Look for a "
        "detach or a stop_gradient behind it. A large batch can also hold a ReLU's near-tie in "
        "every step: a smaller schedule.batch_size rules that out.",
    )


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor
