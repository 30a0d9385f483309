"""Runs a module's own initialisers, and compiles those that are alike only once.

As one program, they would take XLA a quarter of a second for each random tensor.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from twinstep_jax.programs import variables

Arrays = dict[str, jax.Array]


def initialised(
    function: Callable[[jax.Array], Arrays], seed: int, shardings: Mapping[str, Any]
) -> Arrays:
    """Returns those of `function(seed)`'s arrays that `shardings` names, with these shardings."""
    if not shardings:
        return {}
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(np.uint32(seed))
    jaxpr = traced.jaxpr
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, np.uint32(seed)], strict=True)
    )
    makers = {
        each: (n, equation) for n, equation in enumerate(jaxpr.eqns) for each in equation.outvars
    }
    programs: dict[Any, Any] = {}

    def value_of(outputs: list[Any], sharding: Any) -> Any:
        part = _part(jaxpr, outputs, makers, known)
        if (form := (_form(part), sharding)) not in programs:
            run = functools.partial(jax.core.eval_jaxpr, part, [])
            programs[form] = jax.jit(run, out_shardings=sharding)
        return programs[form](*(known[each] for each in part.invars))

    outputs = dict(zip(sorted(shapes), jaxpr.outvars, strict=True))
    # Initialisers differ in their keys, so the keys are made first, and become arguments.
    for equation in _part(jaxpr, [outputs[name] for name in shardings], makers, known).eqns:
        if all(map(_is_key_or_count, equation.outvars)):
            known.update(zip(equation.outvars, value_of(equation.outvars, None), strict=True))
    return {name: value_of([outputs[name]], each)[0] for name, each in shardings.items()}


def _is_key_or_count(variable: Any) -> bool:
    dtype = variable.aval.dtype
    is_count = not variable.aval.shape and jnp.issubdtype(dtype, jnp.integer)
    return bool(is_count or jnp.issubdtype(dtype, jax.dtypes.prng_key))


def _part(jaxpr: Any, outputs: list[Any], makers: dict[Any, Any], known: dict[Any, Any]) -> Any:
    """Returns the program that leads from known values to `outputs`."""
    equations, inputs, waiting = {}, {}, list(variables(outputs))
    while waiting:
        if (variable := waiting.pop()) in known:
            inputs[variable] = None
        elif (number := makers[variable][0]) not in equations:
            equations[number] = makers[variable][1]
            waiting += variables(equations[number].invars)
    return jaxpr.replace(
        constvars=[],
        invars=list(inputs),
        outvars=outputs,
        eqns=[equations[number] for number in sorted(equations)],
        effects=frozenset().union(*(each.effects for each in equations.values())),
    )


def _form(jaxpr: Any) -> tuple[Any, ...]:
    """Describes a program without its variables' identities."""
    numbers: dict[Any, int] = {}

    def named(atoms: list[Any]) -> tuple[Any, ...]:
        return tuple(
            (a.aval, np.asarray(a.val).tobytes())
            if isinstance(a, Literal)
            else (a.aval, numbers.setdefault(a, len(numbers)))
            for a in atoms
        )

    inputs = named(jaxpr.invars)
    steps = [
        (e.primitive, *e.params.items(), named(e.invars), named(e.outvars)) for e in jaxpr.eqns
    ]
    return inputs, *steps, named(jaxpr.outvars)
