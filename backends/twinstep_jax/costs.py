"""Counts the FLOPs and the peak memory of a traced program, without compiling it.

XLA fuses cheap elementwise operations into whatever uses them, so their results take no memory and
keep their inputs alive instead. This module imitates that, and keeps the operations in their traced
order.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from twinstep.contracts.cost_model import Cost, DeviceShare


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names("reshape squeeze expand_dims copy stop_gradient sharding_constraint")
_CHEAP = _VIEWS | _names(
    "add add_any sub mul neg abs sign max min square integer_pow and or not xor eq ne lt le gt ge "
    "select_n clamp is_finite convert_element_type broadcast_in_dim iota transpose slice "
    "dynamic_slice split pad rev concatenate floor round"
)
_COSTLY = _names("div rem exp expm1 log log1p tanh logistic erf erfc sqrt rsqrt pow sin cos")
_FUSING = _CHEAP | _COSTLY | {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_REPEATING = ("scan", "while", "cond")


@dataclass(eq=False)
class _Value:
    size: int = 0


@dataclass(frozen=True)
class _Operation:
    name: str
    inputs: list[_Value]
    outputs: list[_Value]
    cost: Cost
    """Holds the operation's FLOPs, and the temporary memory that it needs while it runs."""


def cost_of(jaxpr: Any, scale: DeviceShare) -> Cost:
    """Returns a jaxpr's FLOPs on all devices, and its peak working memory on one device."""
    results: list[_Value] = []
    arguments = [_Value() for _ in jaxpr.invars]
    operations = _needed(list(_flattened(jaxpr, arguments, results, scale)), results)
    return Cost(sum(each.cost.flops for each in operations), _peak(operations, results))


def _flattened(
    jaxpr: Any, arguments: list[_Value], results: list[_Value], scale: DeviceShare
) -> Iterator[_Operation]:
    """Yields the operations, with called functions inlined, and adds the outputs to `results`."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def looked_up(atoms: Any) -> list[_Value]:
        return [_Value() if isinstance(a, Literal) else values.get(a, _Value()) for a in atoms]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, looked_up(equation.invars)
        inner = list(jaxprs_in_params(equation.params))
        outputs: list[_Value] = []
        if len(inner) == 1 and name not in _REPEATING and len(inner[0].invars) == len(inputs):
            yield from _flattened(inner[0], inputs, outputs, scale)
        else:
            outputs = [_Value(_size(each.aval, scale)) for each in equation.outvars]
            costs = [cost_of(each, scale) for each in inner]
            flops = max([_flops(equation), *(c.flops for c in costs)])
            inside = max((c.working_bytes for c in costs), default=0)
            cost = Cost(flops * (equation.params["length"] if name == "scan" else 1), inside)
            yield _Operation(name, inputs, outputs, cost)
        values.update(zip(equation.outvars, outputs, strict=True))
    results += looked_up(jaxpr.outvars)


def _size(aval: Any, scale: DeviceShare) -> int:
    return scale(aval.shape, aval.dtype.itemsize) if hasattr(aval, "dtype") else 0


def _flops(equation: Any) -> int:
    name, settings = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))
    if name == "dot_general":
        terms = math.prod(left[axis] for axis in settings["dimension_numbers"][0][0])
        return 2 * math.prod(result) * terms
    terms = math.prod(right) // right[settings["dimension_numbers"].rhs_spec[0]]
    return 2 * math.prod(result) * terms // math.prod(settings["lhs_dilation"])


def _needed(operations: list[_Operation], results: list[_Value]) -> list[_Operation]:
    wanted, kept = set(results), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _peak(operations: list[_Operation], results: list[_Value]) -> int:
    uses = Counter(value for each in operations for value in set(each.inputs))
    whole = {*results, *(v for each in operations if each.name not in _FUSING for v in each.inputs)}
    made_of: dict[_Value, set[_Value]] = {}
    born: dict[_Value, int] = {}
    last: dict[_Value, int] = {}
    for now, operation in enumerate(operations):
        sources = {s for value in operation.inputs for s in made_of.get(value, [value]) if s.size}
        last |= dict.fromkeys(sources, now)
        behind = sum(each.size for each in sources)
        for value in operation.outputs:
            cheap = operation.name in _CHEAP and behind <= value.size
            once = operation.name in _CHEAP | _COSTLY and uses[value] == 1
            alias = operation.name in _VIEWS and made_of.get(operation.inputs[0]) is None
            if alias or ((cheap or once) and value not in whole):
                made_of[value] = sources
            else:
                born[value] = now
    last |= {s: len(operations) for value in results for s in made_of.get(value, [value])}
    changes: Counter[int] = Counter()
    for value, start in born.items():
        changes[start] += value.size
        changes[last.get(value, start) + 1] -= value.size
    held = peak = 0
    for now, operation in enumerate(operations):
        held += changes[now]
        peak = max(peak, held + operation.cost.working_bytes)
    return peak
