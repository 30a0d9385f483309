"""Gradients that a model looks at inside its step, under the same names as in `twinstep_jax`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from twinstep.contracts.outputs import Outputs
from twinstep_lightning.collectives import all_sum

_GAIN = 2.0**10
"""Keeps a probe's backward pass out of float16's underflow."""


def probe(
    module: nn.Module, x: Tensor, losses: Sequence[Callable[[Any, Tensor], Outputs]]
) -> list[tuple[Outputs, Tensor]]:
    """Each loss's outputs, and the gradient at `x` of its `loss`, which has a value per example.

    The returned `loss` passes that gradient on to `x` and to nothing else, so that no network
    inside it is run backwards twice. FSDP takes any backward pass for the last one, and puts
    its weights away: probe once, after the step's other layers.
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
    """Over the global batch, for a linear or convolution layer and gradients at its output."""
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
