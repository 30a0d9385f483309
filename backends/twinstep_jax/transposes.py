"""Makes a transposed product as the product of its factors in the other order.

JAX gives a linear layer's kernel such a gradient. XLA would fold the two itself, but among several
devices it puts their sum in between, and then every kernel of the optimizer reads across the rows.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn, primitives


def with_transposes_folded(function: Callable[[], Any]) -> Any:
    """Returns `function()`. Products inside a loop or an inner function are left as they are."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    products: dict[int, JaxprEqn] = {}
    equations = []
    for each in traced.eqns:
        if each.primitive is primitives.dot_general_p:
            products[id(each.outvars[0])] = each
        is_transpose = each.primitive is primitives.transpose_p
        product = products.get(id(each.invars[0])) if is_transpose else None
        equations.append(_folded(product, each) if product else each)
    results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _folded(product: JaxprEqn, transpose: JaxprEqn) -> JaxprEqn:
    summed, batched = product.params["dimension_numbers"]
    order, precision = tuple(transpose.params["permutation"]), product.params["precision"]
    of_left = cast(Any, product.invars[0].aval).ndim - len(summed[0])
    if batched[0] or order != (*range(of_left, len(order)), *range(of_left)):
        return transpose
    if isinstance(precision, jax.lax.DotAlgorithm):
        return transpose  # It has a type for each side.
    swapped = {"dimension_numbers": (summed[::-1], batched), "out_sharding": None}
    swapped |= {"precision": precision[::-1]} if isinstance(precision, tuple) else {}
    return product.replace(
        invars=product.invars[::-1], outvars=transpose.outvars, params=product.params | swapped
    )
