"""Does Muon's arithmetic, for both frameworks. `xp` is `jax.numpy` or `torch`.

Muon is from Jordan et al., https://kellerjordan.github.io/posts/muon/, and `match_rms_adamw` from
Liu et al., arXiv:2502.16982.
"""

import math
from collections.abc import Callable
from typing import Any

from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.muon_config import MuonConfig
from twinstep.contracts.tensors import Shape


def direction(settings: MuonConfig, gradient: Any, average: Any, count: Any) -> Any:
    """Returns what is to be orthogonalised, given the moving average of `count` gradients."""
    beta = settings.momentum
    if not settings.nesterov:
        return average
    if settings.bias_correction:
        average, gradient = average / (1 - beta ** (count + 1)), gradient / (1 - beta**count)
    return beta * average + (1 - beta) * gradient


def orthogonalised(
    xp: Any, add_product: Callable[..., Any], settings: MuonConfig, axes: MatrixAxes, whole: Any
) -> Any:
    """Moves the singular values of a weight's update close to 1, by Newton–Schulz iterations.

    `add_product(c, a, b, beta=, alpha=)` is beta · c + alpha · a @ b, rounded only once.
    """
    sides, last = (*axes.outputs, *axes.inputs), tuple(range(-sum(map(len, axes)), 0))
    moved, (rows, columns) = xp.moveaxis(whole, sides, last), _sides(axes, whole.shape)
    x = moved.reshape(-1, rows, columns)
    x = x.mT if rows > columns else x  # This gives the smaller Gram matrix.
    x = x / xp.clip(xp.linalg.matrix_norm(x, keepdims=True), min=settings.eps)
    a, b, c = settings.coefficients
    for _ in range(settings.steps):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a, alpha=1)
    x = x.mT if rows > columns else x
    return xp.moveaxis(x.reshape(moved.shape), last, sides)


def scale(settings: MuonConfig, axes: MatrixAxes, shape: Shape) -> float:
    """Returns the factor of a weight's orthogonalised update."""
    outputs, inputs = _sides(axes, shape)
    if settings.scale == "original":
        return math.sqrt(max(1, outputs / inputs))
    return 0.2 * math.sqrt(max(outputs, inputs))


def working_bytes(settings: MuonConfig, axes: MatrixAxes, shape: Shape) -> int:
    """Estimates what the iterations hold at once: three whole updates and two Gram matrices."""
    size, (short, long) = math.prod(shape), sorted(_sides(axes, shape))
    return (3 * size + 2 * size * short // long) * (2 if settings.precision == "bf16" else 4)


def _sides(axes: MatrixAxes, shape: Shape) -> tuple[int, int]:
    outputs, inputs = (math.prod(shape[axis] for axis in side) for side in axes)
    return outputs, inputs
