"""Lowers comparisons, logical operators and assertions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import fx

from twinstep_bridge import dtypes
from twinstep_bridge.checks import require
from twinstep_bridge.operators.operands import INT32, aten, cast, recorded
from twinstep_bridge.registry import register


def _comparison(compare: Callable[[Any, Any], Array]) -> Callable[..., Array]:
    def lowering(x: Array, y: Any, *, node: fx.Node) -> Array:
        common = torch.result_type(recorded(node, 0), recorded(node, 1))
        if common == torch.int64 and isinstance(y, int) and not INT32.min <= y <= INT32.max:
            return compare(x, math.copysign(math.inf, y))
        return compare(cast(x, dtypes.to_jax(common)), cast(y, dtypes.to_jax(common)))

    return lowering


register(aten.eq)(_comparison(jnp.equal))
register(aten.ne)(_comparison(jnp.not_equal))
register(aten.lt)(_comparison(jnp.less))
register(aten.le)(_comparison(jnp.less_equal))
register(aten.gt)(_comparison(jnp.greater))
register(aten.ge)(_comparison(jnp.greater_equal))

register(aten.logical_and)(lambda x, y: jnp.logical_and(x, y))
register(aten.logical_or)(lambda x, y: jnp.logical_or(x, y))
register(aten.logical_xor)(lambda x, y: jnp.logical_xor(x, y))
register(aten.logical_not)(lambda x: jnp.logical_not(x))
register(aten.isnan)(lambda x: jnp.isnan(x))
register(aten.isinf)(lambda x: jnp.isinf(x))
register(aten.signbit)(lambda x: jnp.signbit(x))

register(aten._assert_async)(lambda condition, *_: require(condition))
register(aten._linalg_check_errors)(lambda info, _, is_matrix: require(info == 0))
