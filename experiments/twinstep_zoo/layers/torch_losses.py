"""Defines per-example GAN and contrastive losses in torch. `flax_losses` has the same."""

import torch
from torch import Tensor

from twinstep_lightning.collectives import all_gather
from twinstep_zoo.layers.torch_ops import float32

_NEVER = -1e9


def per_example(values: Tensor) -> Tensor:
    """Returns each example's mean over all other axes, in float32."""
    return values.flatten(1).float().mean(1)


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    """Returns a discriminator's hinge loss, given its logits for real and fake inputs."""
    return per_example((1 - real).relu()) + per_example((1 + fake).relu())


def similarities(x: Tensor, y: Tensor, valid: Tensor | None = None) -> Tensor:
    """Returns the dot product of each row of `x` with the rows of `y` from every device.

    Rows of `y` that are not `valid` get a very negative value, so that a softmax ignores them.
    """
    with float32(x):
        logits = x.float() @ all_gather(y.float()).T
    return logits if valid is None else logits.masked_fill(all_gather(valid.float()) == 0, _NEVER)


def contrastive(
    x: Tensor,
    y: Tensor,
    valid: Tensor | None = None,
    extra: Tensor | None = None,
    extra_valid: Tensor | None = None,
) -> Tensor:
    """Returns the contrastive loss of paired rows, with negatives from the global batch.

    The loss is the mean of both directions' cross-entropies. The rows must already be scaled by the
    inverse temperature. `extra` holds further negatives for `x`.
    """
    forward, backward = similarities(x, y, valid), similarities(y, x, valid)
    if extra is not None:
        forward = torch.cat([forward, similarities(x, extra, extra_valid)], 1)
    return (forward.logsumexp(1) + backward.logsumexp(1)) / 2 - (x.float() * y.float()).sum(1)
