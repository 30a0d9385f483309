"""GAN and contrastive losses in torch, each with a value per row. See also `flax_losses`."""

import torch
from torch import Tensor

from twinstep_lightning.collectives import all_gather
from twinstep_zoo.layers.torch_ops import float32

_NEVER = -1e9


def per_example(values: Tensor) -> Tensor:
    return values.flatten(1).float().mean(1)


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    """A discriminator's loss, from its logits."""
    return per_example((1 - real).relu()) + per_example((1 + fake).relu())


def similarities(x: Tensor, y: Tensor, valid: Tensor | None = None) -> Tensor:
    """Of each row of `x` with every device's rows of `y`. Those that are not `valid` never win."""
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
    """The mean of both directions' cross-entropies for pairs of rows, over the global batch.

    The rows are scaled already. `extra` holds further negatives for `x`.
    """
    forward, backward = similarities(x, y, valid), similarities(y, x, valid)
    if extra is not None:
        forward = torch.cat([forward, similarities(x, extra, extra_valid)], 1)
    return (forward.logsumexp(1) + backward.logsumexp(1)) / 2 - (x.float() * y.float()).sum(1)
