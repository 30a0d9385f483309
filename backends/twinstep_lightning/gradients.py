"""Computes gradients that a model uses inside its step. `twinstep_jax` has the same names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from twinstep.contracts.outputs import Outputs
from twinstep_lightning.collectives import all_sum

__all__ = ["probe", "weight_gradient_norms"]

_GAIN = 2.0**10
"""Scales the loss in `probe`, so that its gradients do not underflow in float16."""


def probe(
    module: nn.Module, x: Tensor, losses: Sequence[Callable[[Any, Tensor], Outputs]]
) -> list[tuple[Outputs, Tensor]]:
    """Evaluates several losses at `x`, and returns the outputs and the gradient of each.

    Each of `losses` is called as `loss(module, x)`, and returns outputs whose `loss` has a value
    per example. The result has one pair for each: those outputs, and the float32 gradient of the
    summed `loss` with respect to `x`.

    The returned `loss` passes that gradient on to `x` and to nothing else, so that no network
    inside it is run backwards twice. The weights of `module` get no gradient from it.

    Call this once, after the step's other layers. FSDP takes any backward pass for the last one,
    and reshards its weights.
    """
    leaves = [x.detach().float().requires_grad_() for _ in losses]
    results = [loss(module, leaf) for loss, leaf in zip(losses, leaves, strict=True)]
    total = torch.stack([each["loss"].sum() for each in results]).sum()
    slopes = [each / _GAIN for each in torch.autograd.grad(total * _GAIN, leaves)]
    found = []
    for outputs, slope in zip(results, slopes, strict=True):
        outputs = {name: value.detach() for name, value in outputs.items()}
        outputs["loss"] = outputs["loss"] + ((x - x.detach()) * slope).flatten(1).sum(1)
        found.append((outputs, slope))
    return found


def weight_gradient_norms(layer: nn.Module, inputs: Tensor, slopes: Sequence[Tensor]) -> Tensor:
    """Returns the norm of the gradient at a layer's weight, for each of `slopes`.

    `layer` is a linear or convolution layer that was applied to `inputs`. Each of `slopes` is a
    gradient at its output, such as `probe` returns. The weight's gradient is summed over the global
    batch before its L2 norm is taken.
    """
    # The gradient does not depend on the weight, so zeros stand in for one that may be sharded.
    blanks = {
        name: torch.zeros(each.shape, device=inputs.device, requires_grad=name == "weight")
        for name, each in layer.named_parameters()
    }
    with torch.autocast(inputs.device.type, enabled=False):
        output = torch.func.functional_call(layer, blanks, inputs.detach().float())
    gradients = [
        torch.autograd.grad(output, blanks["weight"], slope, retain_graph=True)[0]
        for slope in slopes
    ]
    return all_sum(torch.stack(gradients)).flatten(1).norm(dim=1)
