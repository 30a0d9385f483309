"""Evaluates a traced program one operation at a time, and says why a result is not finite.

JAX's own `jax_debug_nans` stops at the first such value, although healthy models have them.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from twinstep.training import not_finite
from twinstep.training.not_finite import INFINITY, NAN, Cause, Line, Operation

_CALLING = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "checkpoint", "remat2")
_PREPARING = ("broadcast_in_dim", "convert_element_type")
_JAX = f"{Path(jax.__file__).parent}/"


class Value(NamedTuple):
    array: Any
    cause: Cause | None = None
    """Says why the array is not finite. A constant has no cause until an operation takes it."""

    @classmethod
    def held(cls, holder: str, array: Any) -> Self:
        return cls(array, not_finite.held_by(holder, kind) if (kind := _kind(array)) else None)

    def row(self, number: int) -> "Value":
        row = self.array[number]
        return Value(row, self.cause if self.cause and _kind(row) else None)


class Replay:
    def __init__(self, outermost: str, of_gradient: bool) -> None:
        """Takes the file that traced the program, beyond which no line is the model's."""
        self._outermost, self._of_gradient = outermost, of_gradient
        self._order = itertools.count(1)
        self._path: list[tuple[Any, Any]] = []
        """Holds the equations under way, each with its program, from the outermost."""

    def call(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        closed = isinstance(program, ClosedJaxpr)
        jaxpr, constants = (program.jaxpr, program.consts) if closed else (program, ())
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*map(Value, constants), *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [Value(a.val) if isinstance(a, Literal) else values[a] for a in atoms]

        for equation, last_used in _needed(jaxpr):
            self._path.append((equation, jaxpr))
            results = self._evaluate(equation, read(equation.invars))
            self._path.pop()
            values.update(zip(equation.outvars, results, strict=True))
            for variable in last_used:
                del values[variable]
        return read(jaxpr.outvars)

    def _evaluate(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLING:
            (called,) = (params[key] for key in ("jaxpr", "call_jaxpr") if key in params)
            return self.call(called, inputs)
        if name == "cond":
            return self.call(params["branches"][int(inputs[0].array)], inputs[1:])
        if name == "scan" and params["length"]:
            return self._scan(params, inputs)
        results = _bind(*self._path[-1], [each.array for each in inputs])
        return [Value(each, self._cause(each, inputs)) for each in results]

    def _scan(self, params: dict[str, Any], inputs: list[Value]) -> list[Value]:
        first, count = params["num_consts"], params["num_carry"]
        fixed, carry, rows = inputs[:first], inputs[first : first + count], inputs[first + count :]
        direction, outputs = -1 if params["reverse"] else 1, []
        for number in range(params["length"])[::direction]:
            results = self.call(params["jaxpr"], [*fixed, *carry, *(e.row(number) for e in rows)])
            carry = results[:count]
            outputs.append(results[count:])
        return [*carry, *map(_stacked, zip(*outputs[::direction], strict=True))]

    def _cause(self, result: Any, inputs: list[Value]) -> Cause | None:
        if not (kind := _kind(result)):
            return None
        causes = [each.cause for each in inputs if each.cause]
        given = not causes and any(_kind(each.array) for each in inputs)
        return not_finite.cause_of(kind, causes, given, next(self._order), self._describe)

    def _describe(self) -> Operation:
        """Names the innermost equation that code outside JAX asked for, such as a `softmax`."""
        path = self._path[::-1]
        equation, jaxpr = next((each for each in path if self._callers(each[0])), path[0])
        name, callers = _name(equation), self._callers(equation)
        if self._of_gradient and callers:
            # A derivative's equations have the caller of the one that they are derived from.
            related = (_name(e) for e in jaxpr.eqns if self._callers(e)[:1] == callers[:1])
            if (first := next((e for e in related if e not in _PREPARING), name)) != name:
                name += f", for the gradient of {first},"
        lines = [line for each, _ in path for line, _ in self._callers(each)]
        return Operation(name, not_finite.place_of(lines))

    def _callers(self, equation: Any) -> list[tuple[Line, int]]:
        """Lists the lines outside JAX that led to an equation, each with its exact instruction."""
        if (traceback := equation.source_info.traceback) is None:
            return []
        lines = [(frame.file_name, frame.line_num) for frame in traceback.frames]
        calls = zip(lines, traceback.raw_frames()[1], strict=True)
        inside = itertools.takewhile(lambda call: call[0][0] != self._outermost, calls)
        return [call for call in inside if not call[0][0].startswith(_JAX)]


def _needed(jaxpr: Any) -> list[tuple[Any, set[Any]]]:
    """Lists the equations that the results depend on, each with the values that it uses last."""
    wanted, found = _variables(jaxpr.outvars), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            found.append((equation, _variables(equation.invars) - wanted))
            wanted |= _variables(equation.invars)
    return found[::-1]


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {each for each in atoms if not isinstance(each, Literal)}


def _bind(equation: Any, jaxpr: Any, arrays: list[Any]) -> list[Any]:
    pairs = zip(equation.invars, arrays, strict=True)
    given = {atom: array for atom, array in pairs if not isinstance(atom, Literal)}
    alone = jaxpr.replace(
        constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation]
    )
    return jax.core.eval_jaxpr(alone, [], *given.values())


def _stacked(rows: Sequence[Value]) -> Value:
    causes = [each.cause for each in rows if each.cause]
    return Value(jnp.stack([each.array for each in rows]), min(causes, default=None))


@jax.jit
def _worst(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(array).any(), 2, jnp.isinf(array).any())


def _kind(array: Any) -> str:
    """Says what an array holds that is not finite, if anything."""
    if not jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact):
        return ""
    return ("", INFINITY, NAN)[int(_worst(array))]


def _name(equation: Any) -> str:
    is_call = equation.primitive.name == "jit"
    return str(equation.params["name"].lstrip("_") if is_call else equation.primitive.name)
