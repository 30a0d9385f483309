"""Does the arithmetic between a backward pass and an optimizer, for both frameworks.

`xp` is `jax.numpy` or `torch`. Nothing here waits for the device.
"""

import math
from typing import Any, NamedTuple

from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.outputs import Totals

FIRST_SCALER = (2.0**11, 0.0)
"""Holds fp16's initial scaler: the loss scale, and the number of finite steps since it changed."""
_LOWEST_SCALE, _HIGHEST_SCALE, _DOUBLE_AFTER = 2.0**-8, 2.0**15, 1000


class GradScaling(NamedTuple):
    finite: Any
    """Says whether to make the update."""
    factor: Any
    """Multiplies the gradients, to normalise, unscale and clip them."""
    scaler: Any
    totals: Totals


def unscale_and_clip(
    xp: Any, update: str, totals: Totals, squares: Any, gain: Any, clip: Any, scaler: Any
) -> GradScaling:
    """Decides from global sums whether to make an update, and how to scale its gradients.

    The gradients are those of `gain` × the summed loss, and `squares` is their squared norm.
    Dividing by the count only now lets micro-batches have unequal counts.
    """
    loss, count = totals["loss"]
    factor = xp.reciprocal(gain * xp.where(count > 0, count, 1.0))
    norm = xp.sqrt(squares) * factor
    finite = abs(loss) + norm < math.inf
    if clip is not None:
        factor = factor * xp.clip(clip / (norm + 1e-6), max=1.0)
    diverged = ~finite
    if scaler is not None:
        # An overflow that a lower scale may cure is routine, and no sign of divergence.
        diverged = diverged & (~xp.isfinite(loss) | (scaler[0] <= _LOWEST_SCALE))
        scaler = _rescale(xp, scaler, finite)
    one = xp.ones_like(norm)
    named = {prefixed(update, name): pair for name, pair in totals.items()}
    named[prefixed(update, "grad_norm")] = norm, one
    named[f"_skipped/{update}"] = ~finite * one, diverged * one
    if scaler is not None:
        named[prefixed(update, "loss_scale")] = scaler[0], one
    return GradScaling(finite, factor, scaler, named)


def _rescale(xp: Any, scaler: Any, finite: Any) -> Any:
    scale, clean = scaler[0], (scaler[1] + 1) * finite
    scale = xp.where(finite, xp.where(clean >= _DOUBLE_AFTER, scale * 2, scale), scale / 2)
    return xp.stack([xp.clip(scale, _LOWEST_SCALE, _HIGHEST_SCALE), clean % _DOUBLE_AFTER])
