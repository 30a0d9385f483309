"""Runs a module's own initialisers, and compiles those that are alike only once.

As one program, they would take XLA a quarter of a second for each random tensor.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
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
    if any(equation.effects for equation in traced.jaxpr.eqns):
        # In parts, a write to a `Ref` would be lost, and a callback would run for each reader.
        whole = jax.jit(lambda s: _only(function(s), shardings), out_shardings=dict(shardings))
        return dict(whole(np.uint32(seed)))
    graph = _Graph(traced, np.uint32(seed))
    outputs = dict(zip(sorted(shapes), traced.jaxpr.outvars, strict=True))
    # Initialisers differ in their keys, so the keys are made first, and become arguments.
    for equation in graph.leading_to([outputs[name] for name in shardings])[0].eqns:
        if all(map(_is_key_or_count, equation.outvars)):
            part, inputs = graph.leading_to(equation.outvars)
            graph.known.update(zip(part.outvars, eval_jaxpr(part, [], *inputs), strict=True))
    arrays, programs = {}, {}
    for name, sharding in shardings.items():
        part, inputs = graph.leading_to([outputs[name]])
        if (form := (_form(part), sharding)) not in programs:
            programs[form] = jax.jit(
                functools.partial(eval_jaxpr, part, []), out_shardings=sharding
            )
        (arrays[name],) = programs[form](*inputs)
    return arrays


def _only(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names}


class _Graph:
    def __init__(self, traced: Any, *inputs: Any) -> None:
        self._jaxpr = jaxpr = traced.jaxpr
        self._makers = {
            each: n for n, equation in enumerate(jaxpr.eqns) for each in equation.outvars
        }
        given = [*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs]
        self.known = dict(zip(*given, strict=True))

    def leading_to(self, outputs: list[Any]) -> tuple[Any, list[Any]]:
        """Returns the program that leads from known values to `outputs`, and those values."""
        numbers, inputs, waiting = set[int](), {}, list(variables(outputs))
        while waiting:
            if (variable := waiting.pop()) in self.known:
                inputs[variable] = self.known[variable]
            elif (number := self._makers[variable]) not in numbers:
                numbers.add(number)
                waiting += variables(self._jaxpr.eqns[number].invars)
        equations = [self._jaxpr.eqns[number] for number in sorted(numbers)]
        part = self._jaxpr.replace(
            constvars=[], invars=list(inputs), outvars=outputs, eqns=equations
        )
        return part, list(inputs.values())


def _is_key_or_count(variable: Any) -> bool:
    dtype = variable.aval.dtype
    is_count = not variable.aval.shape and jnp.issubdtype(dtype, jnp.integer)
    return bool(is_count or jnp.issubdtype(dtype, jax.dtypes.prng_key))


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
