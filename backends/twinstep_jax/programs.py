"""Traces a function of weights once, and tells how it uses them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_EXACT = np.dtype(np.float32)
_REARRANGING = ("copy", "reshape", "stop_gradient", "transpose")
_CALLING = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "checkpoint", "remat2")


class Program:
    """Holds a traced function that returns its results, and what it keeps for the backward pass."""

    def __init__(
        self, function: Callable[[dict[str, Any]], tuple[Any, Any]], weights: dict[str, Any]
    ) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(weights)
        self._jaxpr, self._constants = traced.jaxpr, traced.consts
        self._tree = jax.tree.structure(shapes)
        self._kept = self._jaxpr.outvars[len(jax.tree.leaves(shapes[0])) :]

    def __call__(self, weights: dict[str, Any]) -> Any:
        return jax.tree.unflatten(self._tree, self._run(self._jaxpr, weights))

    def recomputed(self, kept: Any, weights: dict[str, Any]) -> Any:
        """Returns `kept`, with whatever follows from the weights alone computed from these."""
        known, equations = set(self._jaxpr.invars), []
        for equation in self._jaxpr.eqns:
            if not equation.effects and known.issuperset(variables(equation.invars)):
                known.update(equation.outvars)
                equations.append(equation)
        wanted = [each for each in variables(self._kept) if each in known]
        part = self._jaxpr.replace(eqns=equations, outvars=wanted, effects=frozenset())
        fresh = dict(zip(map(id, wanted), self._run(part, weights), strict=True))
        leaves, tree = jax.tree.flatten(kept)
        return jax.tree.unflatten(tree, map(fresh.get, map(id, self._kept), leaves))

    def _run(self, jaxpr: Any, weights: dict[str, Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, self._constants, *jax.tree.leaves(weights))


def narrowest_dtypes(
    function: Callable[[dict[str, Any]], Any], weights: dict[str, Any]
) -> dict[str, np.dtype]:
    """Returns, for the weights that are used in one type alone, the narrowest that suffices."""
    found = _dtypes_read(jax.make_jaxpr(function)(weights).jaxpr)
    return {
        name: min(weights[name].dtype, *each, key=lambda dtype: dtype.itemsize)
        for name, each in zip(sorted(weights), found, strict=True)
        if len(each) == 1
    }


def _dtypes_read(jaxpr: Any) -> list[set[np.dtype]]:
    """Returns, for each input, the types that it is converted to, and float32 for any other use."""
    read: dict[Any, set[np.dtype]] = defaultdict(set)
    read |= {each: {_EXACT} for each in variables(jaxpr.outvars)}
    for equation in reversed(jaxpr.eqns):
        name, uses = equation.primitive.name, [{_EXACT}] * len(equation.invars)
        if name == "convert_element_type" and _is_float(dtype := equation.params["new_dtype"]):
            uses = [{dtype}]
        elif name in _REARRANGING:
            uses[0] = read[equation.outvars[0]]
        elif name in _CALLING:
            (called,) = jaxprs_in_params(equation.params)
            uses = _dtypes_read(called)
        for atom, dtypes in zip(equation.invars, uses, strict=True):
            if not isinstance(atom, Literal):
                read[atom] |= dtypes
    return [read[each] for each in jaxpr.invars]


def _is_float(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.floating))


def variables(atoms: list[Any]) -> Iterator[Any]:
    return (each for each in atoms if not isinstance(each, Literal))
